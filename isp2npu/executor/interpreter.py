"""Node-by-node execution of a graph in torch, with onnxruntime as the fallback."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.executor.elementwise import NAMED_ACTIVATIONS
from isp2npu.executor.operators import Operator, get_torch_operator
from isp2npu.executor.tensors import to_array, to_tensor
from isp2npu.graph import edit
from isp2npu.graph.convert import collect_constants, create_fragment
from isp2npu.graph.elementwise_function import ElementwiseFunction
from isp2npu.graph.op_traits import TABLE
from isp2npu.support.typing import Array


class _Instruction(NamedTuple):
    node: gs.Node
    operator: Operator
    input_names: list[str]
    dead_names: set[str]
    """The inputs that no later node uses, which are freed after this node."""


class Executor:
    """Runs a graph in torch, with gradients.

    Feature maps are stored in channels-last memory format. An operator without a torch
    implementation runs in onnxruntime, and no gradient flows through it.

    Attributes:
        nodes: The nodes that a call runs, in order.
        device: The torch device.
        constants: The constant tensors, by name. Replace an entry by a `Parameter` to train it.
    """

    def __init__(
        self,
        graph: gs.Graph,
        outputs: Iterable[gs.Tensor] | None = None,
        device: str = "cpu",
        nodes: Sequence[gs.Node] | None = None,
    ):
        """Prepare the execution of `graph`.

        Args:
            graph: The graph to run.
            outputs: The tensors to return. The default is the graph's outputs.
            device: The torch device to compute on.
            nodes: The nodes to run, in order. The default is all that `outputs` depend on.
        """
        outputs = list(graph.outputs if outputs is None else outputs)
        self.nodes = list(edit.find_ancestors(graph.nodes, outputs) if nodes is None else nodes)
        self.device = device
        self.constants = {
            constant.name: to_tensor(constant.values, device)
            for constant in collect_constants(self.nodes, outputs)
        }
        self._output_names = [tensor.name for tensor in outputs]
        self._instructions = [
            _Instruction(
                node,
                _create_operator(graph, node, device),
                [tensor.name for tensor in node.inputs],
                last_uses.difference(self._output_names),
            )
            for node, last_uses in zip(self.nodes, _find_last_uses(self.nodes), strict=True)
        ]

    def __call__(
        self,
        feed: Mapping[str, Array | Tensor],
        hook: Callable[[str, Tensor], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Run the nodes, and return the outputs by name.

        Args:
            feed: The input values, by name.
            hook: A forward hook, called with the name and value of every input and node output.
                Its result replaces the value, so it can observe a tensor or fake-quantize it.
        """
        hook = hook or (lambda _name, value: value)
        values = dict(self.constants)
        values |= {name: hook(name, to_tensor(value, self.device)) for name, value in feed.items()}
        for node, operator, input_names, dead_names in self._instructions:
            result = operator(node.attrs, *(values[name] if name else None for name in input_names))
            results = result if isinstance(result, list) else [result]
            for tensor, value in zip(node.outputs, results, strict=False):
                values[tensor.name] = hook(tensor.name, value)
            for name in dead_names:
                del values[name]
        return {name: values[name] for name in self._output_names}


def evaluate_function(function: ElementwiseFunction, values: Array) -> Array:
    """Return `function` at each element of `values`, computed in float64."""
    points = torch.from_numpy(values.astype(np.float64).reshape(-1))
    return _create_table_operator(function, "cpu")({}, points).numpy().reshape(values.shape)


def is_differentiable(node: gs.Node) -> bool:
    """Return whether `Executor` runs `node` in torch rather than in onnxruntime."""
    return node.op == TABLE or get_torch_operator(node) is not None


def _find_last_uses(nodes: Sequence[gs.Node]) -> list[set[str]]:
    """Return, for each node, the names of its variable inputs that no later node uses."""
    last_consumers = {
        tensor.name: index
        for index, node in enumerate(nodes)
        for tensor in edit.get_variable_inputs(node)
    }
    last_uses: list[set[str]] = [set() for _ in nodes]
    for name, index in last_consumers.items():
        last_uses[index].add(name)
    return last_uses


def _create_operator(graph: gs.Graph, node: gs.Node, device: str) -> Operator:
    if node.op == TABLE:
        return _create_table_operator(node.attrs["curve"], device)
    return get_torch_operator(node) or _create_onnxruntime_operator(graph, node, device)


def _create_table_operator(function: ElementwiseFunction, device: str) -> Callable[..., Tensor]:
    if function.name in NAMED_ACTIVATIONS:
        return lambda _attrs, x: NAMED_ACTIVATIONS[function.name](x)
    executor = Executor(function.graph, device=device, nodes=function.graph.nodes)
    return lambda _attrs, x: executor({"x": x})[function.graph.outputs[0].name]


def _create_onnxruntime_operator(graph: gs.Graph, node: gs.Node, device: str) -> Operator:
    output_names = [tensor.name for tensor in node.outputs]
    fragment = create_fragment(graph, [node], filter(None, output_names))

    def run_fragment(_attrs: object, *inputs: Tensor) -> list[Tensor]:
        feed = {
            tensor.name: to_array(value)
            for tensor, value in zip(node.inputs, inputs, strict=True)
            if isinstance(tensor, gs.Variable) and value is not None
        }
        outputs = fragment(feed)
        return [to_tensor(outputs.get(name, np.zeros(0)), device) for name in output_names]

    return run_fragment
