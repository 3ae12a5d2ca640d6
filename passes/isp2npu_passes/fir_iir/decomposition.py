"""The top-level procedure of the `fir-iir` pass."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_graphsurgeon as gs

from isp2npu.executor import configure_torch
from isp2npu.graph import edit, op_traits
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu.pipeline import scheduler
from isp2npu.pipeline.base import Context
from isp2npu.support import progress
from isp2npu.support.errors import InputError
from isp2npu_models.training.trainable_graph import list_weighted_nodes
from isp2npu_passes.fir_iir.candidates import Candidate, ConvolutionLayer, Selection, sum_macs
from isp2npu_passes.fir_iir.config import DecompositionConfig
from isp2npu_passes.fir_iir.iir_fit import generate_iir_candidates
from isp2npu_passes.fir_iir.line_buffers import compute_line_buffers
from isp2npu_passes.fir_iir.rank_allocation import RankAllocator
from isp2npu_passes.fir_iir.spatial_svd import generate_svd_candidates
from isp2npu_passes.fir_iir.statistics import LayerStatistics
from isp2npu_passes.fir_iir.summary import TITLE, build_summary_table
from isp2npu_passes.fir_iir.trials import TrialRunner, list_trainable_nodes
from isp2npu_targets.constraints.limits import Shapes

_DEFAULT_SNR = 30.0
_SNR_MARGIN = 2.0
"""dB added to the bound, for unseen samples and for quantization. A larger margin costs MACs."""
_FINE_TUNING_GAINS = (7.0, 3.0, 0.0)
"""The dB that fine-tuning is assumed to recover, tried in order. Each attempt is a training run."""
_MIN_COLUMN_KERNEL_HEIGHT = 7
"""The height from which an IIR saves enough line buffers to replace a k x 1 kernel."""


def decompose_convolutions(graph: gs.Graph, context: Context, config: DecompositionConfig) -> None:
    """Replace the convolutions of `graph` by low-rank factors, and add a summary to `context`.

    1. Collect each layer's input covariance and output sensitivity.
    2. Generate its candidates: spatial SVD at every rank, and IIR cascades.
    3. Select one candidate for each layer, within the MAC budget or the SNR bound.
    4. Fine-tune all weights by distillation from the original graph.

    Raises:
        InputError: No selection is within the MAC budget.
    """
    requires_separable = bool(context.target.limits.separable)
    use_iir = config.allow_iir and op_traits.RECURRENCE in context.target.operators
    shapes = infer_concrete_shapes(graph, context.input_shapes)
    layers = _find_layers(graph, context, shapes, use_iir)
    if not layers:
        context.notes.append("fir-iir: there is no k x k convolution to decompose.")
        return
    if requires_separable:
        _check_other_limits(graph, context)
    original_buffers = compute_line_buffers(graph, shapes)

    with configure_torch(context.recipe.device):
        trials = TrialRunner(graph, context, layers, config.data_aware)
        pairs = zip(layers, trials.statistics, strict=True)
        candidates = [
            _list_candidates(layer, statistics, config, use_iir, requires_separable)
            for layer, statistics in progress.track(pairs, "decompose layers", len(layers))
        ]
        allocator = RankAllocator(layers, candidates, count_buffers=requires_separable)
        if config.mac_fraction is None:
            selection, tuned_graph = _select_for_snr(allocator, trials, config)
        else:
            if config.data_aware:
                selection = _select_for_macs(allocator, layers, config.mac_fraction)
            else:
                selection = _select_uniformly(layers, candidates, config.mac_fraction)
            tuned_graph = trials.fine_tune(selection, config.fine_tuning_steps)

        layer_nodes = trials.apply_selection(graph, selection)
        _copy_weights(tuned_graph, graph)
        edit.cleanup_graph(graph)
        errors = trials.measure_errors(graph, [layer.output for layer in layers])
        context.tables[TITLE] = build_summary_table(
            graph,
            infer_concrete_shapes(graph, context.input_shapes),
            list(zip(layers, selection, layer_nodes, strict=True)),
            original_buffers,
            {name: error.snr for name, error in errors.items()},
            trials.output_names,
        )


def _find_layers(
    graph: gs.Graph, context: Context, shapes: Shapes, use_iir: bool
) -> list[ConvolutionLayer]:
    """Return the accelerator's convolutions that a decomposition could make cheaper."""
    layers = [
        ConvolutionLayer(node, shapes)
        for node in list_weighted_nodes(graph)
        if {node.inputs[0].name, node.outputs[0].name} <= shapes.keys()
        and node.inputs[1].values.ndim == 4
        and "output_shape" not in node.attrs
        and node.name not in context.host
    ]
    return [
        layer
        for layer in layers
        if layer.has_2d_kernel or (use_iir and layer.axes[0].span >= _MIN_COLUMN_KERNEL_HEIGHT)
    ]


def _check_other_limits(graph: gs.Graph, context: Context) -> None:
    """Raise for violations that no decomposition removes, before spending minutes on fitting."""
    limits = context.target.limits.model_copy(update={"separable": None, "kernel_area": None})
    target = context.target.model_copy(update={"limits": limits})
    recipe = context.recipe.model_copy(update={"dump": None})
    trial_context = replace(context, target=target, recipe=recipe, host=dict(context.host))
    float_passes = scheduler.schedule_passes((), scheduler.MANDATORY_PASSES[:-1])
    with progress.listen(lambda *_: None):
        scheduler.run_passes(float_passes, graph.copy(), trial_context)


def _list_candidates(
    layer: ConvolutionLayer,
    statistics: LayerStatistics,
    config: DecompositionConfig,
    use_iir: bool,
    requires_separable: bool,
) -> list[Candidate]:
    """Return the candidates of `layer` that rank allocation may select from."""
    candidates = list(generate_svd_candidates(layer, statistics))
    if use_iir:
        candidates += generate_iir_candidates(layer, statistics)
    cheaper = [c for c in candidates if c.mac_count < layer.original.mac_count]
    # A kernel that is exactly separable or recursive stays exact, even if the SNR bound has slack.
    max_separable_rank = min(layer.filters.shape[1:3])
    exact = [c for c in cheaper if not c.loss and c.rank <= max_separable_rank]
    if exact and config.mac_fraction is None:
        return exact
    if requires_separable:
        return candidates if layer.has_2d_kernel else [layer.original, *candidates]
    return [layer.original, *cheaper]


def _select_for_snr(
    allocator: RankAllocator, trials: TrialRunner, config: DecompositionConfig
) -> tuple[Selection, gs.Graph]:
    """Return the cheapest selection that meets the SNR bound, and its fine-tuned graph.

    Fine-tuning recovers several dB, so selections that miss the bound without it are tried first.
    """

    def select_cheapest(min_snr: float) -> Selection:
        return allocator.allocate_for_accuracy(
            lambda selection: trials.measure_snr(trials.build_graph(selection)) >= min_snr
        )

    bound = (_DEFAULT_SNR if config.min_snr is None else config.min_snr) + _SNR_MARGIN
    if config.fine_tuning_steps == 0:
        selection = select_cheapest(bound)
        return selection, trials.build_graph(selection)
    selection = []
    for assumed_gain in _FINE_TUNING_GAINS:
        previous, selection = selection, select_cheapest(bound - assumed_gain)
        if selection != previous:
            tuned_graph = trials.fine_tune(selection, config.fine_tuning_steps)
            if trials.measure_snr(tuned_graph) >= bound:
                break
    return selection, tuned_graph


def _select_for_macs(
    allocator: RankAllocator, layers: Sequence[ConvolutionLayer], mac_fraction: float
) -> Selection:
    """Return the most accurate selection with at most `mac_fraction` of the layers' total MACs."""
    original_macs = sum_macs(layer.original for layer in layers)
    selection = allocator.allocate_for_macs(mac_fraction * original_macs)
    if sum_macs(selection) > mac_fraction * original_macs:
        raise InputError(
            f"Pass 'fir-iir': even a rank of 1 keeps {sum_macs(selection) / original_macs:.3f} of "
            f"the MACs. Raise macs={mac_fraction:g} above that."
        )
    return selection


def _select_uniformly(
    layers: Sequence[ConvolutionLayer], candidates: Sequence[list[Candidate]], mac_fraction: float
) -> Selection:
    """Return each layer's most accurate candidate within `mac_fraction`, or else its cheapest."""
    selection = []
    for layer, layer_candidates in zip(layers, candidates, strict=True):
        max_macs = mac_fraction * layer.original.mac_count
        feasible = [c for c in layer_candidates if c.mac_count <= max_macs]
        cheapest = min(layer_candidates, key=lambda candidate: candidate.mac_count)
        selection.append(min(feasible, key=lambda candidate: candidate.loss, default=cheapest))
    return selection


def _copy_weights(source: gs.Graph, destination: gs.Graph) -> None:
    """Copy the trainable constants between two graphs that have the same nodes."""
    source_nodes = {node.name: node for node in source.nodes}
    for node in list_trainable_nodes(destination):
        for index in range(1, len(node.inputs)):
            edit.set_input(node, index, source_nodes[node.name].inputs[index].values)
