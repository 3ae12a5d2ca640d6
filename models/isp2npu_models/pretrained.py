"""The demo's model: timm's ImageNet ResNet-18, as ONNX built from its published weights."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file

from isp2npu.config.recipe import Recipe
from isp2npu.demonstration import Demo
from isp2npu.graph import edit
from isp2npu.graph.convert import to_model
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Array

REPOSITORY = "timm/resnet18.a1_in1k"

_MAX_TIMEOUT_SECONDS = 86_400
"""Caps HF_HUB_ETAG_TIMEOUT, since the HTTP client overflows on a timeout above 2^31 ms."""


def create_classifier_demo() -> Demo:
    """Download the ResNet-18's weights, and return the demo that compiles it."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:
        raise InputError(
            f"The demo could not download {REPOSITORY} from huggingface.co: "
            f"{get_first_line(error).rstrip('.')}. `isp2npu demo depth` needs no download."
        ) from error
    recipe = Recipe(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
    return Demo("resnet18", build_resnet(weights), recipe)


def build_resnet(weights: dict[str, Array]) -> onnx.ModelProto:
    """Build an ONNX ResNet of basic blocks from `weights`, which have timm's names."""
    image = gs.Variable("input", np.float32, ["batch", 3, 224, 224])
    graph = gs.Graph(inputs=[image], opset=17, name="resnet", ir_version=8)

    def add_conv_batch_norm(x: gs.Variable, conv: str, norm: str, stride: int) -> gs.Variable:
        kernel = weights[f"{conv}.weight"]
        pads = [kernel.shape[-1] // 2] * 4
        x = edit.add(graph, "Conv", [x, kernel], conv, strides=[stride] * 2, pads=pads)
        parts = [
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        ]
        return edit.add(graph, "BatchNormalization", [x, *parts], norm)

    x = edit.add(graph, "Relu", [add_conv_batch_norm(image, "conv1", "bn1", 2)], "act1")
    x = edit.add(graph, "MaxPool", [x], "pool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted(key.removesuffix(".conv1.weight") for key in weights if ".conv1." in key):
        downsamples = f"{block}.downsample.0.weight" in weights
        y = add_conv_batch_norm(x, f"{block}.conv1", f"{block}.bn1", 1 + downsamples)
        y = add_conv_batch_norm(
            edit.add(graph, "Relu", [y], f"{block}.act1"), f"{block}.conv2", f"{block}.bn2", 1
        )
        if downsamples:
            x = add_conv_batch_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = edit.add(
            graph, "Relu", [edit.add(graph, "Add", [x, y], f"{block}.add")], f"{block}.act2"
        )
    x = edit.add(graph, "Flatten", [edit.add(graph, "GlobalAveragePool", [x], "mean")], "features")
    logits = gs.Variable("logits", np.float32, ["batch", len(weights["fc.bias"])])
    graph.outputs = [
        edit.add(graph, "Gemm", [x, weights["fc.weight"], weights["fc.bias"]], logits, transB=1)
    ]
    return to_model(graph)
