"""Runs the passes, and weakens or skips any accuracy-only pass that reduces accuracy.

See `Pass.list_fallbacks`.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import onnx
import onnx_graphsurgeon as gs

from isp2npu.evaluation.comparison import select_tensors
from isp2npu.evaluation.interface import describe_interface_change
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.graph.load import load_graph
from isp2npu.graph.session import Session
from isp2npu.pipeline import scheduler
from isp2npu.pipeline.calibration_data import CalibrationData
from isp2npu.pipeline.context import Context
from isp2npu.pipeline.export import export_model
from isp2npu.pipeline.pass_specs import NamedPass
from isp2npu.runtime.compiled_model import CompiledModel


@dataclass(frozen=True)
class Candidate:
    """A plan, with the graph and the context that it transforms."""

    plan: list[NamedPass]
    graph: gs.Graph
    context: Context


def run_with_fallbacks(
    initial: Candidate, source: onnx.ModelProto, samples: CalibrationData
) -> Candidate:
    """Run the plan of `initial`, and alternative plans for each pass that has fallbacks.

    Args:
        initial: The user's plan, with the graph and the context before the first pass. If no pass
            has fallbacks, these are transformed in place.
        source: The float model, from which the graph is loaded again for each plan.
        samples: The validation set, on which the plans are compared.

    Returns:
        The selected plan, with the graph and the context after its last pass.
    """
    optional_passes = [
        (entry, fallbacks)
        for entry in initial.plan
        if (fallbacks := entry.instance.list_fallbacks(initial.context.sensors)) is not None
    ]
    if not optional_passes:
        scheduler.run_passes(initial.plan, initial.graph, initial.context)
        return initial

    def run_plan(plan: list[NamedPass]) -> Candidate:
        graph = load_graph(source, initial.context.samples[0])
        context = deepcopy(initial.context)
        if plan is not initial.plan:
            context.recipe = context.recipe.model_copy(update={"dump": None})
        scheduler.run_passes(plan, graph, context)
        return Candidate(plan, graph, context)

    def measure_snr(candidate: Candidate) -> dict[str, float]:
        model = export_model(candidate.graph, source, candidate.context, candidate.plan, None)
        compiled = CompiledModel(model)
        if describe_interface_change(source, compiled):
            return {}
        return _measure_output_snr(Session(source), compiled, samples)

    selected = run_plan(initial.plan)
    for entry, fallbacks in optional_passes:
        named_fallbacks = [NamedPass(entry.name, instance) for instance in fallbacks]
        index = selected.plan.index(entry)
        selected = _select_candidate(selected, index, named_fallbacks, run_plan, measure_snr)
    return selected


def _select_candidate(
    requested: Candidate,
    index: int,
    fallbacks: Sequence[NamedPass],
    run_plan: Callable[[list[NamedPass]], Candidate],
    measure_snr: Callable[[Candidate], dict[str, float]],
) -> Candidate:
    """Return the first candidate in which no output has a lower SNR than without the pass.

    Args:
        requested: The result of the user's plan, which is the first candidate.
        index: The index of the pass in that plan.
        fallbacks: Its weaker settings, which are the next candidates. After them comes the plan
            without the pass.
        run_plan: Compiles the model with a plan.
        measure_snr: Returns the SNR of each output on the validation samples.
    """
    entry = requested.plan[index]
    earlier_passes, later_passes = requested.plan[:index], requested.plan[index + 1 :]
    baseline = run_plan([*earlier_passes, *later_passes])
    baseline.context.depth_outputs = requested.context.depth_outputs
    baseline_snr = measure_snr(baseline)

    def find_regression(candidate: Candidate) -> str | None:
        for name, snr in measure_snr(candidate).items():
            if snr < baseline_snr[name]:
                return f"output '{name}' has {snr:.1f} dB with it, {baseline_snr[name]:.1f} without"
        return None

    regression = find_regression(requested)
    if regression is None:
        return requested
    selected, action = baseline, "was left out"
    for fallback in fallbacks:
        candidate = run_plan([*earlier_passes, fallback, *later_passes])
        if find_regression(candidate) is None:
            selected, action = candidate, f"ran as '{fallback}'"
            break
    selected.context.warnings.append(f"Pass '{entry}' {action}: {regression}.")
    return selected


def _measure_output_snr(
    reference: Session, compiled: CompiledModel, samples: CalibrationData
) -> dict[str, float]:
    """Return the SNR in dB of each float output of `compiled` on the validation samples."""
    errors: dict[str, ErrorAccumulator] = {}
    for feed in samples.validation_set:
        expected, actual = reference(samples.reader.to_model_feed(feed)), compiled(feed)
        for name, values in select_tensors(expected).items():
            if values.dtype.kind == "f":
                errors.setdefault(name, ErrorAccumulator()).add(values, actual[name])
    return {name: error.snr for name, error in errors.items()}
