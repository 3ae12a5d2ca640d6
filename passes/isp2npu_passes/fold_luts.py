"""The `fold-luts` pass, which fuses elementwise functions of one tensor into Table nodes.

The quantizer later samples each Table into a lookup table (LUT), so a function costs one lookup and
one rounding regardless of how many operators the exporter used for it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.graph.convert import create_fragment
from isp2npu.graph.elementwise_function import ElementwiseFunction
from isp2npu.pipeline.base import TABLES_FOLDED, Context, Pass

_TAIL_POINTS = np.geomspace(8, 1e6, 16)
_PROBE_POINTS = np.concatenate([-_TAIL_POINTS, np.linspace(-8, 8, 129), _TAIL_POINTS])
"""Inputs at which a function is compared with the named activations. They are dense where those are
nonlinear, and extend far enough to detect a clipped variant."""
_MATCH_TOLERANCE = 2e-6
"""Relative and absolute tolerance of that comparison. It must admit constants that were rounded to
float32, but a larger value would replace a merely similar function by the named one."""


@dataclass(frozen=True)
class FoldLuts(Pass):
    """Fold each elementwise function of one tensor, such as a gamma curve, into a lookup table."""

    ensures = frozenset({TABLES_FOLDED})
    precedes = frozenset()
    disturbs = frozenset()

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Insert Table nodes into `graph`, and Gathers for functions between integer types."""
        # All functions are extracted before the first edit, because they can have common nodes.
        tables = [
            (source, output, function)
            for source, nodes in _find_elementwise_regions(graph, context.codes)
            for output, function in _extract_functions(graph, source, nodes)
        ]
        for source, output, function in tables:
            edit.add(graph, op_traits.TABLE, [source], output, curve=function)
        edit.cleanup_graph(graph)
        edit.apply(graph, [partial(_convert_to_integer_lookup, context.host)])


def _find_elementwise_regions(
    graph: gs.Graph, fixed_tensors: Collection[str]
) -> list[tuple[gs.Variable, list[gs.Node]]]:
    """Return pairs of a float tensor and all nodes that are elementwise functions of it alone.

    A tensor in `fixed_tensors` has prescribed quantization parameters and must stay in the graph,
    so it starts a new region.
    """
    region_sources: dict[str, gs.Variable] = {}
    region_nodes: dict[str, list[gs.Node]] = defaultdict(list)
    for node in graph.nodes:
        sources = [
            tensor if tensor.name in fixed_tensors else region_sources.get(tensor.name, tensor)
            for tensor in edit.get_variable_inputs(node)
        ]
        has_one_source = len({id(source) for source in sources}) == 1
        if has_one_source and _is_scalar_function(node) and edit.is_float(sources[0]):
            region_sources[node.outputs[0].name] = sources[0]
            region_nodes[sources[0].name].append(node)
    return [(region_sources[nodes[0].outputs[0].name], nodes) for nodes in region_nodes.values()]


def _is_scalar_function(node: gs.Node) -> bool:
    """Return whether `node` is elementwise, with uniform constants that preserve the shape."""
    if edit.get_op_type(node) not in op_traits.ELEMENTWISE_OPS:
        return False
    source, output = edit.get_variable_inputs(node)[0], node.outputs[0]
    if output.dtype not in (np.float32, np.bool_):
        return False
    constants = [tensor.values for tensor in node.inputs if isinstance(tensor, gs.Constant)]
    preserves_shape = edit.get_static_shape(source) == edit.get_static_shape(output)
    return all(
        values.size and (values == values.flat[0]).all() and (values.ndim == 0 or preserves_shape)
        for values in constants
    )


def _extract_functions(
    graph: gs.Graph, source: gs.Variable, nodes: list[gs.Node]
) -> Iterator[tuple[gs.Variable, ElementwiseFunction]]:
    """Yield each float tensor that is used outside the region, with its function of `source`.

    A single Relu or Clip is skipped, because it becomes the fused activation of its producer.
    """
    node_names = {node.name for node in nodes}
    for output in (node.outputs[0] for node in nodes):
        is_used_outside = edit.is_output(graph, output) or any(
            consumer.name not in node_names for consumer in output.outputs
        )
        if is_used_outside and edit.is_float(output):
            ancestors = edit.find_ancestors(nodes, [output])
            if len(ancestors) > 1 or ancestors[0].op not in op_traits.CLAMP_OPS:
                function = ElementwiseFunction.from_nodes(ancestors, source, graph.opset)
                yield output, _identify_activation(function)


def _identify_activation(function: ElementwiseFunction) -> ElementwiseFunction:
    """Name `function` if its values match SiLU, hard-swish, GELU or Mish, in any decomposition."""
    # torch is slow to import, and is needed only if the model has a table.
    import torch

    from isp2npu.executor import evaluate_function
    from isp2npu.executor.elementwise import NAMED_ACTIVATIONS

    values = evaluate_function(function, _PROBE_POINTS)
    for name, activation in NAMED_ACTIVATIONS.items():
        expected = activation(torch.from_numpy(_PROBE_POINTS)).numpy()
        if np.allclose(values, expected, rtol=_MATCH_TOLERANCE, atol=_MATCH_TOLERANCE):
            return ElementwiseFunction(function.graph, name)
    return function


def _convert_to_integer_lookup(host: dict[str, str], graph: gs.Graph, node: gs.Node) -> bool:
    """Replace Cast, Table and Cast from uint8 or uint16 to an integer type by an exact Gather."""
    table = _match_producer(node, "Cast", op_traits.TABLE)
    input_cast = _match_producer(table, op_traits.TABLE, "Cast")
    if input_cast is None or np.dtype(node.outputs[0].dtype).kind not in "iu":
        return False
    source, output = input_cast.inputs[0], node.outputs[0]
    if source.dtype not in (np.uint8, np.uint16):
        return False
    fragment = create_fragment(graph, [input_cast, table, node], [output.name])
    domain = np.arange(_get_max_value(source) + 1, dtype=source.dtype)
    entries = fragment({source.name: domain})[output.name]
    index = edit.add(graph, "Cast", [source], f"{output.name}/index", to=onnx.TensorProto.INT32)
    if node.name in host:
        host[index.name] = host[node.name]
    table_name = f"{output.name.rpartition('/')[0] or output.name}/table"
    edit.add(graph, "Gather", [gs.Constant(table_name, entries), index], output)
    return True


def _get_max_value(tensor: gs.Variable) -> int:
    """Return an upper bound of an unsigned `tensor`, from its type or from a Clip and a Cast."""
    type_max = int(np.iinfo(tensor.dtype).max)
    clip = _match_producer(edit.get_producer(tensor), "Cast", "Clip")
    if clip is None:
        return type_max
    low, high = edit.get_constant_input(clip, 1), edit.get_constant_input(clip, 2)
    return type_max if low is None or high is None or low < 0 else min(int(high), type_max)


def _match_producer(node: gs.Node | None, op: str, producer_op: str) -> gs.Node | None:
    """Return the producer of the first input of `node`, if both have the expected types."""
    if node is None or edit.get_op_type(node) != op:
        return None
    producer = edit.get_producer(node.inputs[0])
    return producer if edit.get_op_type(producer) == producer_op else None
