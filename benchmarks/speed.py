"""The time of each command from the shell and from Python, and the scaling of `compile`."""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import nn

import isp2npu
from isp2npu.data.images import find_images
from small_networks import build_conv_stack, export_network
from suite import (
    NO_MIN_SNR,
    create_parser,
    load_case,
    measure_compilation,
    measure_process,
    print_header,
    print_row,
)

_TRAINING_STEPS = 10
"""The steps of every command that trains. Its time grows with them."""


class Job(NamedTuple):
    """A command or API function, with its positional and keyword arguments."""

    command: str
    arguments: list[Any]
    settings: dict[str, Any]


def create_jobs(
    options: Namespace, model: Path, depth_model: Path, size: int, depth_size: str
) -> dict[str, Job]:
    """Return the jobs by title, in an order in which each one's input files exist."""
    directory, depth_data = options.output_directory, options.data / "depth/test/depth"
    images, output = directory / "images.txt", directory / "timed.onnx"
    preprocessing = {"mean": 127.5, "std": 127.5, "size": size}
    rgb = {"calib": images, "output": output, "min_snr": NO_MIN_SNR, **preprocessing}
    depth = rgb | {"calib": depth_data, "mean": 0, "std": 1000, "size": depth_size, "samples": 16}
    training = {"data": images, "output": directory / "timed.safetensors", "steps": _TRAINING_STEPS}
    steps = f"steps={_TRAINING_STEPS}"
    return {
        "inspect": Job("inspect", [model], {"target": "int8-npu", "size": size}),
        "compile": Job("compile", [model], rgb),
        "verify": Job("verify", [model, output], {"data": images, "min_snr": NO_MIN_SNR}),
        "run": Job("run", [output, images], {}),
        "compile, visionisp": Job("compile", [model], rgb | {"passes": "visionisp"}),
        "compile, fir-iir": Job("compile", [model], rgb | {"passes": f"fir-iir:macs=0.5,{steps}"}),
        **{
            f"compile, {name}": Job("compile", [depth_model], depth | {"passes": f"{name}:{steps}"})
            for name in ("depth-tonemap", "split16")
        },
        "train visionisp": Job("train", ["visionisp", model], training | preprocessing),
        "train depth": Job("train", ["depth"], training | {"data": depth_data}),
    }


def time_job(job: Job) -> list[str]:
    """Return the seconds of `job` as a new process, and as a call in this process."""
    flags = [
        f"--{key.replace('passes', 'pass').replace('_', '-')}={value}"
        for key, value in job.settings.items()
    ]
    command = [sys.executable, "-m", "isp2npu", job.command, *job.arguments, *flags]
    shell_seconds = measure_process(command).seconds
    start_time = time.perf_counter()
    getattr(isp2npu, job.command)(*job.arguments, **job.settings)
    return [f"{shell_seconds:.1f}", f"{time.perf_counter() - start_time:.1f}"]


def time_commands(options: Namespace) -> None:
    """Print the time of each command, for a tiny model and for ResNet-18."""
    directory = options.output_directory
    tiny_model = export_network(
        build_conv_stack(3, 8, 8, 3), (1, 3, 32, 32), directory / "tiny.onnx"
    )
    depth_model = export_network(
        build_conv_stack(1, 8, 8, 1), (1, 1, 32, 32), directory / "tiny-depth.onnx"
    )
    image_paths = find_images(options.data.resolve() / "imagenet/calib")[:32]
    (directory / "images.txt").write_text("\n".join(map(str, image_paths)))
    large_model = load_case("resnet18", options).model
    tiny_jobs = create_jobs(options, tiny_model, depth_model, 32, "32,32")
    large_jobs = create_jobs(options, large_model, depth_model, 224, "352,512")
    # A warm-up call, so that the times from Python exclude imports.
    isp2npu.compile(tiny_model, **tiny_jobs["compile"].settings)
    tiny_times, large_times = (
        {title: time_job(job) for title, job in jobs.items()} for jobs in (tiny_jobs, large_jobs)
    )
    print_header("Command", "Tiny, shell", "Tiny, Python", "Large, shell", "Large, Python")
    for title in tiny_jobs:
        print_row(f"`{title}`", *tiny_times[title], *large_times[title])


def measure_scaling(options: Namespace) -> None:
    """Print the time and memory of `compile` as the samples, input size and node count grow."""
    directory, case = options.output_directory, load_case("mobilenetv2", options)
    print_header("Compiled", "Seconds", "GB")

    def print_measurement(title: str, model: Path, *flags: str) -> None:
        # A failed check would add the time of the per-layer error analysis.
        output, bound_flag = directory / "timed.onnx", f"--min-snr={NO_MIN_SNR}"
        measurement = measure_compilation(model, output, bound_flag, *flags)
        print_row(title, f"{measurement.seconds:.1f}", f"{measurement.gigabytes:.2f}")

    image_sets = ("imagenet/calib", "imagenet/val", "flickr/images", "coco/images")
    images = [path for name in image_sets for path in find_images(options.data.resolve() / name)]
    image_list = directory / "images.txt"
    for count in (256, 2560):
        image_list.write_text("\n".join(map(str, images[:count])))
        flags = [*case.build_flags(), f"--calib={image_list}"]
        print_measurement(f"MobileNetV2, {count} images", case.model, *flags)

    network = build_conv_stack(3, 16, 16, 16, 3)
    model = export_network(network, (1, 3, 32, 32), directory / "pixels.onnx")
    flags = [f"--calib={options.data}/coco/images/train", "--mean=0", "--std=255"]
    for size in ("540,960", "1080,1920"):
        title = f"Four convolutions, {size.replace(',', ' x ')}"
        print_measurement(title, model, *flags, f"--size={size}")

    samples = directory / "samples.npy"
    np.save(samples, np.random.default_rng(0).normal(size=(64, 8, 16, 16)).astype(np.float32))
    for block_count in (334, 667):
        network = nn.Sequential(*(_ResidualBlock() for _ in range(block_count)))
        model = export_network(network, (1, 8, 16, 16), directory / "many.onnx")
        print_measurement(f"{len(onnx.load(model).graph.node)} nodes", model, f"--calib={samples}")


class _ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(8, 8, 3, padding=1)
        for parameter in self.convolution.parameters():
            parameter.data *= 0.02

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.convolution(x).relu()


PARTS = {"commands": time_commands, "growth": measure_scaling}


def main() -> None:
    """Print the table of each requested part."""
    parser = create_parser(__doc__, [])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
