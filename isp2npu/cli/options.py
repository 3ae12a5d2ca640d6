"""The click options and output helpers that built-in commands and trainer plugins share."""

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from isp2npu.support.errors import InputError

type Decorator = Callable[[Callable[..., None]], Callable[..., None]]

SAMPLES_HELP = "A directory, list file, .npy or .npz; for several inputs, one NAME=PATH for each."
"""The help text of every option that takes samples."""

_PER_INPUT_SETTINGS = ("mean", "std", "channels")
_PERCENT = click.FloatRange(0, 100)


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that applies `options`, which `--help` then lists in this order."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate_command


def _group_settings_by_input(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that it receives values of the form NAME=VALUE in `inputs[NAME]`."""

    @wraps(command)
    def invoke_command(**settings: Any) -> None:
        inputs: dict[str, dict[str, str]] = {}
        for key in _PER_INPUT_SETTINGS:
            arguments, settings[key] = settings[key], None
            for name, _, value in (argument.rpartition("=") for argument in arguments):
                (inputs.setdefault(name, {}) if name else settings)[key] = value
        command(**settings, inputs=inputs or None)

    return invoke_command


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
size_option = click.option(
    "--size", metavar="H,W", help="The input size, for a model of dynamic size."
)
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="The thread count.  [default: all cores]"
)
depth_scale_option = click.option(
    "--depth-scale", type=float, help="Raw sensor values per unit of a depth file."
)
preprocessing_options = combine_options(
    click.option(
        "--mean", multiple=True, metavar="[NAME=]R,G,B",
        help="Subtracted from raw values (0..255 at 8 bits), for all inputs or for one.",
    ),
    click.option(
        "--std", multiple=True, metavar="[NAME=]R,G,B",
        help="The divisor, applied after --mean. One value applies to all channels.",
    ),
    click.option(
        "--bgr/--rgb", default=None, help="The model's channel order. --mean and --std follow it."
    ),
    size_option,
    click.option(
        "--resize", type=click.Choice(["stretch", "crop", "letterbox", "pad"]),
        help="How images are resized to the input.  [default: stretch]",
    ),
    click.option(
        "--channels", multiple=True, metavar="[NAME=]PART,...",
        help="An input's channels, from a depth dataset: rgb, grey, depth, confidence, valid.",
    ),
    depth_scale_option,
    threads_option,
    _group_settings_by_input,
)  # fmt: skip

bound_options = combine_options(
    click.option(
        "--min-snr", type=float, metavar="DB",
        help="The SNR of each output; 0 disables the default bounds.  "
        "[default: 10; images 15, logits 6]",
    ),
    click.option(
        "--max-kl", type=float,
        help="A classifier's KL divergence from the float model.  [default: 0.15]",
    ),
    click.option(
        "--min-agreement", type=_PERCENT, metavar="PERCENT",
        help="Top-1 agreement with the float model.  [default: 88, for class indices]",
    ),
    click.option(
        "--min-iou", type=_PERCENT, metavar="PERCENT",
        help="The IoU of masks and class maps with the float model's.  [default: 80]",
    ),
    click.option(
        "--max-detection-loss", type=_PERCENT, metavar="PERCENT",
        help="Missed or spurious detections at scores of 0.25, 0.5 and 0.8.  [default: 10]",
    ),
    click.option(
        "--max-depth-error", type=float, metavar="PERCENT",
        help="The mean relative depth error against the float model.  [default: 4]",
    ),
    click.option(
        "--max-top1-drop", type=float, metavar="POINTS",
        help="The loss of top-1 accuracy, in verify --labels.  [default: 3]",
    ),
    click.option(
        "--max-map-drop", type=float, metavar="POINTS",
        help="The loss of mAP, in verify --labels.  [default: 3]",
    ),
    click.option(
        "--max-runtime-noise", type=float, metavar="DB",
        help="The difference between onnxruntime and the emulator, relative to the quantization "
        "noise.  [default: 6]",
    ),
)  # fmt: skip


def parse_data_arguments(arguments: tuple[str, ...]) -> Any:
    """Convert the values of `--calib`, `--data` or INPUT to the `data` of the Python API.

    An argument with an equals sign is NAME=PATH, unless a file of that name exists.

    Returns:
        None, one path, a list of paths, or lists of paths by input name.

    Raises:
        InputError: If only some of the arguments name an input.
    """
    paths_by_input: dict[str, list[str]] = {}
    for argument in arguments:
        name, separator, path = argument.partition("=")
        if separator and not Path(argument).exists():
            paths_by_input.setdefault(name, []).append(path)
    if paths_by_input and sum(map(len, paths_by_input.values())) < len(arguments):
        raise InputError("Write every path as NAME=PATH, or none of them.")
    return paths_by_input or (arguments[0] if len(arguments) == 1 else list(arguments) or None)


def print_result(result: Any, as_json: bool, print_text: Callable[[], None]) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise call `print_text`."""
    if as_json:
        click.echo(json.dumps(result, indent=2, default=str))
    else:
        print_text()


def run_training(train: Callable[[], Any], as_json: bool) -> None:
    """Call `train` with a progress display, and print the `Training` that it returns."""
    from isp2npu.cli import display, terminal

    with terminal.show_progress():
        result = train()
    print_result(result.to_dict(), as_json, lambda: display.print_training(result))
