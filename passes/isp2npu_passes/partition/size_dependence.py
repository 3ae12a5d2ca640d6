"""Partitioning of tensors whose magnitude grows with a dynamic input size.

A sum over all pixels is an example. A scale calibrated at one size would saturate at a larger one.
"""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit, op_traits
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed
from isp2npu_passes.partition.host_reasons import HostReason
from isp2npu_passes.partition.post_processing import assign_post_processing

_SUMMING_REDUCTIONS = {"GlobalLpPool", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"}
_MIN_GROWTH = 1.3
"""RMS ratio at twice the size above which a tensor is size-dependent. An L2 norm has sqrt(2)."""


def assign_size_dependent_nodes(graph: gs.Graph, context: Context) -> None:
    """Keep size-dependent tensors off the accelerator, or make the responsible input axes static.

    Nodes that read or write such tensors go to the host, where they are correct at every size. If
    they include a convolution or a matrix product, and calibration has one size, the input axes
    are fixed at that size instead, and runtimes reject any other.
    """
    for axis_group in ({0}, range(1, max(len(tensor.shape) for tensor in graph.inputs))):
        dynamic_axes = {
            tensor.name: [axis for axis in _list_dynamic_axes(tensor) if axis in axis_group]
            for tensor in graph.inputs
        }
        nodes = _find_size_dependent_nodes(graph, context, dynamic_axes)
        if not nodes:
            continue
        layer = next((node for node in nodes if node.op in op_traits.MAC_OPS), None)
        sample_shapes = {tuple(v.shape for v in feed.values()) for feed in context.samples}
        if layer is None or len(sample_shapes) > 1:
            context.host |= dict.fromkeys((node.name for node in nodes), HostReason.SIZE_DEPENDENT)
            assign_post_processing(graph, context.host)
            continue
        for tensor in graph.inputs:
            if dynamic_axes[tensor.name]:
                _make_axes_static(tensor, dynamic_axes[tensor.name], layer, context)


def _make_axes_static(
    tensor: gs.Variable, axes: list[int], layer: gs.Node, context: Context
) -> None:
    """Fix `axes` of the input `tensor` at the calibration size, with a warning naming `layer`."""
    sizes = context.samples[0][tensor.name].shape
    tensor.shape = [sizes[axis] if axis in axes else size for axis, size in enumerate(tensor.shape)]
    context.warnings.append(
        f"Axes {axes} of input '{tensor.name}' are now fixed at "
        f"{[sizes[axis] for axis in axes]}: the values at {layer.op} '{layer.name}' grow "
        "with them. Compile once for each size."
    )


def _list_dynamic_axes(tensor: gs.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(edit.get_static_shape(tensor) or ()) if size is None]


def _find_size_dependent_nodes(
    graph: gs.Graph, context: Context, dynamic_axes: dict[str, list[int]]
) -> list[gs.Node]:
    """Return the accelerator nodes with a tensor that grows when `dynamic_axes` are doubled."""
    if not any(dynamic_axes.values()):
        return []
    origins = [index for index, node in enumerate(graph.nodes) if _can_grow_with_size(node)]
    downstream = edit.find_reachable(edit.build_dependency_graph(graph.nodes), origins)
    if all(graph.nodes[index].name in context.host for index in downstream):
        return []
    names = {tensor.name for index in downstream for tensor in graph.nodes[index].outputs}
    example = context.samples[0]
    tiled = {
        name: np.tile(value, [1 + (axis in dynamic_axes[name]) for axis in range(value.ndim)])
        for name, value in example.items()
    }
    calibrated_rms = _measure_rms(graph, example, names)
    try:
        tiled_rms = _measure_rms(graph, tiled, names)
    except InputError, RuntimeError, IndexError:
        return []  # The float model itself rejects the doubled size.
    growing: set[str] = set()
    nodes = []
    for node in (graph.nodes[index] for index in sorted(downstream)):
        reads_growing = any(tensor.name in growing for tensor in node.inputs)
        if not reads_growing and not _can_grow_with_size(node):
            continue
        outputs = calibrated_rms.keys() & {tensor.name for tensor in node.outputs}
        grown = {name for name in outputs if tiled_rms[name] > _MIN_GROWTH * calibrated_rms[name]}
        growing |= grown
        if (reads_growing or grown) and node.name not in context.host:
            nodes.append(node)
    return nodes


def _can_grow_with_size(node: gs.Node) -> bool:
    """Return whether `node` sums over a dynamic axis, or may convert a size or index to float."""
    op = edit.get_op_type(node)
    if op in _SUMMING_REDUCTIONS:
        source, axes = node.inputs[0], edit.get_constant_input(node, 1)
        reduced_axes, _ = data_movement.get_reduced_axes(
            op, node.attrs, axes, len(source.shape or ())
        )
        return not set(reduced_axes).isdisjoint(_list_dynamic_axes(source))
    if op == "MatMul":
        left_shape, right_shape = (
            edit.get_static_shape(tensor) or [None] for tensor in node.inputs
        )
        is_weighted_mean = edit.get_op_type(edit.get_producer(node.inputs[0])) == "Softmax"
        return left_shape[-1] is right_shape[-2:][0] is None and not is_weighted_mean
    if op == "Cast":
        return node.inputs[0].dtype in (np.int32, np.int64) and edit.is_float(node.outputs[0])
    return op in ("CumSum", "Einsum", "Range")


def _measure_rms(graph: gs.Graph, feed: Feed, names: Collection[str]) -> dict[str, float]:
    """Return the root mean square of each floating-point tensor among `names`."""
    from torch import Tensor

    from isp2npu.executor import Executor

    rms = {}

    def record_rms(name: str, value: Tensor) -> Tensor:
        if name in names and value.is_floating_point():
            rms[name] = float(value.norm()) / max(value.numel(), 1) ** 0.5
        return value

    Executor(graph)(feed, record_rms)
    return rms
