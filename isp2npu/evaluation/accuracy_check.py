"""The accuracy check on validation samples that ends a compilation."""

from functools import partial

import onnx

from isp2npu.config.bounds import Bounds
from isp2npu.data.samples import Samples
from isp2npu.evaluation.comparison import Comparison
from isp2npu.evaluation.interface import describe_interface_change
from isp2npu.evaluation.layer_errors import compute_layer_errors
from isp2npu.evaluation.results import Verification
from isp2npu.evaluation.tasks.selection import choose_evaluators
from isp2npu.evaluation.verdict import LABELLED_BOUNDS, BoundChecker, describe_unapplied_bound
from isp2npu.graph.session import Session
from isp2npu.pipeline.calibration_data import CalibrationData
from isp2npu.runtime.compiled_model import CompiledModel

_RUNTIME_SAMPLE_COUNT = 4
"""Samples that also run in onnxruntime. More narrow the sampling error, and take more time."""
_MAX_EXTRA_SAMPLES = 7
"""Calibration samples added to a validation set that is too small or has no foreground. More
narrow the sampling error, but bias the check toward the data that the quantizer was fitted to."""


def run_accuracy_check(
    source: onnx.ModelProto, reference: Session, compiled: CompiledModel, data: CalibrationData
) -> Verification:
    """Compare a compiled model with its float model, under the bounds of its recipe.

    Args:
        source: The float model.
        reference: A session of `source`.
        compiled: The compiled model.
        data: The validation set, and the calibration samples that may supplement it.

    Returns:
        The metrics and the verdict. Per-layer errors are included only if the check fails.
    """
    bounds = compiled.metadata.recipe.model_copy(update=dict.fromkeys(LABELLED_BOUNDS))
    if change := describe_interface_change(source, compiled):
        return _report_interface_change(change, bounds)
    samples = data.validation_set
    create_evaluators = partial(
        choose_evaluators,
        compiled=compiled,
        reader=data.reader,
        samples=samples,
        offers=data.offers,
        computes_map=False,
    )
    example = samples.load(0)
    comparison = Comparison(
        source, reference, compiled, example, create_evaluators, "emulator", _RUNTIME_SAMPLE_COUNT
    )
    comparison.add(samples)
    extra_count = _add_informative_samples(comparison, data.supplementary_samples)
    verdict = comparison.finish(bounds)
    result = verdict.result
    result.samples, result.extra_samples = len(samples), extra_count
    result.failures += map(describe_unapplied_bound, verdict.list_unapplied_keys())
    if not result.passed:
        result.layers = compute_layer_errors(source, compiled, [example])
    return result


def _report_interface_change(change: str, bounds: Bounds) -> Verification:
    warning = f"A pass changed the model's interface, so its accuracy was not checked: {change}."
    result = Verification(0, "emulator", [], warnings=[warning])
    BoundChecker(bounds, result).fail_unmeasured(
        "Accuracy was not measured. Set --min-snr 0 to skip this check."
    )
    return result


def _add_informative_samples(comparison: Comparison, candidates: Samples) -> int:
    """Add informative `candidates` until `comparison` has enough samples; return their count."""
    added_count = 0
    for index in range(len(candidates)):
        if added_count == _MAX_EXTRA_SAMPLES or not comparison.needs_samples:
            break
        if comparison.is_informative(sample := candidates.load(index)):
            comparison.add([sample])
            added_count += 1
    return added_count
