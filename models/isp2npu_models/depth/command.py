"""`isp2npu train depth`. It loads torch only when it runs."""

from typing import Any

import click

from isp2npu.cli import options
from isp2npu.training import Trainer, Training
from isp2npu_models.training.command import add_common_options


def _import_and_train(*arguments: Any, **settings: Any) -> Training:
    from isp2npu_models.depth.training import train_depth

    return train_depth(*arguments, **settings)


@click.command("depth")
@click.option(
    "--data", multiple=True, metavar="DIR",
    help="Depth frames, or directories depth/ and optionally truth/, image/ and confidence/.",
)  # fmt: skip
@click.option(
    "--generated", type=click.IntRange(0), default=0, help="The number of synthetic scenes to add."
)
@click.option(
    "--encoding", type=click.Choice(["tonemap", "split16", "linear", "float"]),
    help="[default: tonemap]",
)  # fmt: skip
@click.option("--channels", type=int, help="Tone-mapped channels.  [default: 4]")
@click.option("--curve", type=click.Choice(["gamma", "free"]), help="[default: gamma]")
@click.option("--guide/--no-guide", default=None, help="[default: if there are images]")
@options.depth_scale_option
@options.threads_option
@add_common_options
def _run_command(as_json: bool, **settings: Any) -> None:
    """Train the FIR-IIR network to complete depth. It writes FILE.onnx too, for `compile`."""
    options.run_training(lambda: _import_and_train(**settings), as_json)


TRAINER = Trainer(_import_and_train, _run_command)
