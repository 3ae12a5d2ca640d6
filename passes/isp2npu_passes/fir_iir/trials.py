"""Evaluation of a selection on a copy of the graph, and its fine-tuning by distillation."""

from collections.abc import Sequence
from functools import cache

import onnx_graphsurgeon as gs
import torch

from isp2npu.config.effort import EFFORT_BUDGETS
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.executor import to_array
from isp2npu.graph import edit, op_traits, shapes
from isp2npu.pipeline.base import Context
from isp2npu_models.training import losses
from isp2npu_models.training.distillation import TeacherStudent, run_distillation
from isp2npu_models.training.trainable_graph import TrainableGraph, list_weighted_nodes
from isp2npu_passes.fir_iir.candidates import ConvolutionLayer, Selection
from isp2npu_passes.fir_iir.rewrite import replace_convolution
from isp2npu_passes.fir_iir.statistics import collect_layer_statistics, make_white_statistics
from isp2npu_passes.tuning_data import TuningBatches

_LEARNING_RATE = 0.002
"""The peak rate. A higher one recovers more in few steps, but may degrade a good initial fit."""
_PRECONDITIONING_SAMPLES = 24
"""The samples for the optimizer's input covariances. More are more exact, and take longer."""
_MAX_HALF_PRECISION_SNR = 20
"""Half precision is faster, but adds noise near -40 dB, which would hide a much smaller error."""


class TrialRunner:
    """Builds, measures and fine-tunes decomposed copies of a graph.

    Attributes:
        output_names: The graph's float outputs, on which SNR is measured.
        statistics: The statistics of each layer.
    """

    def __init__(
        self, graph: gs.Graph, context: Context, layers: list[ConvolutionLayer], data_aware: bool
    ):
        """Copy `graph` as the reference, and collect statistics from it if `data_aware`."""
        self._context, self._layers = context, layers
        self._batches, self._original = TuningBatches(graph, context), graph.copy()
        self._reference = TrainableGraph(self._original, device=context.recipe.device)
        self.output_names = losses.list_float_outputs(graph)
        self._loss_tensors = [
            *self.output_names,
            *_find_fixed_scale_tensors(graph, context, layers),
        ]
        self._get_factors = cache(lambda candidate: candidate.compute_factors())
        self._get_expected_outputs = cache(
            lambda index: self._reference(self._batches.validation_set[index])
        )
        if data_aware:
            sample_count = EFFORT_BUDGETS[context.recipe.effort].decomposition_samples
            feeds = self._batches.get_unaugmented(sample_count)
            self.statistics = collect_layer_statistics(
                self._reference, layers, feeds, self._loss_tensors
            )
        else:
            self.statistics = [make_white_statistics(layer) for layer in layers]

    def apply_selection(self, graph: gs.Graph, selection: Selection) -> list[list[gs.Node]]:
        """Decompose the layers of `graph` in place, and return the nodes that each has become."""
        nodes_by_name = {node.name: node for node in graph.nodes}
        layer_nodes = []
        for layer, candidate, statistics in zip(
            self._layers, selection, self.statistics, strict=True
        ):
            node = nodes_by_name[layer.name]
            if candidate.compute_factors is None:
                layer_nodes.append([node])
            else:
                factors = self._get_factors(candidate)
                layer_nodes.append(
                    replace_convolution(graph, node, layer, factors, statistics.input_mean)
                )
        shapes.infer_shapes(graph, self._context.samples[0])
        return layer_nodes

    def build_graph(self, selection: Selection) -> gs.Graph:
        """Return a copy of the original graph with `selection` applied."""
        graph = self._original.copy()
        self.apply_selection(graph, selection)
        return graph

    def measure_snr(self, graph: gs.Graph) -> float:
        """Return the lowest SNR in dB among the outputs of `graph`, on the validation set."""
        return min((error.snr for error in self.measure_errors(graph).values()), default=0.0)

    @torch.no_grad()
    def measure_errors(
        self, graph: gs.Graph, extra_tensors: Sequence[str] = ()
    ) -> dict[str, ErrorAccumulator]:
        """Return the validation error of each output of `graph` and of each of `extra_tensors`."""
        network = TrainableGraph(graph, device=self._context.recipe.device)
        errors = {name: ErrorAccumulator() for name in (*self.output_names, *extra_tensors)}
        for index, feed in enumerate(self._batches.validation_set):
            if extra_tensors:
                expected = self._reference(feed, extra_tensors)
            else:
                expected = self._get_expected_outputs(index)
            actual = network(feed, extra_tensors)
            for name, error in errors.items():
                error.add(to_array(expected[name]), to_array(actual[name]))
        return errors

    def fine_tune(self, selection: Selection, steps: int | None) -> gs.Graph:
        """Return the graph of `selection` after distillation from the original graph.

        Args:
            selection: The candidates to apply. If all are exact, no training is done.
            steps: The number of optimizer steps, or None for that of `--effort`.
        """
        graph, batches, recipe = self.build_graph(selection), self._batches, self._context.recipe
        if not any(candidate.loss for candidate in selection):
            return graph
        # A large error allows half precision, and also adds the feature maps to the loss.
        has_large_error = self.measure_snr(graph) < _MAX_HALF_PRECISION_SNR
        features = losses.select_feature_maps(self._original) if has_large_error else []
        student = TrainableGraph(
            graph, list_trainable_nodes(graph), recipe.device, autocast=has_large_error
        )
        student.precondition(batches.get_unaugmented(_PRECONDITIONING_SAMPLES))
        teacher = TrainableGraph(self._original, device=recipe.device, autocast=has_large_error)
        pair = TeacherStudent(student, self._loss_tensors, teacher)
        run_distillation(
            student,
            batches,
            lambda feed, _random: pair.compute_loss(feed, features),
            name="fine-tune",
            steps=batches.steps if steps is None else steps,
            rates=[(list(student.parameters()), _LEARNING_RATE)],
            seed=recipe.seed,
        )
        student.write_back()
        edit.cleanup_graph(graph)
        return graph


def list_trainable_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes whose constants are fine-tuned: weighted layers and IIR sections."""
    sections = (node for node in graph.nodes if node.op == op_traits.RECURRENCE)
    return [*list_weighted_nodes(graph), *sections]


def _find_fixed_scale_tensors(
    graph: gs.Graph, context: Context, layers: list[ConvolutionLayer]
) -> list[str]:
    """Return the tensors downstream of the first layer that have fixed quantization parameters.

    They feed lookup tables on the host, which block the gradient, so the loss includes them.
    """
    dependencies = edit.build_dependency_graph(graph.nodes)
    downstream = edit.find_reachable(dependencies, [graph.nodes.index(layers[0].node)])
    names = (tensor.name for index in sorted(downstream) for tensor in graph.nodes[index].outputs)
    return [name for name in names if name in context.codes]
