"""The emulator's execution order, and the point at which each tensor can be freed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.graph.convert import create_fragment
from isp2npu.support.typing import Feed
from isp2npu_targets.emulator.group_fusion import GroupFusion
from isp2npu_targets.ir import Conversion, QuantizedGraph, QuantizedLayer
from isp2npu_targets.operators.lowering import Operator, list_variable_inputs, run_layer


@dataclass(frozen=True)
class Task:
    """One unit of execution: a layer, a fusion, a conversion, or consecutive host nodes.

    Attributes:
        inputs: The names of the tensors that it reads.
        run: Takes all live tensors, and returns the new ones.
        last_uses: Those `inputs` that no later task reads.
    """

    inputs: list[str]
    run: Callable[[Feed], Feed]
    last_uses: frozenset[str] = frozenset()


def build_schedule(
    graph: gs.Graph,
    quantized_graph: QuantizedGraph,
    operators: Mapping[str, Operator],
    links: Collection[str],
    fusions: Sequence[GroupFusion] = (),
) -> list[Task]:
    """Return the tasks that run a model, in execution order.

    Args:
        graph: The QDQ graph.
        quantized_graph: The same model, as read from `graph`.
        operators: The integer operator of each layer, by layer name.
        links: The tensors that leave the ISP. Callers can request them, so they are computed.
        fusions: The channel groups to run as one task each.
    """
    fusions_by_concat = {fusion.concat_name: fusion for fusion in fusions}
    fused_layer_names = {layer.name for fusion in fusions for layer in fusion.branch_layers}
    tasks = []
    for is_host, steps in groupby(quantized_graph.steps, lambda step: isinstance(step, gs.Node)):
        if is_host:
            tasks.append(_create_host_task(graph, list(steps), links))
            continue
        for step in steps:
            if isinstance(step, Conversion):
                tasks.append(_create_conversion_task(step))
            elif fusion := fusions_by_concat.get(step.name):
                tasks.append(_create_layer_task(replace(step, inputs=[fusion.source]), fusion))
            elif step.name not in fused_layer_names:
                tasks.append(_create_layer_task(step, operators[step.name]))
    last_indices = {name: index for index, task in enumerate(tasks) for name in task.inputs}
    return [
        replace(
            task, last_uses=frozenset(name for name in task.inputs if last_indices[name] == index)
        )
        for index, task in enumerate(tasks)
    ]


def run_schedule(tasks: Iterable[Task], inputs: Feed, output_names: Collection[str]) -> Feed:
    """Run `tasks` on `inputs`, and return the tensors in `output_names`."""
    values = dict(inputs)
    for task in tasks:
        values.update(task.run(values))
        for name in task.last_uses:
            if name not in output_names:
                del values[name]
    return {name: values[name] for name in output_names}


def _create_host_task(graph: gs.Graph, nodes: list[gs.Node], links: Collection[str]) -> Task:
    """Create one onnxruntime session for the consecutive host `nodes`."""
    node_names = {node.name for node in nodes}
    produced = {tensor.name: tensor for node in nodes for tensor in node.outputs if tensor.name}
    consumed = (tensor.name for node in nodes for tensor in edit.get_variable_inputs(node))
    inputs = [name for name in dict.fromkeys(consumed) if name not in produced]
    outputs = [
        name
        for name, tensor in produced.items()
        if edit.is_output(graph, tensor)
        or name in links
        or any(consumer.name not in node_names for consumer in tensor.outputs)
    ]
    run_fragment = create_fragment(graph, nodes, outputs)
    return Task(inputs, lambda values: run_fragment({name: values[name] for name in inputs}))


def _create_conversion_task(conversion: Conversion) -> Task:
    source, params = conversion.source, conversion.quant_params
    convert = params.quantize if conversion.quantizes else params.dequantize
    return Task([source], lambda values: {conversion.result: convert(values[source])})


def _create_layer_task(layer: QuantizedLayer, operator: Operator) -> Task:
    inputs = list_variable_inputs(layer)
    return Task(inputs, lambda values: {layer.output: run_layer(layer, operator, values)})
