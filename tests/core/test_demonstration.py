"""`demo`, with the download mocked."""

import selectors
import socket
from contextlib import ExitStack

import numpy as np
from huggingface_hub import constants
from safetensors.numpy import save_file

from isp2npu_models import pretrained


def generate_resnet_weights():
    rng, weights = np.random.default_rng(0), {}

    def add_layer(conv, norm, *shape):
        weights[f"{conv}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        for parameter in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{parameter}"] = rng.uniform(0.5, 1, shape[0])

    add_layer("conv1", "bn1", 4, 3, 7, 7)
    for block, in_channels, out_channels in (("layer1.0", 4, 4), ("layer2.0", 4, 8)):
        add_layer(f"{block}.conv1", f"{block}.bn1", out_channels, in_channels, 3, 3)
        add_layer(f"{block}.conv2", f"{block}.bn2", out_channels, out_channels, 3, 3)
    add_layer("layer2.0.downsample.0", "layer2.0.downsample.1", 8, 4, 1, 1)
    return weights | {"fc.weight": rng.normal(size=(5, 8)), "fc.bias": np.zeros(5)}


def test_demo_compiles_and_verifies_downloaded_model(shell, monkeypatch):
    save_file(generate_resnet_weights(), "weights.safetensors")
    monkeypatch.setattr(pretrained, "hf_hub_download", lambda *_: "weights.safetensors")
    assert "Passed." in shell("demo -o output").stdout
    shell("verify output/resnet18.onnx output/resnet18.int8-npu.onnx --min-snr 25")


def test_download_failure_exits_2(shell, monkeypatch):
    def raise_network_error(*_):
        raise OSError("no route")

    monkeypatch.setattr(pretrained, "hf_hub_download", raise_network_error)
    assert "could not download" in shell("demo", code=2).stderr


def test_download_accepts_effectively_infinite_timeout(monkeypatch, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file(generate_resnet_weights(), path)

    def download_with_timeout(*_):
        # The HTTP client waits like this while it connects. A ready socket returns at once.
        with selectors.DefaultSelector() as selector, ExitStack() as stack:
            connection, _peer = map(stack.enter_context, socket.socketpair())
            selector.register(connection, selectors.EVENT_WRITE)
            selector.select(constants.HF_HUB_ETAG_TIMEOUT)
        return path

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(pretrained, "hf_hub_download", download_with_timeout)
    assert pretrained.create_classifier_demo().name == "resnet18"
