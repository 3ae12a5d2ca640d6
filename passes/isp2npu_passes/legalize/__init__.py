"""Legalization: rewrites operators into ones that the target supports, within its limits.

Every rewrite is exact in floating point. A node that no rewrite covers is left to partitioning.
"""

from dataclasses import dataclass
from functools import partial

import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit, op_traits
from isp2npu.graph.shapes import infer_concrete_shapes, infer_shapes
from isp2npu.pipeline.base import CANONICAL, LEGAL, TABLES_FOLDED, Context, Pass
from isp2npu_passes.legalize import channels
from isp2npu_passes.legalize.resizes import rewrite_resize
from isp2npu_passes.legalize.windows import rewrite_window_operator
from isp2npu_targets.constraints import limits

_LIMITS_WITHOUT_REWRITE = {"rank", "channels", "separable"}


@dataclass(frozen=True)
class Legalize(Pass):
    """Rewrite operators that exceed the target's limits, wherever an exact rewrite exists."""

    requires = frozenset({CANONICAL, TABLES_FOLDED})
    ensures = frozenset({LEGAL})
    precedes = frozenset()
    disturbs = frozenset()

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Apply the per-channel rules, then the rules for limits, each to a fixed point."""
        target = context.target
        rules: list[edit.Rule] = [*channels.RULES, partial(_rewrite_as_reshape, target)]
        while edit.apply(graph, rules):
            infer_shapes(graph)
        if all(bound is None for _, bound in target.limits):
            return
        while True:
            shapes = infer_concrete_shapes(graph, context.input_shapes)
            if not edit.apply(graph, [partial(_rewrite_within_limits, target, shapes)]):
                return
            infer_shapes(graph)


def _rewrite_as_reshape(target: Target, graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a Flatten, Squeeze or Unsqueeze that `target` lacks by a Reshape."""
    if (
        edit.get_op_type(node) not in op_traits.RESHAPE_OPS
        or node.op in target.operators
        or "Reshape" not in target.operators
    ):
        return False
    shape = edit.get_static_shape(node.outputs[0])
    if not shape or 0 in shape or None in shape[1:]:
        return False
    edit.add(graph, "Reshape", [node.inputs[0], [-1, *shape[1:]]], node.outputs[0])
    return True


def _rewrite_within_limits(
    target: Target, shapes: limits.Shapes, graph: gs.Graph, node: gs.Node
) -> bool:
    """Rewrite `node` if it exceeds a limit. No size that is dynamic in the model becomes static."""
    exceeded = limits.find_exceeded_limits(node, shapes, target).keys() - _LIMITS_WITHOUT_REWRITE
    if not exceeded or len(node.outputs) > 1 or len(edit.get_variable_inputs(node)) > 1:
        return False
    has_static_size = None not in (edit.get_static_shape(node.inputs[0]) or [None])[1:]
    if node.op == "Resize":
        return has_static_size and rewrite_resize(graph, node, shapes, exceeded)
    return rewrite_window_operator(graph, node, shapes, target, exceeded, has_static_size)
