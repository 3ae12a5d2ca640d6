"""The interface of a task's evaluator."""

from abc import ABC, abstractmethod

from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.support.typing import Feed


class Evaluator(ABC):
    """Accumulates one task's metrics over the samples, and applies that task's bounds."""

    @abstractmethod
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        """Add a sample: the float model's inputs and outputs, and the compiled model's outputs."""

    @abstractmethod
    def finish(self, verdict: BoundChecker) -> None:
        """Write the metrics to `verdict.result`, and apply the bounds."""

    @property
    def needs_samples(self) -> bool:
        """Whether the samples so far are too few, or lack foreground, for a verdict."""
        return False

    def is_informative(self, feed: Feed, expected: Feed) -> bool:
        """Return whether a sample with float outputs `expected` is useful if `needs_samples`."""
        return True

    @property
    def is_active(self) -> bool | None:
        """Whether any float output had foreground or a detection. None if the task is dense."""
        return None
