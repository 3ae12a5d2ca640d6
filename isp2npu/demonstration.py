"""`demo`: compiles and verifies a pretrained model, without any files from the user."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from isp2npu.api.compilation import Compilation, compile
from isp2npu.api.verification import verify
from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.evaluation.results import Verification
from isp2npu.graph.session import Session
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support import plugins
from isp2npu.support.errors import InputError
from isp2npu.support.files import write_files
from isp2npu.support.typing import StrPath


@dataclass(frozen=True)
class Demo:
    """The value that the function behind an `isp2npu.demos` entry point returns."""

    name: str
    """The stem of the model's file name."""
    model: onnx.ModelProto
    """The float model."""
    recipe: Recipe
    """The compilation settings. Its `calib`, if set, is a relative path within `files`."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each sample file, by relative path."""
    data: str | None = None
    """The relative path of the verification samples, or None for the built-in photographs."""


def demo(
    output: StrPath | None = None, target: Target | StrPath | None = None, case: str = "classifier"
) -> tuple[Compilation, Verification]:
    """Compile and verify a pretrained model.

    Args:
        output: A directory in which to keep the models, the samples and, for a depth model, a plot
            of the result. By default nothing is kept.
        target: The target profile. The default is the one in the demo's recipe.
        case: The name of an installed demo, such as "classifier" or "depth".

    Raises:
        InputError: If `output` has a different file under one of the demo's file names.
    """
    example: Demo = plugins.load_plugin("demos", case)()
    profile = Target.load(target or example.recipe.target)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(output or temporary_directory)
        model_path = directory / f"{example.name}.onnx"
        _write_demo_files(example, directory, model_path)
        calib, data = (
            name and directory / str(name) for name in (example.recipe.calib, example.data)
        )
        compiled_path = model_path.with_suffix(f".{profile.name}.onnx") if output else None
        compilation = compile(
            example.model, profile, compiled_path, calib=calib, recipe=example.recipe
        )
        verification = verify(example.model, compilation.model, data)
        if output and data and verification.depth:
            plot = _plot_first_sample(example.model, compilation.model, data)
            compilation.write_files({model_path.with_suffix(".png"): plot})
    return compilation, verification


def _write_demo_files(example: Demo, directory: Path, model_path: Path) -> None:
    contents = {directory / name: content for name, content in example.files.items()}
    contents[model_path] = example.model.SerializeToString()
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(
                f"{path} exists and differs from the demo's file. Choose another output directory."
            )
    write_files(contents)


def _plot_first_sample(source: onnx.ModelProto, model: onnx.ModelProto, data: StrPath) -> bytes:
    """Return a PNG of the float and the compiled model's depth maps for one sample of `data`."""
    from isp2npu.report.plots import plot_depth  # matplotlib is slow to import.

    compiled = CompiledModel(model)
    feed = compiled.create_reader().read_samples(data).load(0)
    return plot_depth(Session(source), compiled, feed)
