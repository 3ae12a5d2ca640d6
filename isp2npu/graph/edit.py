"""Queries and edits of a graphsurgeon graph, for use in passes.

A tensor that keeps its name must keep its value, because `verify` compares layers by tensor name.
New tensors may have any name, because `cleanup_graph` makes all names unique.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import networkx as nx
import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.support.typing import Array

type Rule = Callable[[gs.Graph, gs.Node], bool]
"""A rewrite rule: it returns True if it matched the node and changed the graph."""


def get_constant_input(node: gs.Node, index: int) -> Array | None:
    """Return the value of input `index` of `node`, or None if it is absent or not constant."""
    if index < len(node.inputs) and isinstance(node.inputs[index], gs.Constant):
        return node.inputs[index].values
    return None


def has_input(node: gs.Node, index: int) -> bool:
    """Return whether the optional input `index` of `node` is present."""
    return index < len(node.inputs) and not node.inputs[index].is_empty()


def get_variable_inputs(node: gs.Node) -> list[gs.Variable]:
    """Return the inputs of `node` that are present and not constant."""
    return [
        tensor
        for tensor in node.inputs
        if isinstance(tensor, gs.Variable) and not tensor.is_empty()
    ]


def get_producer(tensor: gs.Tensor) -> gs.Node | None:
    """Return the node that computes `tensor`, or None for a graph input or a constant."""
    return tensor.inputs[0] if tensor.inputs else None


def is_output(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """Return whether `tensor` is an output of `graph`."""
    return any(tensor is output for output in graph.outputs)


def get_only_consumer(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    """Return the consumer of `tensor`, or None unless it has one use and is not a graph output."""
    return tensor.outputs[0] if len(tensor.outputs) == 1 and not is_output(graph, tensor) else None


def get_op_type(node: gs.Node | None) -> str:
    """Return the operator type, prefixed by its domain if it has one, or "" if `node` is None."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op}" if node.domain else str(node.op)


def is_float(tensor: gs.Tensor) -> bool:
    """Return whether the element type of `tensor` is float32."""
    return bool(tensor.dtype == np.float32)


def get_static_shape(tensor: gs.Tensor) -> list[int | None] | None:
    """Return the shape with None for each dynamic axis, or None if the rank is unknown."""
    if tensor.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in tensor.shape]


def add(
    graph: gs.Graph, op: str, inputs: Sequence[Any], output: gs.Variable | str, **attrs: Any
) -> gs.Variable:
    """Append a node to `graph`, and return its output.

    Args:
        graph: The graph to edit.
        op: The ONNX operator type.
        inputs: The node's inputs. Numbers, lists and arrays become constants: float32 or int64,
            unless an array has another integer type. None omits an optional input.
        output: The name of a new tensor, or an existing tensor. The new node replaces the
            producer of an existing tensor, and takes that producer's name.
        **attrs: The node's attributes.
    """
    if isinstance(output, str):
        output = gs.Variable(output)
    old_producer = get_producer(output)
    tensors = [
        _to_graph_tensor(value, f"{output.name}/{index}") for index, value in enumerate(inputs)
    ]
    name = output.name
    if old_producer is not None:
        name = old_producer.name
        _detach_output(old_producer, output)
    graph.nodes.append(gs.Node(op, name, attrs, tensors, [output]))
    return output


def _to_graph_tensor(value: Any, name: str) -> gs.Tensor:
    if isinstance(value, gs.Tensor):
        return value
    if value is None:
        return gs.Variable.empty()
    array = np.asarray(value)
    if array.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
    return gs.Constant(name, array)


def set_input(node: gs.Node, index: int, value: Any) -> None:
    """Set input `index` of `node` to `value`, which is converted as in `add`.

    The previous input tensor is not modified, because other nodes may share it.
    """
    while len(node.inputs) <= index:
        node.inputs.append(gs.Variable.empty())
    node.inputs[index] = _to_graph_tensor(value, f"{node.name}/{index}")


def move_readers(old: gs.Tensor, new: gs.Tensor, readers: Iterable[gs.Node] | None = None) -> None:
    """Replace the input `old` by `new` in `readers`, which defaults to all consumers of `old`."""
    for consumer in list(old.outputs if readers is None else readers):
        consumer.inputs = [new if tensor is old else tensor for tensor in consumer.inputs]


def replace_producer(node: gs.Node, output: gs.Variable) -> None:
    """Make `node` the producer of `output`, which replaces its first output."""
    _detach_output(output.inputs[0], output)
    node.outputs[0] = output


def bypass(graph: gs.Graph, output: gs.Variable, source: gs.Tensor) -> bool:
    """Remove the producer of `output`, and use the equal tensor `source` instead.

    The names of the graph's inputs and outputs are preserved, with an Identity node if necessary.

    Returns:
        False if nothing changed, because the producer is already such an Identity node.
    """
    node = output.inputs[0]
    if not is_output(graph, output):
        move_readers(output, source)
        _detach_output(node, output)
    elif source.inputs and not is_output(graph, source):
        producer = source.inputs[0]
        _detach_output(node, output)
        producer.outputs = [output if tensor is source else tensor for tensor in producer.outputs]
        move_readers(source, output)
    elif node.op != "Identity":
        add(graph, "Identity", [source], output)
    else:
        return False
    return True


def _detach_output(node: gs.Node, output: gs.Variable) -> None:
    """Remove `output` from `node`. If it is the only output, disconnect the inputs too."""
    if len(node.outputs) > 1:
        placeholder = gs.Variable(f"{output.name}/unused")
        node.outputs = [placeholder if tensor is output else tensor for tensor in node.outputs]
    else:
        node.outputs.clear()
        node.inputs.clear()


def apply(graph: gs.Graph, rules: Sequence[Rule]) -> bool:
    """Apply the first matching rule to each node of `graph`, in one traversal.

    Nodes that the rules add are not visited.

    Returns:
        Whether any rule matched. If so, `cleanup_graph` has been called.
    """
    changed = False
    for node in list(graph.nodes):
        if node.outputs and any(rule(graph, node) for rule in rules):
            changed = True
    if changed:
        cleanup_graph(graph)
    return changed


def build_dependency_graph(nodes: Sequence[gs.Node]) -> nx.DiGraph[int]:
    """Return the edges from producers to consumers, between indices into `nodes`."""
    producers = {id(tensor): index for index, node in enumerate(nodes) for tensor in node.outputs}
    dependencies: nx.DiGraph[int] = nx.DiGraph()
    dependencies.add_nodes_from(range(len(nodes)))
    dependencies.add_edges_from(
        (producers[id(tensor)], index)
        for index, node in enumerate(nodes)
        for tensor in node.inputs
        if id(tensor) in producers and not tensor.is_empty()
    )
    return dependencies


def find_reachable(dependencies: nx.DiGraph[int], start_indices: list[int]) -> set[int]:
    """Return `start_indices` and all their descendants in `dependencies`."""
    return {index for layer in nx.bfs_layers(dependencies, start_indices) for index in layer}


def find_ancestors(nodes: Sequence[gs.Node], tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
    """Return the subset of `nodes` that `tensors` depend on, in a stable topological order.

    Raises:
        ValueError: If those nodes contain a cycle.
    """
    tensor_ids = {id(tensor) for tensor in tensors}
    dependencies = build_dependency_graph(nodes)
    producers = [
        index
        for index, node in enumerate(nodes)
        if any(id(tensor) in tensor_ids for tensor in node.outputs)
    ]
    ancestors = find_reachable(dependencies.reverse(copy=False), producers)
    dependencies.remove_nodes_from(set(dependencies) - ancestors)
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(dependencies)]
    except nx.NetworkXUnfeasible:
        names = ", ".join(nodes[edge[0]].name for edge in nx.find_cycle(dependencies))
        raise ValueError(f"the graph has a cycle through {names}") from None


def cleanup_graph(graph: gs.Graph) -> None:
    """Remove dead nodes, sort the others topologically, and make all names unique."""
    nodes = list({id(node): node for node in graph.nodes}.values())
    graph.nodes = find_ancestors(nodes, graph.outputs)
    live_ids = {id(node) for node in graph.nodes}
    for node in nodes:
        if id(node) not in live_ids:
            node.inputs.clear()
            node.outputs.clear()
    node_names, tensor_names = UniqueNames(), UniqueNames()
    for node in graph.nodes:
        node.name = node_names.make_unique_name(node.name or f"{node.op}_{node.outputs[0].name}")
    # The graph's inputs and outputs come first, so that they keep their names.
    tensors = [*graph.inputs, *graph.outputs]
    tensors += [tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)]
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if not tensor.is_empty():
            tensor.name = tensor_names.make_unique_name(tensor.name)


class UniqueNames:
    """A generator of names that differ from each other and from a set of reserved names."""

    def __init__(self, reserved_names: Iterable[str] = ()):
        """Create a generator that never returns one of `reserved_names`."""
        self._counts = dict.fromkeys(reserved_names, 1)

    def make_unique_name(self, prefix: str) -> str:
        """Return `prefix` if it is unused, and otherwise `prefix` with a suffix such as "#2"."""
        name = prefix
        while name in self._counts:
            self._counts[prefix] += 1
            name = f"{prefix}#{self._counts[prefix]}"
        self._counts[name] = 1
        return name
