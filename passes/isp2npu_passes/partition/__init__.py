"""Graph partitioning: assigns each node to the ISP, the accelerator or the host.

The pass is named `place` on the command line. It has the role of delegate partitioning in TFLite,
or of node assignment to execution providers in onnxruntime. Unlike those, it also keeps supported
operators on the host where 8-bit quantization would destroy their accuracy.

| Module | Responsibility |
|---|---|
| `host_reasons` | The reasons that are recorded for host nodes |
| `split_heads` | Separates the output heads that share one convolution |
| `operator_support` | Operators and attributes that the accelerator does not support |
| `dynamic_range` | Masked Softmax and residual streams, whose range is too wide for 8 bits |
| `post_processing` | Box decoding and output probabilities, after the last learned layers |
| `size_dependence` | Tensors whose range grows with a dynamic input size |
| `boundary_cleanup` | Removes unprofitable round trips, and prepares host nodes for export |
| `boundary_checks` | Checks the result against the profile and `--strict` |
"""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.graph.partition import ISP
from isp2npu.graph.shapes import infer_concrete_shapes, infer_shapes
from isp2npu.pipeline.base import LEGAL, PLACED, Context, Pass
from isp2npu.support.errors import ConstraintViolationsError
from isp2npu_passes.overrides import find_overrides
from isp2npu_passes.partition.boundary_checks import find_boundary_violations, find_round_trips
from isp2npu_passes.partition.boundary_cleanup import (
    assign_index_nodes_with_host_inputs,
    assign_subgraphs_without_macs,
    expand_host_tables,
    insert_optimizer_barriers,
)
from isp2npu_passes.partition.dynamic_range import assign_masked_softmax, assign_residual_streams
from isp2npu_passes.partition.host_reasons import HostReason
from isp2npu_passes.partition.operator_support import assign_unsupported_nodes
from isp2npu_passes.partition.post_processing import assign_post_processing
from isp2npu_passes.partition.size_dependence import assign_size_dependent_nodes
from isp2npu_passes.partition.split_heads import split_heads


@dataclass(frozen=True)
class Partition(Pass):
    """Partition the graph: run unsupported operators and post-processing on the host."""

    requires = frozenset({LEGAL})
    ensures = frozenset({PLACED})
    precedes = frozenset()
    disturbs = frozenset()

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Record in `context.host` every node that the accelerator does not run, with the reason.

        Raises:
            ConstraintViolationsError: A convolution or matrix product exceeds a target limit, a
                segment has too many boundary channels, or `--strict` forbids a host round trip.
        """
        target, host = context.target, context.host
        overridden_names = {node.name for node, _ in find_overrides(graph, context.recipe)}
        while split_heads(graph, overridden_names | host.keys()):
            infer_shapes(graph)
        shapes = infer_concrete_shapes(graph, context.input_shapes)

        # Nodes that cannot run on the accelerator.
        _assign_predetermined_nodes(graph, context)
        violations = assign_unsupported_nodes(graph, host, shapes, target)

        # Nodes that could run there, but would lose accuracy or cost a needless round trip.
        assign_masked_softmax(graph, host)
        assign_post_processing(graph, host)
        assign_residual_streams(graph, host)
        assign_subgraphs_without_macs(graph, host)
        assign_size_dependent_nodes(graph, context)
        assign_index_nodes_with_host_inputs(graph, host)

        expand_host_tables(graph, host)
        insert_optimizer_barriers(graph, host)
        edit.cleanup_graph(graph)

        violations += find_boundary_violations(graph, host, shapes, target)
        if context.recipe.strict:
            violations += find_round_trips(graph, host)
        if violations:
            raise ConstraintViolationsError(target.name, violations)


def _assign_predetermined_nodes(graph: gs.Graph, context: Context) -> None:
    """Drop the entries of deleted nodes, then add the ISP's nodes and the recipe's host nodes."""
    host = context.host
    for name in host.keys() - {node.name for node in graph.nodes}:
        del host[name]
    links = [t for node in graph.nodes for t in node.outputs if t.name in context.links]
    for node in edit.find_ancestors(graph.nodes, links):
        host[node.name] = ISP
    for node, override in find_overrides(graph, context.recipe):
        if override.host:
            host[node.name] = HostReason.RECIPE_OVERRIDE
