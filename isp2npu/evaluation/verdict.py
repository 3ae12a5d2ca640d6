"""Applies bounds to metrics, with an allowance for the sampling error of few samples."""

from math import sqrt

from isp2npu.config.bounds import Bounds
from isp2npu.evaluation.results import BoundCheck, Verification

Z_SCORE = 2.33
"""One-sided 99% quantile of the normal distribution."""

LABELLED_BOUNDS = ("max_top1_drop", "max_map_drop")
"""The bounds that need labels. `compile` has none, so it only records these for `verify`."""

_BOUND_REQUIREMENTS = {
    "min_agreement": "agreement needs a classifier or a class map",
    "min_iou": "IoU needs a mask or a class map with foreground",
    "max_kl": "KL needs a classifier",
    "max_top1_drop": "top-1 drop needs a classifier and --labels",
    "max_map_drop": "mAP needs a detector. Name its head with --decoder",
    "max_detection_loss": "detection loss needs a detector. Name its head with --decoder",
    "max_depth_error": "depth error needs a depth model",
}


def describe_unapplied_bound(key: str) -> str:
    """Return why the bound `key`, a field of `Bounds`, applies to no output of a model."""
    return f"A bound on {_BOUND_REQUIREMENTS[key]}."


def compute_rate_allowance(percentage: float, trial_count: float) -> float:
    """Return the sampling error, in points, of a rate of `percentage` over `trial_count` trials.

    This is the normal approximation of the binomial distribution, with a continuity correction.
    """
    return Z_SCORE * sqrt(percentage * (100 - percentage) / trial_count) + 50 / trial_count


def format_flag(key: str) -> str:
    """Return the command-line flag of a field of `Bounds`."""
    return "--" + key.replace("_", "-")


class BoundChecker:
    """Records the bounds that evaluators apply, and their failures, in a `Verification`.

    Attributes:
        bounds: The user's bounds.
        result: The result that the evaluators fill in.
    """

    def __init__(self, bounds: Bounds, result: Verification):
        """Create a verdict that applies `bounds` and writes to `result`."""
        self.bounds, self.result = bounds, result

    def check_bound(
        self,
        key: str,
        subject: str,
        metric: str,
        value: float,
        default: float | None = None,
        allowance: float = 0.0,
    ) -> None:
        """Apply the user's bound `key` exactly, or else `default` widened by `allowance`.

        Args:
            key: A field of `Bounds`. Those that start with "min" are lower bounds.
            subject: What was measured, such as "Output 'y'".
            metric: The name of `value` in messages.
            value: The measurement.
            default: The bound if the user set none. With None, only the user's bound applies.
            allowance: The sampling error of `value`, in its unit.
        """
        if (bound := getattr(self.bounds, key)) is not None:
            self.record_bound_check(key, subject, metric, value, bound)
        elif default is not None and self.bounds.uses_task_defaults:
            self.record_bound_check(key, subject, metric, value, default, allowance)

    def record_bound_check(
        self,
        key: str,
        subject: str,
        metric: str,
        value: float,
        bound: float,
        allowance: float = 0.0,
    ) -> None:
        """Compare `value` with `bound` widened by `allowance`. NaN fails."""
        is_minimum, flag = key.startswith("min"), format_flag(key)
        limit = bound - allowance if is_minimum else bound + allowance
        passed = bool(value >= limit if is_minimum else value <= limit)
        self.result.bounds.append(BoundCheck(subject, metric, value, flag, bound, limit, passed))
        if not passed:
            relation = "under" if is_minimum else "over"
            detail = f" by more than the sampling error. {flag} sets the bound" if allowance else ""
            self.result.failures.append(
                f"{subject}: {metric} is {value:.4g}, {relation} {bound:g}{detail}."
            )

    def fail_unmeasured(self, reason: str) -> None:
        """Record that accuracy was not measured: a failure, or a warning if defaults are off."""
        messages = self.result.failures if self.bounds.uses_task_defaults else self.result.warnings
        messages.append(reason)

    def list_unapplied_keys(self) -> list[str]:
        """Return the user's bounds on task metrics that no output has."""
        applied_flags = {check.flag for check in self.result.bounds}
        task_keys = Bounds.model_fields.keys() - {"min_snr", "max_runtime_noise"}
        keys = self.bounds.model_dump(include=task_keys, exclude_none=True)
        return [key for key in keys if format_flag(key) not in applied_flags]
