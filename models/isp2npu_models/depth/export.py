"""A trained completer as a weights file, and as the ONNX model that `compile` takes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch

from isp2npu.executor import configure_torch, to_array
from isp2npu.graph import shapes
from isp2npu.graph.convert import to_model
from isp2npu.graph.source import read_model
from isp2npu.metadata import NEEDS_PASS, RAW_INPUTS
from isp2npu.support.errors import InputError
from isp2npu_models.backends import OnnxBackend, OnnxTensor
from isp2npu_models.depth.completer import CompleterConfig, DepthCompleter
from isp2npu_models.depth.encodings import MAX_RAW_VALUE
from isp2npu_models.depth.names import CENTRED, ENCODED_KEY, LEVEL, LINK, SAMPLES
from isp2npu_models.training.weights import read_weights, serialize_weights

SHIPPED_WEIGHTS = Path(__file__).with_name("weights") / "completer.safetensors"

_WEIGHTS_TYPE = "depth"
_GRAPH_NAME = "depth completion"


def to_bytes(completer: DepthCompleter, training: dict[str, Any]) -> bytes:
    """Serialize `completer` as safetensors, with `training` in the metadata."""
    tensors = {name: to_array(value) for name, value in completer.state_dict().items()}
    return serialize_weights(
        _WEIGHTS_TYPE, tensors, {"design": completer.design.model_dump(), "training": training}
    )


def read_completer(path: Path = SHIPPED_WEIGHTS) -> DepthCompleter:
    """Load the completer in the weights file `path`, by default the shipped one."""
    tensors, metadata = read_weights(path, _WEIGHTS_TYPE)
    with configure_torch("cpu", seed=0):
        completer = DepthCompleter(CompleterConfig.parse(metadata["design"], str(path)))
    completer.load_state_dict({name: torch.tensor(values) for name, values in tensors.items()})
    return completer.eval()


def is_training_output(path: Path) -> bool:
    """Return whether the .onnx or .safetensors file at `path` was written by `train depth`."""
    try:
        if path.suffix != ".onnx":
            read_weights(path, _WEIGHTS_TYPE)
            return True
        model = read_model(path)
    except InputError:
        return False
    keys = {entry.key for entry in model.metadata_props}
    return model.graph.name == _GRAPH_NAME and RAW_INPUTS in keys


@torch.no_grad()
def to_onnx(completer: DepthCompleter) -> onnx.ModelProto:
    """Export `completer`, with its encoding and decoding. Inputs are raw sample values.

    As in the paper, the network between the two is float until it is compiled.
    """
    design, sizes = completer.design, ["batch", 1, "height", "width"]
    names = ["depth", *["guide"] * design.guide, *["confidence"] * design.confidence]
    inputs = [gs.Variable(name, np.dtype(np.float32), sizes) for name in names]
    graph = gs.Graph(inputs=inputs, opset=21, name=_GRAPH_NAME, ir_version=10)
    ops = OnnxBackend(graph)
    signals = {tensor.name: OnnxTensor(ops, tensor) for tensor in inputs}

    samples = ops.to_integer(signals["depth"].clamp(0, MAX_RAW_VALUE))
    encoded, level = completer.encode(samples, ops)
    link = encoded if design.encoding == "float" else encoded.cast(np.uint8)
    centred = link - 128 if design.encoding == "float" else ops.to_float(link.cast(np.int32) - 128)
    results = completer.complete(centred, signals.get("guide"), signals.get("confidence"), ops)
    with ops.name_scope("recombine"):
        completed = completer.decode(results, level, ops)
    named = {SAMPLES: samples, LINK: link, CENTRED: centred, LEVEL: level, "completed": completed}
    for name, signal in named.items():
        signal.tensor.name = name
    graph.outputs = [completed.tensor]
    shapes.infer_shapes(graph)
    completed.tensor.shape = sizes
    model = to_model(graph)
    properties = {RAW_INPUTS: "true"}
    if design.encoding != "float":
        pass_name = "split16" if design.encoding == "split16" else "depth-tonemap"
        properties |= {NEEDS_PASS: pass_name, ENCODED_KEY: pass_name}
    onnx.helper.set_model_props(model, properties)
    return model
