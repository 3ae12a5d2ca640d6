"""A classifier's KL divergence from the float model, top-1 agreement and top-1 accuracy."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import sqrt
from typing import override

import numpy as np

from isp2npu.data.class_labels import UNLABELLED, Labels, read_class_labels
from isp2npu.data.samples import Samples
from isp2npu.evaluation.metrics import count_classes
from isp2npu.evaluation.results import OutputScore
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.verdict import Z_SCORE, BoundChecker
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

MAX_KL = 0.15
"""The default bound in nats. ImageNet classifiers lose about 3 points of top-1 at this KL."""
MAX_TOP1_DROP = 3.0
"""The default bound on the loss of top-1 accuracy, in points."""
SOFTMAX_SUM_TOLERANCE = 0.01
"""Values whose sum is within this of 1 are taken as a probability distribution."""

_KL_SAMPLING_ERROR = 2.0
"""The allowance for one sample, relative to `MAX_KL`."""
_REGRESSION_SNR = 25.0
"""Above this SNR in dB, a large KL indicates values such as coordinates rather than logits."""
_MIN_ROW_COUNT = 8
"""With fewer rows of scores, the evaluator requests more samples."""
_MIN_PROBABILITY = 1e-12
"""Keeps the logarithm of a probability finite."""
_MIN_SHIFTED_TOP1 = 40
"""Labels are reported as 1-based if subtracting 1 doubles the float top-1 and exceeds this."""


def get_batch_size(feed: Feed) -> int:
    """Return the size of the first axis of the first input."""
    return len(np.atleast_1d(next(iter(feed.values()))))


@dataclass
class ClassAccumulator:
    """Accumulates the predicted classes of two models, and the KL divergence between them.

    Attributes:
        expected: The reference's predicted class for each row.
        actual: The evaluated model's predicted class for each row.
        kl_sum: The sum over the rows of KL(reference || evaluated), in nats.
    """

    expected: list[int] = field(default_factory=list)
    actual: list[int] = field(default_factory=list)
    kl_sum: float = 0.0

    def add(self, reference: Array, actual: Array) -> None:
        """Add a batch of scores. They are logits, unless `reference` holds probabilities."""
        pair = [
            scores.reshape(len(scores), -1).astype(np.float64) for scores in (reference, actual)
        ]
        self.expected += pair[0].argmax(1).tolist()
        self.actual += pair[1].argmax(1).tolist()
        if pair[0].min() >= 0 and np.allclose(pair[0].sum(1), 1, atol=SOFTMAX_SUM_TOLERANCE):
            pair = [np.log(np.maximum(probabilities, _MIN_PROBABILITY)) for probabilities in pair]
        log_p, log_q = (logits - np.logaddexp.reduce(logits, 1, keepdims=True) for logits in pair)
        self.kl_sum += float((np.exp(log_p) * (log_p - log_q)).sum())

    @property
    def agreement(self) -> float:
        """The percentage of rows in which both models predict the same class."""
        return 100 * float(np.mean(np.equal(self.expected, self.actual)))

    @property
    def kl(self) -> float:
        """The mean KL divergence per row, in nats."""
        return max(self.kl_sum / len(self.expected), 0.0)


class ClassificationEvaluator(Evaluator):
    """Evaluates every output that has one row of scores per sample."""

    def __init__(
        self,
        samples: Samples,
        labels: Labels | None,
        classifier_outputs: Collection[str],
        anchor_outputs: Collection[str],
    ):
        """Create an evaluator without samples.

        Args:
            samples: The samples, in the order in which they are added.
            labels: Class labels for the first such output, or None.
            classifier_outputs: The outputs to which the default bound on KL applies.
            anchor_outputs: Outputs to skip, because their scores are per anchor, not per class.
        """
        self._samples, self._labels = samples, labels
        self._classifier_outputs, self._anchor_outputs = classifier_outputs, anchor_outputs
        self._predictions: dict[str, ClassAccumulator] = {}
        self._ground_truth: Array | None = None

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        batch_size = get_batch_size(feed)
        expected = {
            name: scores for name, scores in expected.items() if name not in self._anchor_outputs
        }
        for name, scores in expected.items():
            if count_classes(scores, batch_size) and scores.shape == actual[name].shape:
                self._predictions.setdefault(name, ClassAccumulator()).add(scores, actual[name])
        if self._labels is not None and self._ground_truth is None:
            self._ground_truth = _read_labels(self._labels, self._samples, expected, batch_size)

    @property
    @override
    def needs_samples(self) -> bool:
        return any(
            len(self._predictions.get(name, ClassAccumulator()).expected) < _MIN_ROW_COUNT
            for name in self._classifier_outputs
        )

    @override
    def finish(self, verdict: BoundChecker) -> None:
        for score in verdict.result.outputs:
            if predictions := self._predictions.get(score.name):
                self._check_divergence(verdict, score, predictions)
                if self._ground_truth is not None and score.name == next(iter(self._predictions)):
                    _report_top1(score, predictions, self._ground_truth, verdict.result.warnings)
                    _check_top1(verdict, score.name, predictions, self._ground_truth)

    def _check_divergence(
        self, verdict: BoundChecker, score: OutputScore, predictions: ClassAccumulator
    ) -> None:
        score.agreement, score.kl = predictions.agreement, predictions.kl
        subject = f"Output '{score.name}'"
        is_regression = score.snr >= _REGRESSION_SNR and predictions.kl > MAX_KL
        default = MAX_KL if score.name in self._classifier_outputs and not is_regression else None
        allowance = MAX_KL * _KL_SAMPLING_ERROR / sqrt(len(predictions.expected))
        verdict.check_bound("max_kl", subject, "KL", predictions.kl, default, allowance)
        verdict.check_bound("min_agreement", subject, "agreement", predictions.agreement)


def _read_labels(labels: Labels, samples: Samples, outputs: Feed, batch_size: int) -> Array:
    """Return the class index of each sample, for the first of `outputs` that has class scores."""
    class_counts = (count_classes(scores, batch_size) for scores in outputs.values())
    class_count = next(filter(None, class_counts), 0)
    if not class_count:
        raise InputError(
            "--labels needs a classifier, a detector or a depth model. No output has one row of "
            "scores per sample, and no decoder fits; name a detector's head with --decoder."
        )
    if batch_size != 1:
        raise InputError(
            f"--labels needs a model with a batch size of 1 or a dynamic one, not {batch_size}."
        )
    return read_class_labels(labels, samples, class_count)


def _report_top1(
    score: OutputScore, predictions: ClassAccumulator, ground_truth: Array, warnings: list[str]
) -> None:
    """Store both models' top-1 accuracy in `score`, and warn about missing or 1-based labels."""
    is_labelled = ground_truth != UNLABELLED

    def compute_top1(classes: list[int], offset: int = 0) -> float:
        is_correct = np.array(classes)[is_labelled] + offset == ground_truth[is_labelled]
        return 100 * float(np.mean(is_correct))

    score.top1 = compute_top1(predictions.actual)
    score.float_top1 = compute_top1(predictions.expected)
    if not is_labelled.all():
        warnings.append(
            f"{(~is_labelled).sum()} of {is_labelled.size} samples have no label, and are "
            "excluded from top-1."
        )
    if compute_top1(predictions.expected, 1) > max(2 * score.float_top1, _MIN_SHIFTED_TOP1):
        warnings.append(
            "The labels appear to be 1-based: subtracting 1 more than doubles the float top-1."
        )


def _check_top1(
    verdict: BoundChecker, output_name: str, predictions: ClassAccumulator, ground_truth: Array
) -> None:
    """Bound the drop in top-1 accuracy. Its sampling error is that of McNemar's test."""
    is_float_correct, is_correct = (
        np.equal(classes, ground_truth)[ground_truth != UNLABELLED]
        for classes in (predictions.expected, predictions.actual)
    )
    drop = 100 * float(is_float_correct.mean() - is_correct.mean())
    allowance = 100 * Z_SCORE * sqrt((is_float_correct != is_correct).sum()) / len(is_correct)
    subject = f"Output '{output_name}'"
    verdict.check_bound("max_top1_drop", subject, "top-1 drop", drop, MAX_TOP1_DROP, allowance)
    if not is_float_correct.any():
        verdict.fail_unmeasured(
            "The float model's top-1 is 0, so the top-1 drop is meaningless. "
            "Check --labels, --mean, --std and --bgr."
        )
