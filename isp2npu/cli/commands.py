"""The `isp2npu` commands. Each imports its dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

import isp2npu
from isp2npu.cli import options
from isp2npu.support import plugins
from isp2npu.support.errors import InputError
from isp2npu.support.signals import unwind_on_termination

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

_GC_THRESHOLD = 200_000
"""Allocations between garbage collections. A higher value is faster, and frees cycles later."""

_report_option = click.option(
    "--report", metavar="FILE.html", help="Write an HTML report with metrics and per-layer errors."
)
_engine_option = click.option(
    "--engine",
    type=click.Choice(["emulator", "onnxruntime"]),
    default="emulator",
    show_default=True,
    help="The inference engine for the compiled model.",
)


class _ErrorHandlingGroup(click.Group):
    """Converts InputError and KeyboardInterrupt to a one-line message and an exit code."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(EXIT_INTERRUPTED)


def run_program() -> None:
    """Run `main` as a standalone process, with process-wide memory settings for a fast start."""
    # Importing torch and numba creates a million long-lived objects. Traversing them in every
    # garbage collection, and once more at exit, takes nearly a second.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    # Transparent huge pages reduce torch's page faults and heap fragmentation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with unwind_on_termination():
        main(prog_name="isp2npu")


def _skip_final_collection() -> None:
    # torch's optimizers import triton, whose bindings report every uncollected object as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="isp2npu")
def main() -> None:
    """Compile float ONNX vision and depth models for 8-bit neural accelerators.

    Exit codes: 0 success, 1 an accuracy check failed, 2 invalid input or usage.
    """


@main.command("compile")
@click.argument("model")
@click.option(
    "--target", "-t", metavar="NAME|FILE.toml", help="The target profile.  [default: int8-npu]"
)
@click.option("--output", "-o", metavar="OUT.onnx", help="[default: MODEL.TARGET.onnx]")
@click.option(
    "--calib", multiple=True, metavar="PATH", help=f"Calibration samples. {options.SAMPLES_HELP}"
)
@options.preprocessing_options
@click.option(
    "--pass", "passes", multiple=True, metavar="NAME[:key=value,...]",
    help="A pass to add or to configure, by name or as FILE.py:Class. May be repeated.",
)  # fmt: skip
@click.option(
    "--recipe",
    metavar="FILE.toml",
    help="Read settings from a file. Flags override it; --pass is merged with its passes by name.",
)
@click.option(
    "--effort",
    type=click.Choice(["fast", "default", "max"]),
    help="The trade-off between compile time and accuracy.",
)
@click.option("--samples", type=int, help="The maximum sample count.  [default: set by --effort]")
@click.option("--seed", type=int, help="The random seed.  [default: 0]")
@click.option("--device", help="The torch device for calibration.  [default: cpu]")
@click.option("--integer-io", is_flag=True, default=None, help="Use integer inputs and outputs.")
@options.bound_options
@click.option("--manifest", metavar="FILE.json", help="Write the integer interface, for firmware.")
@_report_option
@click.option(
    "--split", is_flag=True, default=None, help="Also write OUT.isp.onnx and OUT.npu.onnx."
)
@click.option(
    "--strict", is_flag=True, default=None, help="Reject host nodes between accelerator segments."
)
@click.option("--dump", metavar="DIR", help="Write the graph after each pass.")
@options.json_option
def compile_model(
    model: str,
    calib: tuple[str, ...],
    passes: tuple[str, ...],
    recipe: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile a float MODEL to a quantized ONNX file."""
    from isp2npu.api.job import merge_recipe
    from isp2npu.cli import display, terminal

    merged_recipe = merge_recipe(recipe, settings)
    target_name = Path(merged_recipe.target).name.removesuffix(".toml")
    default_output = f"{model.removesuffix('.onnx')}.{target_name}.onnx"
    settings |= {"output": merged_recipe.output or default_output}
    with terminal.show_progress():
        result = isp2npu.compile(
            model,
            calib=options.parse_data_arguments(calib),
            passes=passes or None,
            recipe=recipe,
            **settings,
        )
    options.print_result(result.to_dict(), as_json, lambda: display.print_compilation(result))
    _report_outcome(result.warnings + result.check.warnings, result.check.failures)


@main.command("verify")
@click.argument("model")
@click.argument("compiled")
@click.option(
    "--data", multiple=True, metavar="PATH", help=f"Evaluation samples. {options.SAMPLES_HELP}"
)
@click.option(
    "--labels",
    metavar="PATH",
    help="Classes (directories, text, CSV), boxes (COCO JSON, a YOLO or KITTI directory) or depth.",
)
@click.option(
    "--decoder",
    metavar="NAME|FILE.py:function",
    help="The decoder of a detection head.  [default: detected]",
)
@click.option("--noise", type=float, metavar="VARIANCE", help="Add noise to the camera frames.")
@options.bound_options
@_report_option
@_engine_option
@options.preprocessing_options
@options.json_option
def verify_model(
    model: str, compiled: str, data: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Compare a COMPILED model with the float MODEL.

    A bound that was passed to compile replaces the default here too.
    """
    from isp2npu.cli import display, terminal

    with terminal.show_progress():
        result = isp2npu.verify(model, compiled, options.parse_data_arguments(data), **settings)
    options.print_result(result.to_dict(), as_json, lambda: display.print_verification(result))
    _report_outcome(result.warnings, result.failures)


@main.command("run")
@click.argument("compiled")
@click.argument("input_paths", metavar="INPUT...", nargs=-1, required=True)
@click.option("--output", "-o", metavar="DIR", help="Write one .npy per sample and output.")
@click.option(
    "--vectors", metavar="DIR", help="Write the integer tensors at the accelerator's boundary."
)
@_engine_option
@options.preprocessing_options
@options.json_option
def run_model(
    compiled: str,
    input_paths: tuple[str, ...],
    output: str | None,
    vectors: str | None,
    engine: Any,
    threads: int | None,
    as_json: bool,
    **preprocessing: Any,
) -> None:
    """Run a COMPILED model on images, directories or .npy files."""
    from isp2npu.api.inference import stream_results
    from isp2npu.cli import display, terminal
    from isp2npu.support.threads import limit_threads

    with terminal.show_progress(), limit_threads(threads):
        data = options.parse_data_arguments(input_paths)
        results = stream_results(
            compiled, data, output, vectors, engine, preprocessing, warn=_print_warning
        )
        rows = [row for result in results for row in display.summarize_outputs(result)]
    options.print_result(rows, as_json, lambda: display.print_output_summaries(rows))


class _TrainerGroup(click.Group):
    """Loads the subcommands of `train` lazily from the entry-point group `isp2npu.trainers`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return plugins.list_names("trainers")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        return plugins.load_plugin("trainers", cmd_name).command


@main.group("train", cls=_TrainerGroup)
def train_model() -> None:
    """Train a front end or a depth network. Repeat a command to resume it."""


@main.command("inspect")
@click.argument("model")
@click.option(
    "--target", "-t", metavar="NAME|FILE.toml", help="Show the partition and cost on this target."
)
@options.size_option
@options.json_option
def inspect_model(model: str, target: str | None, size: str | None, as_json: bool) -> None:
    """Describe a float or compiled MODEL and its cost."""
    from isp2npu.cli import display

    result = isp2npu.inspect(model, target, size=size)
    options.print_result(result.to_dict(), as_json, lambda: display.print_inspection(result))


@main.command("targets")
@click.argument("name", required=False)
@options.json_option
def list_targets(name: str | None, as_json: bool) -> None:
    """List the target profiles, or show one in full."""
    from isp2npu.cli import display

    profiles = isp2npu.targets() if name is None else [isp2npu.Target.load(name)]
    print_text = display.print_targets if name is None else display.print_profiles
    options.print_result(
        [profile.model_dump(mode="json") for profile in profiles],
        as_json,
        lambda: print_text(profiles),
    )


@main.command("passes")
@options.json_option
def list_passes(as_json: bool) -> None:
    """List the installed passes and their options."""
    from isp2npu.cli import display

    descriptions = isp2npu.passes()
    options.print_result(descriptions, as_json, lambda: display.print_passes(descriptions))


@main.command("demo")
@click.argument("case", default="classifier")
@click.option("--target", "-t", metavar="NAME|FILE.toml", help="[default: set by CASE]")
@click.option(
    "--output", "-o", metavar="DIR", help="Keep the files here.  [default for depth: isp2npu-demo]"
)
@options.json_option
def run_demo(case: str, target: str | None, output: str | None, as_json: bool) -> None:
    """Compile and verify a CASE: `classifier` (downloaded) or `depth` (bundled)."""
    from isp2npu.cli import display, terminal

    with terminal.show_progress():
        output_directory = output or ("isp2npu-demo" if case == "depth" else None)
        compilation, verification = isp2npu.demo(output_directory, target, case)

    def print_text() -> None:
        display.print_compilation(compilation)
        display.print_verification(verification)

    options.print_result(
        {"compile": compilation.to_dict(), "verify": verification.to_dict()}, as_json, print_text
    )
    _report_outcome([], compilation.check.failures + verification.failures)


def _print_warning(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def _report_outcome(warnings: list[str], failures: list[str]) -> None:
    """Print `warnings` and `failures` on stderr, and exit with code 1 if there is a failure."""
    for warning in warnings:
        _print_warning(warning)
    for failure in failures:
        click.echo(f"FAILED: {failure}", err=True)
    if failures:
        sys.exit(EXIT_CHECK_FAILED)
