"""Splits a model's outputs into quantities, such as boxes and scores, by analysing its graph.

Each quantity is evaluated separately, so that large values do not mask the errors of small ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

import numpy as np
import onnx

from isp2npu.graph.session import Session, expose_tensors
from isp2npu.support.typing import Array, Feed

_RESHAPE_OPS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_LAYOUT_OPS = _RESHAPE_OPS | {"Concat", "Transpose"}
_TYPE_PRESERVING_OPS = _LAYOUT_OPS | {
    "Slice", "Split", "Gather", "GatherElements", "Resize", "Upsample", "MaxPool", "ReduceMax",
    "Clip", "Sqrt", "DepthToSpace",
}  # fmt: skip
_PROBABILITY_OPS = {"Sigmoid", "Softmax"}
_INDEX_OPS = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SELECTION_OPS = {"TopK", "NonMaxSuppression"}
_MAX_QUANTITIES = 16
"""An output that concatenates more slices is taken as a feature map, and is not split."""


class QuantityType(Enum):
    """The meaning of a quantity's values, which selects its metrics."""

    TENSOR = auto()
    PROBABILITY = auto()
    INDEX = auto()


@dataclass(frozen=True)
class Quantity:
    """An output, or a range along one of its axes, whose values have one meaning.

    Attributes:
        output: The output's name.
        value_type: The meaning of its values.
        is_selection: Whether TopK or NonMaxSuppression decides the order of its rows.
        axis: The axis of `span`.
        span: The range along `axis`, or None for the entire output.
    """

    output: str
    value_type: QuantityType = QuantityType.TENSOR
    is_selection: bool = False
    axis: int = 0
    span: tuple[int, int | None] | None = None

    @property
    def label(self) -> str:
        """The name in messages, with NumPy's slice notation."""
        if self.span is None:
            return f"Output '{self.output}'"
        return f"Output '{self.output}'[{':, ' * self.axis}{self.span[0]}:{self.span[1] or ''}]"

    def extract(self, outputs: Feed) -> Array:
        """Return its values in `outputs`, independent of the order of selected rows."""
        values = outputs[self.output]
        if self.is_selection:
            values = sort_columns(values)
        if self.span is None:
            return values
        return values[(*[slice(None)] * self.axis, slice(*self.span))]


def sort_columns(rows: Array) -> Array:
    """Sort each column of `rows` independently, so that a swap of near-tied rows is no error."""
    return np.sort(rows, axis=int(rows.ndim > 1 and len(rows) == 1)) if rows.ndim else rows


def find_quantities(source: onnx.ModelProto, feed: Feed, outputs: Feed) -> list[Quantity]:
    """Return the quantities of `outputs`, which the float model `source` computed from `feed`."""
    nodes = source.graph.node
    value_types, selections = _infer_value_types(nodes)
    origin_maps, origins = _trace_concatenations(source, feed, list(outputs))
    quantities = []
    for name, values in outputs.items():
        is_selection = name in selections and values.ndim <= 3
        value_type = (
            QuantityType.INDEX
            if values.dtype == bool
            else value_types.get(name, QuantityType.TENSOR)
        )
        parts = []
        if name in origin_maps:
            origin_types = np.array(
                [value_types.get(origin, QuantityType.TENSOR).value for origin in origins]
            )
            parts = _split_output(origin_maps[name], origin_types)
        quantities += [
            Quantity(name, part_type, is_selection, axis, span) for part_type, axis, span in parts
        ] or [Quantity(name, value_type, is_selection)]
    return quantities


def _infer_value_types(nodes: Sequence[onnx.NodeProto]) -> tuple[dict[str, QuantityType], set[str]]:
    """Return the probability and index tensors, and the tensors downstream of a selection."""
    value_types: dict[str, QuantityType] = {}
    selections: set[str] = set()
    for node in nodes:
        if node.op_type in _SELECTION_OPS or selections.intersection(node.input):
            selections.update(filter(None, node.output))
        operands = node.input if node.op_type in ("Concat", "Mul") else node.input[:1]
        operand_types = {value_types.get(name, QuantityType.TENSOR) for name in operands}
        if node.op_type in _PROBABILITY_OPS:
            value_types[node.output[0]] = QuantityType.PROBABILITY
        elif node.op_type in _INDEX_OPS:
            value_types[node.output[0]] = QuantityType.INDEX
        elif node.op_type == "TopK":
            value_types |= {node.output[0]: operand_types.pop(), node.output[1]: QuantityType.INDEX}
        elif node.op_type in _TYPE_PRESERVING_OPS | {"Mul"} and len(operand_types) == 1:
            value_types |= dict.fromkeys(node.output, operand_types.pop())
    return value_types, selections


def _trace_concatenations(
    source: onnx.ModelProto, feed: Feed, output_names: list[str]
) -> tuple[dict[str, Array], list[str]]:
    """Trace each output element back through the layout operators that end the graph.

    Returns:
        For each output, an array of its shape with the index of the tensor that each element comes
        from; and the names of those tensors. Both are empty unless one of the operators is Concat.
    """
    tensors = dict.fromkeys(output_names)
    layout_nodes: list[onnx.NodeProto] = []
    for node in reversed(source.graph.node):
        if node.op_type in _LAYOUT_OPS and node.output[0] in tensors:
            layout_nodes.append(node)
            tensors |= dict.fromkeys(node.input if node.op_type == "Concat" else node.input[:1])
    if all(node.op_type != "Concat" for node in layout_nodes):
        return {}, []
    shape_names = {name: f"isp2npu/shape/{name}" for name in tensors}
    shape_model = expose_tensors(source, shape_names.values())
    shape_model.graph.node.extend(
        onnx.helper.make_node("Shape", [name], [shape_name])
        for name, shape_name in shape_names.items()
    )
    shapes = Session(shape_model, optimize=False)(feed)
    maps = {
        name: np.broadcast_to(np.int32(index), shapes[shape_name])
        for index, (name, shape_name) in enumerate(shape_names.items())
    }
    for node in reversed(layout_nodes):
        attributes = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in node.attribute
        }
        name = node.output[0]
        if node.op_type == "Concat":
            maps[name] = np.concatenate(
                [maps[operand] for operand in node.input], attributes.get("axis", 1)
            )
        elif node.op_type == "Transpose":
            maps[name] = maps[node.input[0]].transpose(attributes.get("perm"))
        else:
            maps[name] = maps[node.input[0]].reshape(maps[name].shape)
    return {name: maps[name] for name in output_names}, list(tensors)


def _split_output(
    origin_map: Array, origin_types: Array
) -> list[tuple[QuantityType, int, tuple[int, int | None]]]:
    """Return the type, axis and span of each slice, or nothing if the output has one origin.

    A detector concatenates along two axes. Quantities lie along the one on which the type changes,
    or else along the shorter one; the other holds the pyramid levels.
    """
    type_map = origin_types[origin_map]
    axes = [axis for axis in range(origin_map.ndim) if _find_boundaries(origin_map, axis)]
    if not axes:
        return []
    axis = min(
        axes, key=lambda index: (not _find_boundaries(type_map, index), origin_map.shape[index])
    )
    boundaries = _find_boundaries(origin_map, axis)
    if len(boundaries) >= _MAX_QUANTITIES:
        boundaries = _find_boundaries(type_map, axis)
    parts = []
    for start, stop in pairwise([0, *boundaries, None]):
        values = type_map.swapaxes(0, axis)[start:stop]
        value_type = (
            QuantityType(values.min()) if values.min() == values.max() else QuantityType.TENSOR
        )
        parts.append((value_type, axis, (start or 0, stop)))
    return parts if 1 < len(parts) <= _MAX_QUANTITIES else []


def _find_boundaries(labels: Array, axis: int) -> list[int]:
    """Return the indices along `axis` at which any element differs from its predecessor."""
    slices = labels.swapaxes(0, axis)
    changes = (slices[1:] != slices[:-1]).any(tuple(range(1, labels.ndim)))
    return (np.flatnonzero(changes) + 1).tolist()
