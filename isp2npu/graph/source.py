"""Reading of a user's ONNX file and of its input declarations, with resource limits."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from isp2npu.support.errors import InputError, LimitError, get_first_line
from isp2npu.support.typing import StrPath

type ModelSource = StrPath | onnx.ModelProto

MAX_MODEL_BYTES = onnx.checker.MAXIMUM_PROTOBUF
MAX_NODES = 100_000
MAX_NESTING = 16
"""The maximum nesting depth of the subgraphs of If, Loop and Scan."""
MAX_TENSOR_VALUES = 1 << 30

_QUANTIZED_OP_SUBSTRINGS = ("uantize", "QLinear", "QGemm", "Integer", "NBits")
"""Substrings of the types of quantized operators. The first matches Quantize and Dequantize."""


@dataclass(frozen=True)
class InputSpec:
    """The name, element type and shape of a model input."""

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | None, ...]
    """None stands for a dynamic axis."""

    def __str__(self) -> str:
        """Return the name and shape for messages, such as `'x' [?, 3, 224, 224]`."""
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"'{self.name}' [{sizes}]"


def get_model_label(source: ModelSource) -> str:
    """Return the name of `source` for messages: its path, or "the model" for a proto."""
    return "the model" if isinstance(source, onnx.ModelProto) else str(source)


def list_model_files(source: ModelSource) -> list[Path]:
    """Return the path of a model and of its external data files. A proto has none."""
    if isinstance(source, onnx.ModelProto):
        return []
    path = _to_path(source)
    locations = {entry.value for entry in _iterate_external_data(_parse_file(path), "location")}
    return [path, *(path.parent / location for location in sorted(locations))]


def read_model(source: ModelSource) -> onnx.ModelProto:
    """Return the unmodified model, with its external data loaded.

    Raises:
        InputError: If `source` is unreadable, or is not an ONNX model.
        LimitError: If the model exceeds `MAX_MODEL_BYTES`, `MAX_NODES` or `MAX_NESTING`.
    """
    if isinstance(source, onnx.ModelProto):
        model = source
        if any(_iterate_external_data(model, "location")):
            raise InputError("The model's external data is not loaded. Pass its path instead.")
    else:
        path = _to_path(source)
        model = _parse_file(path)
        try:
            _check_model_size(
                path, sum(int(entry.value) for entry in _iterate_external_data(model, "length"))
            )
            onnx.load_external_data_for_model(model, str(path.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(
                f"Cannot read the external data of {path}: {get_first_line(error)}"
            ) from error
    for index, _ in enumerate(node for graph in iterate_graphs(model.graph) for node in graph.node):
        if index == MAX_NODES:
            raise LimitError(
                f"{get_model_label(source)} has more than {MAX_NODES:,} nodes, which is the limit."
            )
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{get_model_label(source)} is not an ONNX model, or is truncated.")
    return model


def read_float_model(source: ModelSource) -> onnx.ModelProto:
    """Read a model as `read_model` does, and check that it is not quantized.

    An invalid `spatial=0` on a BatchNormalization is corrected. A proto argument is not modified.

    Raises:
        InputError: If the model is unreadable, or has a quantized operator.
    """
    model = read_model(source)
    bodies = [*iterate_graphs(model.graph), *model.functions]
    for node in (node for body in bodies for node in body.node):  # type: ignore[attr-defined]
        if any(substring in node.op_type for substring in _QUANTIZED_OP_SUBSTRINGS):
            raise InputError(
                f"{get_model_label(source)} is already quantized (it has a {node.op_type} node). "
                "Pass the float model instead."
            )
    if any(_find_mislabelled_batch_norms(model)):
        if model is source:
            model = copy.deepcopy(model)
        for attribute in _find_mislabelled_batch_norms(model):
            attribute.i = 1
    return model


def index_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers of `graph` and the tensors of its Constant nodes, by name."""
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: attribute.t
        for node in graph.node
        for attribute in node.attribute
        if node.op_type == "Constant" and attribute.name == "value" and node.output
    }


def _find_mislabelled_batch_norms(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    """Yield `spatial=0` of each BatchNormalization with per-channel parameters, as MXNet exports.

    onnxruntime rejects that combination, so the float reference needs the correction too.
    """
    constants = index_constants(model.graph)
    for node in (node for graph in iterate_graphs(model.graph) for node in graph.node):
        if node.op_type == "BatchNormalization" and all(
            name in constants and len(constants[name].dims) == 1 for name in node.input[1:]
        ):
            yield from (
                entry for entry in node.attribute if entry.name == "spatial" and not entry.i
            )


def iterate_graphs(graph: onnx.GraphProto, depth: int = 0) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and, in pre-order, the subgraphs of its If, Loop and Scan nodes.

    Raises:
        LimitError: If subgraphs are nested more than `MAX_NESTING` levels deep.
    """
    if depth > MAX_NESTING:
        raise LimitError(
            f"The model nests If, Loop or Scan more than {MAX_NESTING} deep, which is the limit."
        )
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from iterate_graphs(attribute.g, depth + 1)


def get_input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    """Return the inputs of `model`, except those that are also initializers.

    Raises:
        InputError: If the model has no input, or an input has no declared type or rank.
        LimitError: If an input has more than `MAX_TENSOR_VALUES` elements.
    """
    constants = {tensor.name for tensor in model.graph.initializer}
    specs = []
    for value in model.graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") or not tensor.elem_type:
            raise InputError(f"Input '{value.name}' is not a tensor with a declared type and rank.")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        check_tensor_size(value.name, shape)
        specs.append(InputSpec(value.name, dtype, shape))
    if not specs:
        raise InputError("The model has no input.")
    return specs


def check_tensor_size(name: str, shape: Sequence[int | None]) -> None:
    """Raise `LimitError` if `shape` exceeds `MAX_TENSOR_VALUES`. Dynamic axes count as 1."""
    if prod(size or 1 for size in shape) > MAX_TENSOR_VALUES:
        raise LimitError(
            f"'{name}' has the shape {list(shape)}. The limit is {MAX_TENSOR_VALUES:,} values."
        )


def _to_path(source: object) -> Path:
    if isinstance(source, str | os.PathLike):
        return Path(source)
    raise InputError(
        f"The model must be a file path or an onnx.ModelProto, not {type(source).__name__}. "
        "Export it to ONNX first; for a torch.nn.Module: "
        'torch.onnx.export(module.eval(), (example_input,), "model.onnx").'
    )


def _parse_file(path: Path) -> onnx.ModelProto:
    try:
        _check_model_size(path, path.stat().st_size)
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or is truncated.") from error


def _iterate_external_data(
    model: onnx.ModelProto, key: str
) -> Iterator[onnx.StringStringEntryProto]:
    for graph in iterate_graphs(model.graph):
        for tensor in graph.initializer:
            if onnx.external_data_helper.uses_external_data(tensor):
                yield from (entry for entry in tensor.external_data if entry.key == key)


def _check_model_size(path: Path, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise LimitError(f"{path} has a size of {size / 1e9:.1f} GB; the limit is 2 GB.")
