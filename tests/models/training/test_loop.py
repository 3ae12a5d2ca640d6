"""Checkpoints and random state of the training loop."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import isp2npu
from helpers.depth_data import write_scenes
from isp2npu_models.depth.export import read_completer
from isp2npu_models.training import loop


@pytest.fixture
def interrupt_training(monkeypatch):
    def interrupt(_runner, _step):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop._PhaseRunner, "_compute_gradients", interrupt)


def flip_image(path):
    Image.fromarray(np.asarray(Image.open(path))[::-1]).save(path)


def scale_weights(path):
    model = onnx.load(path)
    tensor = model.graph.initializer[0]
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 2, tensor.name)
    )
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("change", "path"), [(scale_weights, "model.onnx"), (flip_image, "images/07.png")]
)
def test_visionisp_checkpoint_of_other_inputs_is_refused(shell, interrupt_training, change, path):
    command = "train visionisp model.onnx --data images --mean 120 --std 60 --finetune -o front"
    shell(command, 130)
    shell(command, 130)
    change(path)
    assert "other data or another model" in shell(command, 2).stderr


def test_depth_checkpoint_of_other_frames_is_refused(shell, interrupt_training, monkeypatch):
    monkeypatch.setattr(loop._PhaseRunner, "_compute_validation_loss", lambda _runner: 1.0)
    write_scenes(Path("scenes"), 4)
    command = "train depth --data scenes --steps 2 -o net"
    shell(command, 130)
    shell(command, 130)
    flip_image(next(Path("scenes/depth").iterdir()))
    assert "other data" in shell(command, 2).stderr


def test_torch_random_state_is_preserved(shell):
    expected = torch.get_rng_state()
    isp2npu.compile("model.onnx", passes=["visionisp:bits=2"], samples=12, mean=120, std=60)
    isp2npu.train("depth", None, generated=2, steps=0)
    read_completer()
    assert torch.equal(torch.get_rng_state(), expected)
