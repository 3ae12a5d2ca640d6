"""Collection of calibration statistics: the ranges and sensitivities of every float tensor.

A forward pass over all samples records each channel's minimum, maximum and mean, and the values
at randomly sampled positions. A backward pass over a few samples estimates each channel's
sensitivity, as `objective` explains. No complete tensor is kept, so the memory of the statistics
does not grow with the size of the feature maps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.config.effort import QuantizerEffort
from isp2npu.executor import Executor, configure_torch, is_differentiable
from isp2npu.graph import batching, edit, op_traits
from isp2npu.pipeline.base import Context
from isp2npu.support import progress, threads
from isp2npu.support.typing import Array, Feed, Shape
from isp2npu_passes.quantize.calibration.accumulator import StatisticsAccumulator
from isp2npu_passes.quantize.calibration.decision_range import (
    check_score_coverage,
    reserve_decision_ranges,
)
from isp2npu_passes.quantize.calibration.logits import Logits, find_final_softmaxes, find_logits
from isp2npu_passes.quantize.calibration.objective import (
    Objective,
    SparseScores,
    find_sparse_scores,
)
from isp2npu_passes.quantize.calibration.observer import (
    BatchObserver,
    ForwardStatistics,
    GradientStatistics,
    OutputMoments,
)
from isp2npu_passes.quantize.calibration.sample_selection import (
    SampleBatches,
    pack_samples_in_place,
)
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer

_MAX_PARALLEL_ELEMENTS = 32_000_000
"""With a larger tensor, batches run one at a time on all threads: slower, but in less memory."""

# A row is the vector of all channels at one sampled position. For each of these constants, more
# rows give better histograms and a better-conditioned weight reconstruction, and use more memory.
_MIN_DENSE_ROWS = 2048
"""The row count of a dense layer with small filters."""
_WIDE_LAYER_CHANNELS = 384
"""The row limit of a dense layer with more output channels shrinks in proportion."""
_DEPTHWISE_ROWS = 1024
"""The row count of a depthwise layer, whose filters have few weights."""
_UNWEIGHTED_ELEMENTS = 65_536
"""Rows times channels for a tensor that needs only a histogram."""
_MIN_UNWEIGHTED_ROWS = 64
"""The row count of such a tensor with very many channels."""
_MIN_REDUCED_ROWS = 512
"""The effort's memory limit does not reduce a tensor's row count below this."""

_EVENT_POWER = 0.25
"""The square of a probability at the decision threshold.

Higher treats a sparse output as less sensitive when the samples contain few events.
"""
_INPUT_STD_FLOOR = 1e-3
"""Added to each input channel's standard deviation, as a fraction of their mean.

Higher protects channels that the samples left constant, at some cost to the active ones.
"""


def trace_tensor_shapes(
    graph: gs.Graph, float_graph: FloatGraph, sample: Feed, device: str
) -> dict[str, Shape]:
    """Run `sample` on the torch `device`, and return the shape of each tensor that is calibrated.

    The result includes every tensor upstream of an accelerator layer of `float_graph`.
    """
    shapes = {}

    def record_shape(name: str, value: Tensor) -> Tensor:
        shapes[name] = tuple(value.shape)
        return value

    with torch.no_grad():
        Executor(graph, (), device, _find_calibrated_nodes(graph, float_graph))(
            sample, record_shape
        )
    return shapes


def collect_statistics(
    graph: gs.Graph, float_graph: FloatGraph, context: Context, effort: QuantizerEffort
) -> list[Feed]:
    """Fill in `float_graph.statistics`, and the `input_std` of each weighted layer.

    Args:
        graph: The partitioned float graph.
        float_graph: Its accelerator layers, with `shapes` from `trace_tensor_shapes`.
        context: Every one of its `samples` is used: see `select_calibration_samples`. They keep
            their values, but become views of the returned batches. Inadequate samples add to its
            `warnings`.
        effort: The limits on gradient samples and sampled positions.

    Returns:
        The batches of samples, to which `TensorStatistics.sampled_rows` refers.

    Raises:
        InputError: The float model computes NaN or infinity on a sample.
    """
    device, nodes = context.recipe.device, _find_calibrated_nodes(graph, float_graph)
    batches = pack_samples_in_place(
        context.samples, float_graph.shapes, effort.gradient_samples, batching.can_stack(nodes)
    )
    observer, accumulators = _create_observers(graph, nodes, float_graph, context, batches, effort)
    # One generator for each batch index makes the draws independent of the thread count.
    generators = [
        np.random.default_rng((context.recipe.seed, index)) for index in range(batches.sample_count)
    ]

    is_serial = max(map(prod, float_graph.shapes.values())) > _MAX_PARALLEL_ELEMENTS
    runner = _BatchRunner(observer, accumulators, generators, is_serial)
    with configure_torch(device, intra_op_threads=None if is_serial else 1):
        objective = runner.run_forward_pass(float_graph, batches)
        # Gradients are computed on the samples in which the sparse scores are most active.
        sample_weights = objective.compute_sample_weights(batches.sample_count)
        ranking = np.argsort(-sample_weights, kind="stable")
        selected = np.sort(ranking[: batches.gradient_sample_count])
        input_moments = runner.run_backward_pass(
            objective, context.samples, selected, batches.gradient_batch_size
        )
    threads.release_heaps()

    _set_input_std(float_graph, input_moments)
    for name, accumulator in accumulators.items():
        statistics = accumulator.compute_statistics(
            float_graph.channel_axes[name], len(selected), sample_weights[selected].mean()
        )
        float_graph.statistics[statistics.original_name] = statistics
    reserve_decision_ranges(float_graph, objective)
    context.warnings += [
        warning for warning in check_score_coverage(objective) if warning not in context.warnings
    ]
    return batches.feeds


class _BatchRunner:
    """Runs batches through an observer, and adds the results to the accumulators in batch order."""

    def __init__(
        self,
        observer: BatchObserver,
        accumulators: dict[str, StatisticsAccumulator],
        generators: Sequence[np.random.Generator],
        is_serial: bool,
    ):
        self._observer, self._accumulators = observer, accumulators
        self._generators, self._is_serial = generators, is_serial

    def run_forward_pass(self, float_graph: FloatGraph, batches: SampleBatches) -> Objective:
        """Accumulate the values of all batches, and return the objective that they normalize."""

        def observe_batch(index: int) -> ForwardStatistics:
            return self._observer.record_values(
                batches.feeds[index], batches.sizes[index], self._generators[index]
            )

        output_moments, summaries = defaultdict(list), defaultdict(list)
        batch_count, logits = len(batches.feeds), self._observer.logits
        for batch in self._map_batches(observe_batch, batch_count, "calibration"):
            for accumulator in self._accumulators.values():
                accumulator.add_values(batch)
            for name, moments in batch.output_moments.items():
                output_moments[name].append(moments)
            for name, summary in batch.scores.items():
                summaries[name].append(summary)
        complete = {name: parts for name, parts in summaries.items() if len(parts) == batch_count}
        scores = find_sparse_scores(logits, complete)
        variances = _pool_variances(float_graph, output_moments, logits, scores)
        return Objective(logits, float_graph.channel_axes, variances, scores)

    def run_backward_pass(
        self, objective: Objective, samples: Sequence[Feed], selected: Array, batch_size: int
    ) -> dict[str, list[Array]]:
        """Accumulate the gradients of the samples whose indices are `selected`.

        Returns:
            For the input of each weighted layer, each batch's `GradientStatistics.input_moments`.
        """
        groups = list(batching.group_by_shape([samples[index] for index in selected], batch_size))

        def observe_batch(index: int) -> GradientStatistics:
            project_outputs = partial(
                objective.project_outputs,
                batch_size=len(groups[index]),
                selected=selected,
                generator=self._generators[index],
            )
            feed = batching.concatenate_feeds(groups[index])
            return self._observer.record_gradients(feed, project_outputs)

        input_moments = defaultdict(list)
        for batch in self._map_batches(observe_batch, len(groups), "sensitivities"):
            for accumulator in self._accumulators.values():
                accumulator.add_gradients(batch)
            for name, moments in batch.input_moments.items():
                input_moments[name].append(moments)
        return input_moments

    def _map_batches[T](self, function: Callable[[int], T], count: int, label: str) -> Iterable[T]:
        """Apply `function` to each batch index in order, with a progress bar."""
        if self._is_serial:
            return progress.track(map(function, range(count)), label, count)
        return progress.track(threads.map_parallel(function, range(count)), label, count)


def _find_calibrated_nodes(graph: gs.Graph, float_graph: FloatGraph) -> list[gs.Node]:
    """Return the nodes that compute the layers' outputs and the inputs of final Softmax nodes."""
    names = {layer.output for layer in float_graph.layers}
    names.update(node.inputs[0].name for node in find_final_softmaxes(graph))
    tensors = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name in names]
    return edit.find_ancestors(graph.nodes, tensors)


def _create_observers(
    graph: gs.Graph,
    nodes: list[gs.Node],
    float_graph: FloatGraph,
    context: Context,
    batches: SampleBatches,
    effort: QuantizerEffort,
) -> tuple[BatchObserver, dict[str, StatisticsAccumulator]]:
    """Return the observer of a batch, and an accumulator for each tensor that needs a scale.

    Those are the accelerator's inputs, and each layer's result before its fused activation. A
    layer that shares the scale of its input needs no statistics.
    """
    producers: dict[str, FloatLayer | None] = dict.fromkeys(float_graph.list_accelerator_inputs())
    producers |= {
        layer.pre_activation: layer
        for layer in float_graph.layers
        if layer.op not in op_traits.SHARED_SCALE_OPS
    }
    channel_counts = {
        name: max((*shape, 1)[float_graph.channel_axes.get(name, 0)], 1)
        for name, shape in float_graph.shapes.items()
    }
    row_counts = _allocate_rows(producers, channel_counts, effort)
    device, sample_count = context.recipe.device, batches.sample_count
    logits = find_logits(graph, float_graph, channel_counts, context.samples[0], device)
    observer = BatchObserver(
        executor=Executor(graph, (), device, nodes),
        channel_axes=float_graph.channel_axes,
        channel_counts=channel_counts,
        rows_per_sample={name: count / sample_count for name, count in row_counts.items()},
        gradient_tensors={*producers, *(layer.output for layer in producers.values() if layer)},
        weighted_inputs={layer.inputs[0] for layer in float_graph.layers if layer.is_weighted},
        accelerator_outputs=_find_accelerator_outputs(nodes, float_graph),
        logits=logits,
    )
    # Each batch rounds its row count up, which can add one row.
    accumulators = {
        name: StatisticsAccumulator(
            name, layer, channel_counts[name], sample_count, row_counts[name] + len(batches.feeds)
        )
        for name, layer in producers.items()
    }
    return observer, accumulators


def _allocate_rows(
    producers: dict[str, FloatLayer | None], channel_counts: dict[str, int], effort: QuantizerEffort
) -> dict[str, int]:
    """Return the number of positions to sample from each tensor, within the memory limit."""
    requested = {
        name: _compute_row_count(layer, channel_counts[name], effort)
        for name, layer in producers.items()
    }
    element_count = sum(count * channel_counts[name] for name, count in requested.items())
    fraction = min(effort.max_sampled_values / element_count, 1)
    return {
        name: max(int(count * fraction), min(count, _MIN_REDUCED_ROWS))
        for name, count in requested.items()
    }


def _compute_row_count(
    layer: FloatLayer | None, channel_count: int, effort: QuantizerEffort
) -> int:
    """Return the number of positions to sample from a tensor if memory is not limited."""
    if layer is None or not layer.is_weighted:
        return max(_UNWEIGHTED_ELEMENTS // channel_count, _MIN_UNWEIGHTED_ROWS)
    if layer.is_depthwise:
        return _DEPTHWISE_ROWS
    max_rows = effort.max_rows * min(_WIDE_LAYER_CHANNELS / channel_count, 1)
    return int(min(max(effort.rows_per_weight * layer.filters[0].size, _MIN_DENSE_ROWS), max_rows))


def _find_accelerator_outputs(nodes: list[gs.Node], float_graph: FloatGraph) -> set[str]:
    """Return the tensors at which the backward pass starts.

    They leave the accelerator, and no differentiable path leads from them back to it.
    """
    layer_names = {layer.name for layer in float_graph.layers}
    reaches_accelerator: set[str] = set()
    returns_through_host: set[str] = set()
    for node in reversed(nodes):
        is_layer = node.name in layer_names
        feeds_layer = is_layer or any(t.name in reaches_accelerator for t in node.outputs)
        if feeds_layer and node.op != "Shape" and is_differentiable(node):
            reaches_accelerator.update(tensor.name for tensor in edit.get_variable_inputs(node))
            if not is_layer:
                returns_through_host.update(tensor.name for tensor in node.inputs)
    return {layer.output for layer in float_graph.layers} & (
        float_graph.preserved_tensors - returns_through_host
    )


def _pool_variances(
    float_graph: FloatGraph,
    output_moments: dict[str, list[OutputMoments]],
    logits: Logits,
    scores: dict[str, SparseScores],
) -> dict[str, float]:
    """Return the variance of each accelerator output over all batches, or 1 for a constant one.

    A sparse probability gets at least the variance that one event in each sample would give it.
    """
    sparse = {name for name, sources in logits.tables.items() if scores.keys() & set(sources)}
    sparse.update(
        name
        for group in float_graph.find_shared_scale_groups()
        if sparse & {*group}
        for name in group
    )
    pooled = {}
    for name, batches in output_moments.items():
        sizes, means, variances = np.transpose(batches)
        # The law of total variance: the variance within batches plus that between them.
        deviations = np.square(means - np.average(means, weights=sizes))
        variance = float(np.average(variances + deviations, weights=sizes))
        min_variance = (
            _EVENT_POWER / max(prod(float_graph.shapes[name]), 1) if name in sparse else 0
        )
        pooled[name] = max(variance, min_variance) or 1.0
    return pooled


def _set_input_std(float_graph: FloatGraph, input_moments: dict[str, list[Array]]) -> None:
    """Set `input_std` of each weighted layer to a positive standard deviation for each channel."""
    for layer in float_graph.layers:
        if layer.is_weighted:
            means, mean_squares = np.mean(input_moments[layer.inputs[0]], 0)
            std = np.sqrt(np.maximum(mean_squares - means**2, 0))
            layer.input_std = std + _INPUT_STD_FLOOR * std.mean() + 1e-20
