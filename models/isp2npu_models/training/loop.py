"""The training loop: phases, selection by validation loss, and checkpoints that resume exactly."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isp2npu.executor import to_array
from isp2npu.support import progress
from isp2npu.support.errors import InputError
from isp2npu.support.files import write_files
from isp2npu_models.training.digest import compute_digest
from isp2npu_models.training.weights import read_weights, serialize_weights

_CHECKPOINT_SECONDS = 30
"""The interval between checkpoints, which bounds the work lost in a crash."""
_WARM_UP_FRACTION = 0.04
"""The fraction of a phase over which the learning rate rises, before its cosine decay."""
_MAX_GRADIENT_NORM = 1.0
"""Gradients are clipped to this norm, so that one bad batch cannot undo a phase."""
_VALIDATION_COUNT = 3
"""Validation runs during a phase. More select the weights better, but take longer."""


@dataclass(frozen=True)
class Phase:
    """One stage of training, with its own parameters, loss and learning-rate schedule."""

    name: str
    steps: int
    rates: Sequence[tuple[Sequence[nn.Parameter], float]]
    """Each group of trained parameters, with its peak learning rate."""
    loss: Callable[[np.random.Generator], Tensor]
    """Draws one batch with the generator, and returns its loss."""
    validation_loss: Callable[[], float]
    """Returns the validation loss. The phase keeps the weights for which it was lowest."""


@dataclass
class PhaseResult:
    """The steps and validation losses of one phase."""

    phase: str
    steps: int
    before: float
    after: float
    """The lowest validation loss. It equals `before` if no update was kept."""


@dataclass
class _TrainingState:
    """What a checkpoint stores besides the module's current weights."""

    results: list[PhaseResult] = field(default_factory=list)
    """One for each started phase. The last counts the finished steps of the current phase."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)


def run_phases(
    module: nn.Module,
    phases: Sequence[Phase],
    seed: int = 0,
    checkpoint: Path | None = None,
    run_inputs: Any = None,
) -> list[PhaseResult]:
    """Train `module` with Adam through `phases`, in order.

    Args:
        module: Holds every trained parameter. It ends with the best weights of the last phase.
        phases: Those without steps or without parameters are skipped.
        seed: Seeds the draw of batches.
        checkpoint: Where to save progress. An existing file is resumed.
        run_inputs: Everything else that the result depends on, in a form that `compute_digest`
            takes. It is read only if `checkpoint` is given.

    Raises:
        InputError: `checkpoint` was written for another `run_inputs`, `seed` or schedule.
    """
    phases = [phase for phase in phases if phase.steps and any(group for group, _ in phase.rates)]
    schedule = [(phase.name, phase.steps) for phase in phases]
    run_digest = compute_digest((run_inputs, seed, schedule)) if checkpoint else ""
    state = (
        _load_checkpoint(module, checkpoint, run_digest)
        if checkpoint and checkpoint.exists()
        else _TrainingState()
    )
    for index, phase in list(enumerate(phases))[max(len(state.results) - 1, 0) :]:
        _PhaseRunner(module, phase, (seed, index), state, checkpoint, run_digest).run_steps()
    module.eval().requires_grad_(True)
    return state.results


class _PhaseRunner:
    """Runs one phase, from its start or from the step that `state` records."""

    def __init__(
        self, module: nn.Module, phase: Phase, seed: tuple[int, int], state: _TrainingState,
        checkpoint: Path | None, run_digest: str,
    ):  # fmt: skip
        self._module, self._phase, self._seed, self._state = module, phase, seed, state
        self._checkpoint, self._run_digest = checkpoint, run_digest
        self._parameters = [parameter for group, _ in phase.rates for parameter in group]
        module.requires_grad_(False)
        for parameter in self._parameters:
            parameter.requires_grad_()
        groups = [{"params": list(group), "peak": rate} for group, rate in phase.rates if group]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, foreach=True)
        if len(state.results) <= seed[1]:
            validation_loss = self._compute_validation_loss()
            state.results.append(PhaseResult(phase.name, 0, validation_loss, validation_loss))
            state.best_weights, state.optimizer_state = _clone_weights(module), {}
        for key, value in state.optimizer_state.items():
            index, _, name = key.partition("/")
            parameter = self._parameters[int(index)]
            moment = value if name == "step" else torch.empty_like(parameter).copy_(value)
            self._optimizer.state[parameter][name] = moment

    def run_steps(self) -> None:
        """Run the remaining steps, then load the weights with the lowest validation loss."""
        phase, result = self._phase, self._state.results[-1]
        save_time, remaining = time.monotonic(), range(result.steps, phase.steps)
        for step in progress.track(remaining, phase.name, len(remaining)):
            buffers = [buffer.clone() for buffer in self._module.buffers()]
            try:
                self._compute_gradients(step)
            except KeyboardInterrupt:
                # The state is consistent only here. Elsewhere, the last checkpoint is kept.
                for buffer, saved_buffer in zip(self._module.buffers(), buffers, strict=True):
                    buffer.copy_(saved_buffer)
                self._save_checkpoint()
                raise
            if torch.isfinite(nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)):
                self._optimizer.step()
            result.steps = step + 1
            if (
                result.steps * _VALIDATION_COUNT // phase.steps
                > step * _VALIDATION_COUNT // phase.steps
            ):
                validation_loss = self._compute_validation_loss()
                if validation_loss < result.after or math.isnan(result.after):
                    result.after, self._state.best_weights = (
                        validation_loss,
                        _clone_weights(self._module),
                    )
            if time.monotonic() - save_time > _CHECKPOINT_SECONDS:
                self._save_checkpoint()
                save_time = time.monotonic()
        self._module.load_state_dict(self._state.best_weights)

    def _compute_gradients(self, step: int) -> None:
        fraction_done = (step + 1) / (self._phase.steps + 1)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * min(
                fraction_done / _WARM_UP_FRACTION, (1 + math.cos(math.pi * fraction_done)) / 2
            )
        self._optimizer.zero_grad()
        self._module.train()
        loss = self._phase.loss(np.random.default_rng([*self._seed, step]))
        if not loss.requires_grad:
            raise InputError(
                "No gradient reaches the trained parameters. The loss must be differentiable."
            )
        loss.backward()

    def _compute_validation_loss(self) -> float:
        self._module.eval()
        with torch.no_grad():
            return self._phase.validation_loss()

    def _save_checkpoint(self) -> None:
        if self._checkpoint is None:
            return
        optimizer_state = {
            f"{index}/{name}": value
            for index, parameter in enumerate(self._parameters)
            for name, value in self._optimizer.state[parameter].items()
        }
        parts = {
            "now": self._module.state_dict(),
            "best": self._state.best_weights,
            "moments": optimizer_state,
        }
        tensors = {
            f"{p}/{key}": to_array(v) for p, part in parts.items() for key, v in part.items()
        }
        metadata = {"run": self._run_digest, "outcomes": [vars(o) for o in self._state.results]}
        write_files({self._checkpoint: serialize_weights("checkpoint", tensors, metadata)})


def _load_checkpoint(module: nn.Module, checkpoint: Path, run_digest: str) -> _TrainingState:
    tensors, metadata = read_weights(checkpoint, "checkpoint")
    if metadata["run"] != run_digest:
        raise InputError(
            f"{checkpoint} is from a run with other settings, other data or another model. "
            "Repeat that command to resume it, or delete the file to start again."
        )
    parts: dict[str, dict[str, Tensor]] = {"now": {}, "best": {}, "moments": {}}
    for key, values in tensors.items():
        part, _, name = key.partition("/")
        parts[part][name] = torch.tensor(values)
    module.load_state_dict(parts["now"])
    return _TrainingState(
        [PhaseResult(**entry) for entry in metadata["outcomes"]], parts["best"], parts["moments"]
    )


def _clone_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in module.state_dict().items()}
