"""`train`, and the interface of trainers, which are plugins in the group `isp2npu.trainers`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from isp2npu.support import plugins


@dataclass
class Training:
    """The result of `train`."""

    what: str
    """The name of the trained component, for the summary."""
    samples: int
    """The size of the training set."""
    held_out: int
    """The size of the validation set."""
    phases: list[dict[str, Any]]
    """For each phase: its name (`phase`), its `steps`, the validation loss `before` and `after`."""
    files: list[Path]
    """The files that were written."""
    result: Any = field(default=None, repr=False)
    """The trained object, whose type depends on the trainer."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `train --json` prints: every field except `result`."""
        values = {key: value for key, value in vars(self).items() if key != "result"}
        return values | {"files": list(map(str, self.files))}


@dataclass(frozen=True)
class Trainer:
    """The object that an `isp2npu.trainers` entry point refers to."""

    train: Callable[..., Training]
    """The function that `isp2npu.train` calls."""
    command: click.Command
    """The subcommand of `isp2npu train`."""


def train(what: str, *arguments: Any, **settings: Any) -> Training:
    """Run a trainer.

    Args:
        what: The name of an installed trainer, such as "visionisp" or "depth".
        *arguments: The trainer's positional arguments.
        **settings: The trainer's command-line flags, as keywords.

    Raises:
        InputError: If no such trainer is installed, or the data or a setting is invalid.
    """
    trainer: Trainer = plugins.load_plugin("trainers", what)
    return trainer.train(*arguments, **settings)
