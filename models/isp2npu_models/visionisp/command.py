"""`isp2npu train visionisp`. It loads torch only when it runs."""

from typing import Any

import click

from isp2npu.cli import options
from isp2npu.training import Trainer, Training
from isp2npu_models.training.command import add_common_options


def _import_and_train(*arguments: Any, **settings: Any) -> Training:
    from isp2npu_models.visionisp.training import train_visionisp

    return train_visionisp(*arguments, **settings)


@click.command("visionisp")
@click.argument("model")
@click.option("--data", multiple=True, required=True, metavar="PATH", help=options.SAMPLES_HELP)
@click.option("--pass", "front_end", default="visionisp", metavar="visionisp:key=value,...")
@click.option("--finetune", is_flag=True, help="Also fine-tune the backbone.")
@click.option("--clean", metavar="PATH", help="Clean versions of noisy --data, by file name.")
@click.option(
    "--objective", type=click.Choice(["features", "psnr"]), default="features", show_default=True,
    help="The denoiser's loss.",
)  # fmt: skip
@click.option("--fresh", is_flag=True, help="Do not start from shipped weights.")
@options.preprocessing_options
@add_common_options
def _run_command(model: str, data: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Train a VisionISP front end through the float MODEL, without labels."""
    options.run_training(
        lambda: _import_and_train(model, options.parse_data_arguments(data), **settings), as_json
    )


TRAINER = Trainer(_import_and_train, _run_command)
