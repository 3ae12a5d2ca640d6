"""Expansion of an operand that lists only some axes, as those of Pad and Resize can."""

import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.support.typing import Array


def expand_operand(
    graph: gs.Graph, node: gs.Node, index: int, defaults: gs.Tensor | Array, positions: Array
) -> None:
    """Replace input `index` of `node` by `defaults`, with the input's values at `positions`.

    The operand may be computed at run time. If it is constant, constant folding removes the
    ScatterElements node that this adds.
    """
    inputs, name = [defaults, positions, node.inputs[index]], node.outputs[0].name
    edit.set_input(node, index, edit.add(graph, "ScatterElements", inputs, f"{name}/every_axis"))
