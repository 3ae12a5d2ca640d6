"""Propagation of the calibration batches through the part of a graph that is already quantized."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
import torch

from isp2npu.executor import Executor
from isp2npu.graph import edit
from isp2npu.support import threads
from isp2npu.support.typing import Array, Feed
from isp2npu_passes.quantize.float_graph import FloatLayer
from isp2npu_passes.quantize.weights.patches import Patches, PatchSampler
from isp2npu_targets.ir.layers import QuantizedLayer, QuantParamsMap
from isp2npu_targets.operators.lowering import Operator, list_variable_inputs, run_layer


class ActivationPropagator:
    """Holds the live tensors of every batch, and advances them with the emulator's operators.

    Steps are queued, and run batch by batch only when a weighted layer needs their results. That
    keeps each batch in the processor's cache across consecutive steps.
    """

    def __init__(
        self,
        graph: gs.Graph,
        steps: Sequence[FloatLayer | gs.Node],
        quant_params: QuantParamsMap,
        batches: Sequence[Feed],
    ):
        """Start at the model inputs `batches`. `steps` will be queued in the order given."""
        self._graph, self._quant_params = graph, quant_params
        self._floats = [dict(batch) for batch in batches]
        self._integers: list[Feed] = [{} for _ in batches]
        self._queue: list[Callable[[int], None]] = []
        self._required_steps, self._last_consumers = _analyze_liveness(steps)

    def queue_layer(self, layer: QuantizedLayer, operator: Operator) -> None:
        """Queue `operator`, the lowered `layer`, if a weighted layer depends on its output."""
        if layer.name in self._required_steps:
            self._queue.append(partial(self._run_layer, layer, operator))

    def queue_host_node(self, node: gs.Node) -> None:
        """Queue `node` to run in float, if a weighted layer depends on its outputs."""
        if node.name in self._required_steps:
            executor = Executor(self._graph, [t for t in node.outputs if t.name], nodes=[node])
            self._queue.append(partial(self._run_host_node, node, executor))

    def collect_patches(
        self, layers: Sequence[FloatLayer], rows: Sequence[Array]
    ) -> dict[str, Patches]:
        """Run the queued steps, and return the patches of `layers` by input tensor name.

        Args:
            layers: Weighted layers. Those with the same input must have the same kernel geometry.
            rows: For each batch, the sampled output positions.
        """
        queue, self._queue = self._queue, []
        samplers = {
            layer.inputs[0]: PatchSampler(layer, self._quant_params[layer.inputs[0]].zero_point)
            for layer in layers
        }

        def advance_batch(batch_index: int) -> list[Array]:
            for run_step in queue:
                run_step(batch_index)
            return [
                sampler.sample_batch(self._get_quantized(batch_index, name), rows[batch_index])
                for name, sampler in samplers.items()
            ]

        sampled = zip(*threads.map_parallel(advance_batch, range(len(rows))), strict=True)
        return {
            name: Patches(np.concatenate(parts), sampler.compute_mean())
            for (name, sampler), parts in zip(samplers.items(), sampled, strict=True)
        }

    def _get_quantized(self, batch_index: int, name: str) -> Array:
        integers = self._integers[batch_index]
        if name not in integers:
            integers[name] = self._quant_params[name].quantize(self._floats[batch_index][name])
        return integers[name]

    def _run_layer(self, layer: QuantizedLayer, operator: Operator, batch_index: int) -> None:
        names, floats = list_variable_inputs(layer), self._floats[batch_index]
        values = {
            name: self._get_quantized(batch_index, name) if name in layer.inputs else floats[name]
            for name in names
        }
        self._integers[batch_index][layer.output] = run_layer(layer, operator, values)
        self._release_inputs(batch_index, layer.name, names)

    def _run_host_node(self, node: gs.Node, executor: Executor, batch_index: int) -> None:
        floats, integers = self._floats[batch_index], self._integers[batch_index]
        names = [tensor.name for tensor in edit.get_variable_inputs(node)]
        feed = {
            name: floats[name]
            if name in floats
            else self._quant_params[name].dequantize(integers[name])
            for name in names
        }
        with torch.no_grad():
            floats |= {name: value.numpy() for name, value in executor(feed).items()}
        self._release_inputs(batch_index, node.name, names)

    def _release_inputs(self, batch_index: int, consumer: str, names: list[str]) -> None:
        for name in names:
            if self._last_consumers[name] == consumer:
                self._floats[batch_index].pop(name, None)
                self._integers[batch_index].pop(name, None)


def _analyze_liveness(steps: Sequence[FloatLayer | gs.Node]) -> tuple[set[str], dict[str, str]]:
    """Return the steps that a weighted layer depends on, and each tensor's last such consumer."""
    required_steps: set[str] = set()
    last_consumers: dict[str, str] = {}
    for step in reversed(steps):
        if isinstance(step, FloatLayer):
            inputs, outputs = list_variable_inputs(step), [step.output]
        else:
            inputs = [tensor.name for tensor in edit.get_variable_inputs(step)]
            outputs = [tensor.name for tensor in step.outputs]
        if any(name in last_consumers for name in outputs):
            required_steps.add(step.name)
        if step.name in required_steps or (isinstance(step, FloatLayer) and step.is_weighted):
            for name in inputs:
                last_consumers.setdefault(name, step.name)
    return required_steps, last_consumers
