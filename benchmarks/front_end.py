"""Tables 1 to 3 of the VisionISP paper on ResNet-18, measured on compiled 8-bit graphs."""

from argparse import Namespace
from collections.abc import Callable
from statistics import mean
from typing import Any

import numpy as np

import isp2npu
from isp2npu.api.verification import add_camera_noise
from isp2npu.data.class_labels import read_class_labels
from suite import (
    IMAGENET_CLASS_COUNT,
    IMAGENET_PREPROCESSING,
    create_parser,
    load_case,
    print_header,
    print_row,
)

PLAIN = "vltm=false,scaler=resize,mosaic=1,expander=0"
"""Pass options for a link without any trained block."""
PAPER = "mosaic=1,expander=0"
"""Pass options for the paper's blocks only, without the mosaic and the expander."""
RESTORED = "bits=4,scale=2,restore=true"
PREPROCESSING = IMAGENET_PREPROCESSING.model_dump(include={"mean", "std", "size"})


def train_front_end(options: Namespace, pass_options: str, seed: int = 0, **settings: Any) -> str:
    """Train a front end for ResNet-18 unless its file exists; return the option that loads it."""
    name = "-".join(map(str, [pass_options, seed, options.steps, *settings.items()]))
    path = options.output_directory / f"{''.join(filter(str.isalnum, name))}.safetensors"
    if not path.exists():
        model, images = load_case("resnet18", options).model, options.data / "flickr/images"
        settings = {"steps": options.steps, "seed": seed, **PREPROCESSING, **settings}
        front_end = f"visionisp:{pass_options}"
        isp2npu.train("visionisp", model, images, path, front_end=front_end, **settings)
    return f"weights={path}"


def measure_top1(
    options: Namespace, pass_options: str, noise_variance: float = 0.0, model: str = "resnet18"
) -> float:
    """Return the top-1 accuracy in percent of `model`, compiled with a front end."""
    case = load_case(model, options)
    assert case.labels is not None
    result = isp2npu.compile(
        case.model,
        calib=case.calibration_directory,
        passes=[f"visionisp:{pass_options}"],
        effort="fast",
        **PREPROCESSING,
    )
    compiled, random = isp2npu.CompiledModel(result.model), np.random.default_rng(0)
    samples = compiled.create_reader().read_samples(case.scoring_directory)
    feeds = (
        add_camera_noise(feed, compiled, noise_variance, random) if noise_variance else feed
        for feed in samples
    )
    classes = [next(iter(outputs.values())).argmax() for outputs in compiled.run_samples(feeds)]
    labels = read_class_labels(case.labels, samples, IMAGENET_CLASS_COUNT)
    return round(100 * np.mean(classes == labels), 1)


def measure_fine_tuned_top1(options: Namespace, pass_options: str, seed_count: int = 1) -> str:
    """Return the mean top-1 accuracy after fine-tuning, with its range over several seeds."""
    accuracies = [
        measure_top1(options, train_front_end(options, pass_options, seed, finetune=True))
        for seed in range(seed_count)
    ]
    accuracy_range = f" ({min(accuracies)} to {max(accuracies)})" if seed_count > 1 else ""
    return f"{mean(accuracies):.1f}{accuracy_range}"


def compare_links(options: Namespace, pass_options: str, seed_count: int) -> None:
    """Print the accuracy of a plain link and of the front end, before and after fine-tuning."""
    print_header("Setting", "Plain", "Plain, fine-tuned", "Shipped weights", "Fine-tuned")
    plain_options = f"{pass_options},{PLAIN}"
    print_row(
        f"`{pass_options}`",
        measure_top1(options, plain_options),
        measure_fine_tuned_top1(options, plain_options, seed_count),
        measure_top1(options, pass_options),
        measure_fine_tuned_top1(options, pass_options, seed_count),
    )


def compare_blocks(options: Namespace) -> None:
    """Print the accuracy of the paper's tone mapper (VLTM) and scaler (TVS), and of both."""
    print_header("The paper's blocks alone, fine-tuned", "Top-1")
    for title, pass_options in {
        "VLTM, 2 bits": "bits=2",
        "TVS, half size, 4 bits": f"{RESTORED},vltm=false",
        "VLTM and TVS, half size, 4 bits": RESTORED,
    }.items():
        print_row(title, measure_fine_tuned_top1(options, f"{pass_options},{PAPER}"))


def compare_denoisers(options: Namespace) -> None:
    """Print the accuracy on noisy frames: undenoised, and with each denoiser objective."""
    print_header("Variance", "No denoiser", "Tuned for PSNR", "Vision denoiser", "Gain")
    for variance in (0.06, 0.12, 0.18):
        noise_option = f"noise={variance}"
        variants = (
            f"{noise_option},denoise=false,bits=8",
            train_front_end(options, noise_option, objective="psnr", fresh=True),
            noise_option,
        )
        noisy_top1, psnr_top1, vision_top1 = (
            measure_top1(options, pass_options, variance) for pass_options in variants
        )
        gain = f"{vision_top1 / noisy_top1 - 1:+.0%}"
        print_row(variance, noisy_top1, psnr_top1, vision_top1, gain)


def measure_transfer(options: Namespace) -> None:
    """Print the accuracy of MobileNetV2 with front ends that were trained for ResNet-18."""
    print_header("MobileNetV2, with weights from ResNet-18", "Plain", "Shipped weights")
    for pass_options in ("bits=2", RESTORED):
        variants = (f"{pass_options},{PLAIN}", pass_options)
        accuracies = (measure_top1(options, variant, model="mobilenetv2") for variant in variants)
        print_row(f"`{pass_options}`", *accuracies)


PARTS: dict[str, Callable[[Namespace], None]] = {
    "bits4": lambda options: compare_links(options, "bits=4", 1),
    "bits2": lambda options: compare_links(options, "bits=2", 3),
    "restore": lambda options: compare_links(options, RESTORED, 3),
    "blocks": compare_blocks,
    "noise": compare_denoisers,
    "transfer": measure_transfer,
}


def main() -> None:
    """Print the table of each requested part."""
    parser = create_parser(__doc__, [])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
