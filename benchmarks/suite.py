"""The models, data, process measurement and table output that all benchmarks use."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.data.samples import Samples
from isp2npu.graph.source import get_input_specs, read_model

CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3-large": "mobilenetv3_large_100.ra_in1k",
    "mobilenetv3-small": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
}
"""The timm name of each ImageNet classifier."""
THIRD_PARTY_MODELS = (
    "yolox_nano", "nanodet", "fastestdet", "ultraface", "yunet", "espcn", "sci_lowlight",
    "squeezenet_fp16", "ppocr_cls", "mnist", "yolov8n", "ppocr_det", "lyt_net", "openseeface",
    "candy",
)  # fmt: skip
"""The ONNX files in the data directory."""
IMAGENET_PREPROCESSING = Preprocessing(
    mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375), size=(224, 224)
)
IMAGENET_CLASS_COUNT = 1000
PEERS_SCRIPT = Path(__file__).with_name("peers.py")
NO_MIN_SNR = -200
"""A `min_snr` that turns off the accuracy bounds, for settings that are lossy by design."""

_SCORED_IMAGES = 24
_SCORED_IMAGES_OF_LARGE_MODELS = 12
_CHECK_FAILED = 1
"""The exit code of isp2npu for a model that was written but violates an accuracy bound."""

# A child process inherits its parent's peak memory, so a small launcher runs between them.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Case:
    """A float model with its calibration and scoring data.

    Attributes:
        name: The name on the command line.
        model: The ONNX file.
        preprocessing: For calibration. Scoring always uses the resize mode "stretch".
        calibration_directory: The calibration images.
        scoring_directory: The scored images.
        labels: The class labels of the scored images, if there are any.
        stride: With labels, every `stride`-th image is scored.
        scored_count: Without labels, the maximum number of images that are scored.
    """

    name: str
    model: Path
    preprocessing: Preprocessing
    calibration_directory: Path
    scoring_directory: Path
    labels: Path | None = None
    stride: int = 1
    scored_count: int = _SCORED_IMAGES

    def build_flags(self) -> list[str]:
        """Return the preprocessing and calibration flags of `isp2npu compile`."""
        settings = self.preprocessing.model_dump(include={"mean", "std", "size"})
        return [
            *(f"--{key}={','.join(map(str, values))}" for key, values in settings.items()),
            f"--resize={self.preprocessing.resize}",
            *["--bgr"] * self.preprocessing.bgr,
            f"--calib={self.calibration_directory}",
        ]

    def read_scored_samples(self) -> Samples:
        """Return the scored images, as inputs of the float model."""
        preprocessing = self.preprocessing.model_copy(update={"resize": "stretch"})
        reader = SampleReader(get_input_specs(read_model(self.model)), preprocessing)
        samples = reader.read_samples(self.scoring_directory)
        if self.labels:
            return samples.select(range(0, len(samples), self.stride))
        return samples.select(range(min(self.scored_count, len(samples))))


@dataclass(frozen=True)
class Measurement:
    """The wall time and the peak resident memory of a process.

    Attributes:
        seconds: The wall time.
        gigabytes: The peak resident memory.
        passed: Whether `isp2npu compile` met its bounds. None for any other command.
    """

    seconds: float
    gigabytes: float
    passed: bool | None = None


def create_parser(description: str | None, default_models: list[str]) -> argparse.ArgumentParser:
    """Return a parser of the arguments that all benchmarks take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="directory with imagenet/, coco/ and onnx/")
    parser.add_argument("--models", nargs="+", default=default_models)
    parser.add_argument("--peers", default=sys.executable, help="Python that has timm and nncf")
    parser.add_argument(
        "--work",
        dest="output_directory",
        type=Path,
        default=Path(os.environ.get("ISP2NPU_WORK", "build/benchmarks")),
        help="directory for generated models; default $ISP2NPU_WORK or build/benchmarks",
    )
    return parser


def load_case(name: str, options: argparse.Namespace) -> Case:
    """Return the case of a model, and export a classifier to ONNX if it has no file yet.

    Args:
        name: A key of `CLASSIFIERS`, a model in the data directory, or the name of any classifier
            in timm or on the Hugging Face Hub.
        options: The parsed command line.
    """
    options.output_directory.mkdir(parents=True, exist_ok=True)
    entries = tomllib.loads((options.data / "onnx/models.toml").read_text())
    if name in entries:
        return _load_third_party_case(name, entries[name], options)
    model = options.output_directory / f"{Path(name).name}.onnx"
    if not model.exists():
        measure_process([options.peers, PEERS_SCRIPT, "export", CLASSIFIERS.get(name, name), model])
    preprocessing = IMAGENET_PREPROCESSING
    if name.startswith("google/"):  # Google's transformers take inputs in -1..1.
        preprocessing = Preprocessing(mean=(127.5,), std=(127.5,), size=(224, 224))
    imagenet = options.data / "imagenet"
    return Case(
        name, model, preprocessing, imagenet / "calib", imagenet / "val", imagenet / "val.txt"
    )


def _load_third_party_case(name: str, entry: dict, options: argparse.Namespace) -> Case:
    preprocessing = Preprocessing(
        mean=entry["mean"],
        std=entry["std"],
        size=entry["size"],
        bgr=entry["channels"] == "bgr",
        resize="letterbox" if name.startswith("yolox") else "stretch",
    )
    model, images = options.data / f"onnx/{name}.onnx", options.data / "coco/images"
    calibration, scored_count = images / "train", _SCORED_IMAGES
    if "samples" in entry:
        calibration = _copy_first_images(calibration, entry["samples"], options.output_directory)
        scored_count = _SCORED_IMAGES_OF_LARGE_MODELS
    return Case(name, model, preprocessing, calibration, images / "val", scored_count=scored_count)


def _copy_first_images(source: Path, count: int, output_directory: Path) -> Path:
    """Return a directory with the first `count` images of `source`, for every tool to read."""
    directory = output_directory / f"{source.name}-first-{count}"
    directory.mkdir(exist_ok=True)
    for path in sorted(source.iterdir())[:count]:
        shutil.copyfile(path, directory / path.name)
    return directory


def measure_process(command: Sequence[object]) -> Measurement:
    """Run `command`, and return its wall time and peak memory.

    Raises:
        RuntimeError: The exit code is not 0.
    """
    seconds, gigabytes, exit_code, log = _run_process(command)
    if exit_code:
        raise RuntimeError(log)
    return Measurement(seconds, gigabytes)


def measure_compilation(model: Path, output: Path, *flags: str) -> Measurement:
    """Run `isp2npu compile` under its default bounds. A violated bound is a result, not an error.

    Raises:
        RuntimeError: The command did not write `output`.
    """
    # Python also exits with 1 on an uncaught exception, but then there is no output file.
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "isp2npu", "compile", model, "-o", output, *flags]
    seconds, gigabytes, exit_code, log = _run_process(command)
    if exit_code not in (0, _CHECK_FAILED) or not output.exists():
        raise RuntimeError(log)
    return Measurement(seconds, gigabytes, passed=exit_code == 0)


def _run_process(command: Sequence[object]) -> tuple[float, float, int, str]:
    """Return the seconds, peak gigabytes, exit code and last lines of output of `command`."""
    launcher = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, command)],
        env=os.environ | {"NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    log = launcher.stderr[-600:].strip() or "The process printed nothing."
    if launcher.returncode:
        raise RuntimeError(log)
    seconds, kilobytes, exit_code = launcher.stdout.split()
    return float(seconds), int(kilobytes) * 1024 / 1e9, int(exit_code), log


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
