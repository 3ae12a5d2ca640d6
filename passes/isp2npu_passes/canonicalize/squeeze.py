"""Gives each Squeeze explicit axes, so that later tensors have a static rank."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, shapes
from isp2npu.graph.convert import create_fragment
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

RANK_DEPENDS_ON_BATCH = "the output's rank depends on the batch size"

_OUTPUT_TOLERANCE = 1e-4
"""Error, relative to an output's maximum magnitude, up to which the output counts as unchanged. It
admits a different summation order, but not a broadcast along a different axis."""


def set_squeeze_axes(graph: gs.Graph, context: Context) -> None:
    """Set the axes of each Squeeze that has none, from the first calibration sample.

    Such a Squeeze removes a dynamic batch axis at batch size 1 only. The batch axis is kept, and
    removed from the outputs at batch size 1. If keeping it changes the sample's results, the model
    works only at batch size 1: the axis is then listed, and other batch sizes fail at run time.
    """
    nodes = [
        node
        for node in graph.nodes
        if edit.get_op_type(node) == "Squeeze"
        and not edit.has_input(node, 1)
        and edit.get_variable_inputs(node)
    ]
    if not nodes:
        return
    example, sources = context.samples[0], [node.inputs[0] for node in nodes]
    expected = _evaluate_tensors(graph, [*graph.outputs, *sources], example)
    unit_axes = [np.flatnonzero(np.equal(expected[source.name].shape, 1)) for source in sources]
    if any((edit.get_static_shape(tensor) or [1])[0] is None for tensor in graph.inputs):
        for node, axes in zip(nodes, unit_axes, strict=True):
            has_dynamic_batch = (edit.get_static_shape(node.inputs[0]) or [None])[0] is None
            _set_axes(node, axes[axes > 0] if has_dynamic_batch else axes)
        if (extra_axes := _find_extra_axes(graph, expected, example)) is not None:
            _restore_output_ranks(graph, context, extra_axes)
            return
    for node, axes in zip(nodes, unit_axes, strict=True):
        _set_axes(node, axes)
    _infer_ranks(graph, example)


def _restore_output_ranks(graph: gs.Graph, context: Context, extra_axes: dict[str, int]) -> None:
    """Add host nodes that remove each output's extra axis at batch size 1."""
    _infer_ranks(graph, context.samples[0])
    for output in list(graph.outputs):
        if output.name in extra_axes:
            _squeeze_if_unit(graph, output, extra_axes[output.name])
            context.host[output.inputs[0].name] = RANK_DEPENDS_ON_BATCH
    shapes.infer_shapes(graph, context.samples[0])


def _set_axes(node: gs.Node, axes: Array) -> None:
    node.op, node.inputs = "Squeeze" if axes.size else "Identity", node.inputs[:1]
    if axes.size:
        edit.set_input(node, 1, axes)


def _evaluate_tensors(graph: gs.Graph, tensors: list[gs.Tensor], example: Feed) -> Feed:
    computed = {tensor.name: tensor for tensor in tensors if tensor.inputs}
    fragment = create_fragment(graph, edit.find_ancestors(graph.nodes, tensors), computed)
    return example | fragment(example)


def _find_extra_axes(graph: gs.Graph, expected: Feed, example: Feed) -> dict[str, int] | None:
    """Return the axis that each output gained, or None if an output changed in any other way."""
    try:
        actual = _evaluate_tensors(graph, graph.outputs, example)
    except InputError:
        return None
    extra_axes = {}
    for name in (tensor.name for tensor in graph.outputs if tensor.inputs):
        value, reference = actual[name], expected[name]
        if value.shape != reference.shape:
            unit_axes = (axis for axis, size in enumerate(value.shape) if size == 1)
            axis = next(
                (index for index in unit_axes if value.squeeze(index).shape == reference.shape),
                None,
            )
            if axis is None:
                return None
            extra_axes[name], value = axis, value.squeeze(axis)
        tolerance = _OUTPUT_TOLERANCE * np.abs(reference[np.isfinite(reference)]).max(initial=0)
        if not np.allclose(value, reference, atol=tolerance, equal_nan=True):
            return None
    return extra_axes


def _infer_ranks(graph: gs.Graph, example: Feed) -> None:
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs if tensor.outputs):
        tensor.shape = None
    shapes.infer_shapes(graph, example)


def _squeeze_if_unit(graph: gs.Graph, output: gs.Variable, axis: int) -> None:
    """Remove `axis` from `output` whenever its size is 1."""
    producer, name = output.inputs[0], output.name
    batched = gs.Variable(f"{name}/batched", output.dtype)
    producer.outputs = [batched if tensor is output else tensor for tensor in producer.outputs]
    edit.move_readers(output, batched)
    # Empty `axes` would select every axis of size 1, so an extra axis is always listed.
    expanded = edit.add(graph, "Unsqueeze", [batched, [axis]], f"{name}/expanded")
    sizes = edit.add(graph, "Shape", [expanded], f"{name}/sizes", start=axis, end=axis + 2)
    is_unit = edit.add(graph, "Equal", [sizes, 1], f"{name}/is_unit")
    axes = edit.add(graph, "Compress", [[axis, axis + 1], is_unit], f"{name}/axes")
    edit.add(graph, "Squeeze", [expanded, axes], output)
    graph.nodes[-1].name = f"{name}/squeeze_batch"
