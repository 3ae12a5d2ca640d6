"""Runs the float and the compiled model on the same samples, and applies the bounds."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import numpy as np
import onnx

from isp2npu.config.bounds import Bounds
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.evaluation.quantities import Quantity, QuantityType, find_quantities, sort_columns
from isp2npu.evaluation.results import OutputScore, Verification
from isp2npu.evaluation.runtime_agreement import RuntimeAgreement
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.tasks.masks import THRESHOLDS
from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.graph.session import Session
from isp2npu.runtime.compiled_model import CompiledModel, Engine
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed

_BATCH_SIZE = 16
"""Samples that one engine runs before the next starts. Larger batches use more memory; with smaller
ones, the engines' thread pools compete for the cores."""


def select_tensors(results: Feed) -> Feed:
    """Return `results` without the sequences, maps and text, which have no numeric error."""
    return {
        name: value
        for name, value in results.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
    }


class Comparison:
    """Accumulates the metrics of a compiled model against its float model.

    Attributes:
        sample_count: The number of samples added so far.
    """

    def __init__(
        self,
        source: onnx.ModelProto,
        reference: Session,
        compiled: CompiledModel,
        example: Feed,
        create_evaluators: Callable[[list[Quantity], Feed, Feed], list[Evaluator]],
        engine: Engine,
        runtime_sample_count: int,
    ):
        """Infer the task from `example`, and create its evaluators.

        Args:
            source: The float model.
            reference: A session of `source`.
            compiled: The compiled model.
            example: One sample, from which the task is inferred.
            create_evaluators: Returns the evaluators, from the output quantities and the float
                model's inputs and outputs for `example`.
            engine: The engine whose outputs are compared with the float model's.
            runtime_sample_count: The number of initial samples that run on both engines.
        """
        self._reference, self._compiled, self._engine = reference, compiled, engine
        self._runtime_sample_count = runtime_sample_count
        self._to_model_feed = compiled.create_reader().to_model_feed
        feed, outputs = self._run_float(example)
        self._quantities = find_quantities(source, feed, outputs)
        self._evaluators = create_evaluators(self._quantities, feed, outputs)
        self._selection_outputs = {
            quantity.output for quantity in self._quantities if quantity.is_selection
        }
        self._agreements = list(map(RuntimeAgreement, self._quantities))
        self._errors = {name: ErrorAccumulator() for name in outputs}
        self._runtime_errors = {name: ErrorAccumulator() for name in outputs}
        self._runtime_exception: InputError | None = None
        self.sample_count = 0

    def add(self, feeds: Iterable[Feed], distort: Callable[[Feed], Feed] | None = None) -> None:
        """Add samples. `distort` is applied to the inputs of the compiled model only."""
        for batch in batched(feeds, _BATCH_SIZE, strict=False):
            inputs = list(map(distort, batch) if distort else batch)
            results = self._run_compiled(inputs, self._engine)
            other_results = self._run_other_engine(inputs)
            for index, actual in enumerate(results):
                feed, expected = self._run_float(batch[index])
                self._accumulate_errors(self._errors, expected, actual)
                for evaluator in self._evaluators:
                    evaluator.add(feed, expected, actual)
                if index < len(other_results):
                    self._compare_engines(expected, actual, other_results[index])
            self.sample_count += len(batch)

    @property
    def needs_samples(self) -> bool:
        """Whether the samples so far are too few, or lack foreground, for a verdict."""
        return any(evaluator.needs_samples for evaluator in self._evaluators)

    def is_informative(self, sample: Feed) -> bool:
        """Return whether `sample` is useful to an evaluator that needs more samples."""
        feed, expected = self._run_float(sample)
        return any(
            evaluator.needs_samples and evaluator.is_informative(feed, expected)
            for evaluator in self._evaluators
        )

    def finish(self, bounds: Bounds) -> BoundChecker:
        """Apply `bounds`, and the task's default for each one that is None."""
        verdict = BoundChecker(bounds, Verification(self.sample_count, self._engine, []))
        for name in self._errors:
            self._score_output(verdict, name)
        for evaluator in self._evaluators:
            evaluator.finish(verdict)
        for agreement in self._agreements:
            agreement.finish(verdict)
        if self._runtime_exception:
            verdict.result.failures.append(
                f"The compiled file works in the emulator, but {self._runtime_exception}"
            )
        self._check_coverage(verdict)
        return verdict

    def _compare_engines(self, expected: Feed, actual: Feed, other: Feed) -> None:
        """Add one sample's outputs from the selected engine (`actual`) and the `other` engine."""
        emulated, executed = (actual, other) if self._engine == "emulator" else (other, actual)
        self._accumulate_errors(self._runtime_errors, emulated, executed)
        for agreement in self._agreements:
            agreement.add(expected, emulated, executed)

    def _score_output(self, verdict: BoundChecker, name: str) -> None:
        error, runtime_error = self._errors[name], self._runtime_errors[name]
        if error.shape_mismatch_count:
            verdict.result.warnings.append(
                f"Output '{name}' has another size than the float model's in "
                f"{error.shape_mismatch_count} of {self.sample_count} samples, "
                "which are excluded from its metrics."
            )
        if error.count:
            score = OutputScore(name, error.snr, error.max_abs_error)
            if runtime_error.count:
                score.onnxruntime_snr = runtime_error.snr
                score.onnxruntime_worst_error = runtime_error.max_abs_error
            verdict.result.outputs.append(score)
            verdict.check_bound("min_snr", f"Output '{name}'", "SNR", error.snr)

    def _check_coverage(self, verdict: BoundChecker) -> None:
        """Fail where nothing was measured, and warn where a decoder would measure more."""
        is_decoded = bool(verdict.result.thresholds)
        for name, error in self._errors.items():
            if not error.count and not (is_decoded and name in self._selection_outputs):
                cause = (
                    "its size differs from the float model's in every sample. For a detector, "
                    "name its head with verify's --decoder"
                    if error.shape_mismatch_count == self.sample_count
                    else "the float model gives no finite value for it"
                )
                verdict.fail_unmeasured(f"Output '{name}' was not measured: {cause}.")
        activity = {evaluator.is_active for evaluator in self._evaluators} - {None}
        errors = [error for error in self._errors.values() if error.count]
        if not self._errors:
            verdict.fail_unmeasured("Accuracy was not measured: no output is a numeric tensor.")
        elif activity == {False}:
            verdict.fail_unmeasured(
                "Accuracy was not measured: the float model finds nothing in the samples (no "
                f"score of {THRESHOLDS[0]} or more, or one class only). Give samples that contain "
                "what it detects, and check --mean, --std and --bgr."
            )
        elif errors and not any(error.squared_deviation or error.mean for error in errors):
            verdict.fail_unmeasured(
                "Accuracy was not measured: the float model's outputs are 0 on all samples."
            )
        if not is_decoded and _resembles_detector(self._quantities):
            verdict.result.warnings.append(
                "No built-in decoder fits the outputs, so they were compared as tensors. "
                "If this is a detector, name its head with verify's --decoder."
            )

    def _accumulate_errors(
        self, errors: dict[str, ErrorAccumulator], expected: Feed, actual: Feed
    ) -> None:
        for name, error in errors.items():
            pair = (expected[name], actual[name])
            error.add(*(map(sort_columns, pair) if name in self._selection_outputs else pair))

    def _run_float(self, sample: Feed) -> tuple[Feed, Feed]:
        feed = self._to_model_feed(sample)
        return feed, select_tensors(self._reference(feed))

    def _run_compiled(self, inputs: list[Feed], engine: Engine) -> list[Feed]:
        return list(
            map(self._compiled.dequantize_outputs, self._compiled.run_samples(inputs, engine))
        )

    def _run_other_engine(self, inputs: list[Feed]) -> list[Feed]:
        inputs = inputs[: max(self._runtime_sample_count - self.sample_count, 0)]
        if not inputs or self._runtime_exception:
            return []
        if self._engine == "onnxruntime":
            return self._run_compiled(inputs, "emulator")
        try:
            return self._run_compiled(inputs, "onnxruntime")
        except InputError as error:
            self._runtime_exception = error
            return []


def _resembles_detector(quantities: Sequence[Quantity]) -> bool:
    """Return whether there are selected rows, or scores together with other quantities."""
    has_scores = {QuantityType.PROBABILITY, QuantityType.TENSOR} <= {
        quantity.value_type for quantity in quantities
    }
    return has_scores or any(quantity.is_selection for quantity in quantities)
