"""The elementwise function that a Table node computes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph.op_traits import TABLE


@dataclass(frozen=True)
class ElementwiseFunction:
    """A scalar function of one tensor, which quantizes to a lookup table (LUT).

    A Table node stores its function in the attribute "curve".
    """

    graph: gs.Graph
    """Elementwise nodes with scalar constants, from the input "x" to one output."""
    name: str
    """The name in summaries, such as "silu" or "Pow, Mul"."""

    @classmethod
    def from_nodes(
        cls, nodes: Sequence[gs.Node], source: gs.Variable, opset: int
    ) -> ElementwiseFunction:
        """Copy `nodes` into a function from `source` to the output of the last node.

        All elements of each constant input must be equal. Table nodes are inlined.
        """
        function_input = gs.Variable("x", np.float32)
        copied_nodes = _copy_nodes(nodes, {id(source): function_input}, "")
        graph = gs.Graph(copied_nodes, [function_input], [copied_nodes[-1].outputs[0]], opset=opset)
        return cls(graph, ", ".join(node.op for node in copied_nodes))

    def expand_to_nodes(self, name: str, source: gs.Variable, output: gs.Variable) -> list[gs.Node]:
        """Return new standard nodes from `source` to `output`. The last node is named `name`."""
        nodes = _copy_nodes(self.graph.nodes, {id(self.graph.inputs[0]): source}, f"{name}/")
        nodes[-1].name, nodes[-1].outputs = name, [output]
        return nodes


def _copy_nodes(
    nodes: Sequence[gs.Node], copied_tensors: dict[int, gs.Tensor], prefix: str
) -> list[gs.Node]:
    """Copy `nodes`. `copied_tensors` maps the id of a tensor to its copy, and is updated."""
    copied_nodes: list[gs.Node] = []
    for node in nodes:
        name = f"{prefix}{node.op}{len(copied_nodes)}"
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant):
                scalar = tensor.values.reshape(-1)[:1].reshape(())
                copied_tensors[id(tensor)] = gs.Constant(f"{name}/{index}", scalar)
        inputs = [copied_tensors.get(id(tensor), gs.Variable.empty()) for tensor in node.inputs]
        output = copied_tensors[id(node.outputs[0])] = gs.Variable(f"{name}/result")
        if node.op == TABLE:
            copied_nodes += node.attrs["curve"].expand_to_nodes(name, inputs[0], output)
        else:
            copied_nodes.append(gs.Node(node.op, name, dict(node.attrs), inputs, [output]))
    return copied_nodes
