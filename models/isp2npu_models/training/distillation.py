"""Knowledge distillation without labels: the float graph teaches a modified copy of itself.

The loss matches outputs (Hinton et al., 2015) and intermediate feature maps (FitNets, Romero et
al., 2015). Unlike in those methods, student and teacher have the same tensors, so no adapter or
temperature is needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from isp2npu_models.training.loop import Phase, PhaseResult, run_phases
from isp2npu_models.training.losses import compute_distillation_loss
from isp2npu_models.training.trainable_graph import TrainableGraph

type BatchLoss = Callable[[dict[str, Tensor], np.random.Generator], Tensor]
"""The loss of one batch. The generator is for any noise that the loss adds."""


class BatchSource(Protocol):
    """Training and validation batches, each a feed for the graph."""

    def draw_batch(self, random: np.random.Generator) -> dict[str, Tensor]:
        """Return a random, augmented training batch."""

    def compute_validation_loss(self, loss: Callable[[dict[str, Tensor]], Tensor]) -> float:
        """Return the mean of `loss` over the validation batches."""


@dataclass(frozen=True)
class TeacherStudent:
    """A trainable graph and the frozen graph that it imitates.

    Attributes:
        student: The graph whose parameters are trained.
        outputs: The names of the tensors that count as outputs in the loss.
        teacher: The reference. None means `student` with its original constants.
    """

    student: TrainableGraph
    outputs: list[str]
    teacher: TrainableGraph | None = None

    @torch.no_grad()
    def run_teacher(
        self, feed: Mapping[str, Tensor], features: Sequence[str] = ()
    ) -> dict[str, Tensor]:
        """Return the teacher's outputs and the intermediate tensors `features`."""
        teacher = self.student if self.teacher is None else self.teacher
        return teacher(feed, [*features, *self.outputs], original=True)

    def compute_loss(self, feed: Mapping[str, Tensor], features: Sequence[str] = ()) -> Tensor:
        """Return the distillation loss of `feed` over the outputs and the tensors `features`."""
        expected = self.run_teacher(feed, features)
        actual = self.student(feed, [*features, *self.outputs])
        return compute_distillation_loss(actual, expected, self.outputs, list(features))


def run_distillation(
    module: nn.Module,
    batches: BatchSource,
    loss: BatchLoss,
    *,
    name: str,
    steps: int,
    rates: Sequence[tuple[Sequence[nn.Parameter], float]],
    seed: int,
    validation_loss: BatchLoss | None = None,
) -> list[PhaseResult]:
    """Train `module` in one phase, and keep the parameters with the lowest validation loss.

    Args:
        module: Holds every trained parameter.
        batches: The training and validation data.
        loss: The training loss.
        name: The phase's name in the progress display and in the result.
        steps: The number of optimizer steps.
        rates: Each parameter group with its peak learning rate.
        seed: Seeds the draw of batches.
        validation_loss: Selects the parameters to keep. It defaults to `loss`.

    Returns:
        The phase's result, or no result if there are no steps or no parameters.
    """
    compute_score = validation_loss or loss
    phase = Phase(
        name,
        steps,
        rates,
        lambda random: loss(batches.draw_batch(random), random),
        lambda: batches.compute_validation_loss(
            lambda feed: compute_score(feed, np.random.default_rng(0))
        ),
    )
    return run_phases(module, [phase], seed)
