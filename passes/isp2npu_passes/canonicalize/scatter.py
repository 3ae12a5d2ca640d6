"""Rewrites slice assignment (`y[:, 2:4] = update`) from ScatterND to Slice and Concat."""

from math import prod

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit
from isp2npu.support.typing import Array

_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def expand_slice_assignment(graph: gs.Graph, node: gs.Node) -> bool:
    """Rewrite a ScatterND whose constant indices are a Cartesian product of per-axis indices."""
    indices = edit.get_constant_input(node, 1) if edit.get_op_type(node) == "ScatterND" else None
    if indices is None or not indices.size:
        return False
    (data, _, updates), output = node.inputs, node.outputs[0]
    shape, index_depth = edit.get_static_shape(data), indices.shape[-1]
    if not shape or None in shape[:index_depth] or shape.count(None) > 1:
        return False
    sizes = np.array(shape[:index_depth], np.int64)
    if ((indices < -sizes) | (indices >= sizes)).any():
        return False
    axis_indices = _factorize_indices(indices.reshape(-1, index_depth) % sizes)
    if axis_indices is None:
        return False
    block_shape = [*map(len, axis_indices), *shape[index_depth:]]
    if edit.get_static_shape(updates) != block_shape:
        reshaped = [-1 if size is None else size for size in block_shape]
        updates = edit.add(graph, "Reshape", [updates, reshaped], f"{output.name}/updates")

    # Narrow `data` to the assigned block axis by axis, then widen the new block in reverse order.
    enclosing_blocks = []
    for axis, selected in enumerate(axis_indices):
        if not np.array_equal(selected, np.arange(sizes[axis])):
            enclosing_blocks.append((data, axis, selected))
            data = _select_indices(graph, data, axis, selected, f"{output.name}/block")
    if reduction := _REDUCTIONS.get(node.attrs.get("reduction")):
        updates = edit.add(graph, reduction, [data, updates], f"{output.name}/reduced")
    for block, axis, selected in reversed(enclosing_blocks):
        remaining = np.setdiff1d(np.arange(sizes[axis]), selected)
        before, after = remaining[remaining < selected[0]], remaining[remaining > selected[0]]
        prefix, suffix = (
            [_select_indices(graph, block, axis, part, f"{output.name}/kept")] if part.size else []
            for part in (before, after)
        )
        parts = [*prefix, updates, *suffix]
        updates = edit.add(graph, "Concat", parts, f"{output.name}/joined", axis=axis)
        order = np.argsort(np.concatenate([before, selected, after]))
        if (np.diff(order) != 1).any():
            updates = _select_indices(graph, updates, axis, order, f"{output.name}/ordered")
    edit.add(graph, "Identity", [updates], output)
    return True


def _factorize_indices(rows: Array) -> list[Array] | None:
    """Return the indices of each axis if `rows` is their Cartesian product in row-major order."""
    axis_indices = [column[np.sort(np.unique(column, return_index=True)[1])] for column in rows.T]
    if prod(map(len, axis_indices)) != len(rows):
        return None
    grid = np.stack(np.meshgrid(*axis_indices, indexing="ij"), -1).reshape(rows.shape)
    return axis_indices if np.array_equal(grid, rows) else None


def _select_indices(
    graph: gs.Graph, source: gs.Tensor, axis: int, indices: Array, name: str
) -> gs.Variable:
    selection = data_movement.make_take(axis, indices).indices
    if isinstance(selection, range):
        bounds = [[selection.start], [selection.stop], [axis], [selection.step]]
        return edit.add(graph, "Slice", [source, *bounds], name)
    return edit.add(graph, "Gather", [source, indices], name, axis=axis)
