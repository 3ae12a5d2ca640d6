"""The options of every `isp2npu train` command, and the set-up of a training run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from pydantic import NonNegativeInt, PositiveInt

from isp2npu.cli import options
from isp2npu.support import threads
from isp2npu.support.files import check_destinations
from isp2npu.support.schema import Schema
from isp2npu.support.signals import unwind_on_termination

add_common_options = options.combine_options(
    click.option("--output", "-o", required=True, metavar="FILE.safetensors"),
    click.option("--steps", type=int, help="Steps of the main phase. Other phases scale with it."),
    click.option("--batch", type=int, help="Batch size.  [default: 8]"),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--device", help="The torch device.  [default: cpu]"),
    options.json_option,
)


class TrainingRun(Schema):
    """The validated options that all trainers share."""

    steps: NonNegativeInt | None = None
    batch: PositiveInt = 8
    seed: NonNegativeInt = 0
    device: str = "cpu"
    threads: PositiveInt | None = None

    @contextmanager
    def start(self, outputs: Sequence[Path], sources: Sequence[Path]) -> Iterator[Path | None]:
        """Check the output paths and configure torch for the duration of the run.

        Args:
            outputs: The files that the run will write. The checkpoint is named after the first.
            sources: The input files, which no output may replace.

        Yields:
            The checkpoint's path, or None without outputs. The file is deleted on success.
        """
        from isp2npu.executor import configure_torch

        checkpoint = Path(f"{outputs[0]}.checkpoint") if outputs else None
        check_destinations([*outputs, *filter(None, [checkpoint])], sources)
        with (
            unwind_on_termination(),
            threads.limit_threads(self.threads),
            configure_torch(self.device, seed=self.seed),
        ):
            yield checkpoint
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
