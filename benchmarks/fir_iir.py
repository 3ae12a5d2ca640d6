"""Accuracy against cost of the separable FIR and IIR forms, measured on compiled 8-bit graphs."""

import json
import time
from argparse import Namespace
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from matplotlib.figure import Figure
from scipy import ndimage

import isp2npu
from isp2npu.data.class_labels import read_class_labels
from isp2npu.data.image_input import convert_channels, crop_centre, resize_image
from isp2npu.data.images import find_images, read_image
from isp2npu.graph.session import Session
from isp2npu_passes.fir_iir.summary import TITLE
from small_networks import Batch, build_conv_stack, train_network
from suite import (
    IMAGENET_CLASS_COUNT,
    NO_MIN_SNR,
    Case,
    create_parser,
    load_case,
    print_header,
    print_row,
)


def compile_case(
    case: Case, pass_options: str | None, **settings: Any
) -> tuple[isp2npu.Compilation, float]:
    """Compile `case`, with fir-iir if there are `pass_options`; also return the seconds taken."""
    start_time = time.perf_counter()
    defaults = case.preprocessing.model_dump(include={"mean", "std", "size"})
    defaults["calib"] = case.calibration_directory
    passes = [f"fir-iir:{pass_options}"] if pass_options else []
    result = isp2npu.compile(case.model, passes=passes, **defaults | settings)
    return result, time.perf_counter() - start_time


def measure_espcn(options: Namespace) -> None:
    """Print the PSNR and the MACs of a super-resolution model, with and without the pass."""
    case = load_case("espcn", options)
    # The model upscales 224 pixels to 672. No image is that large, so four crops are tiled.
    images = [convert_channels(read_image(path), 1) for path in find_images(case.scoring_directory)]
    tiles = [crop_centre(image, 336, 336) for image in images if min(image.shape[:2]) >= 336]
    targets = [
        np.vstack([np.hstack(tiles[index : index + 2]), np.hstack(tiles[index + 2 : index + 4])])
        for index in range(0, len(tiles) - 3, 4)
    ]

    def measure_psnr(run_model: Callable[[dict], dict]) -> str:
        psnrs = []
        for target in targets:
            feed = {"input": np.float32(resize_image(target, 224, 224)[None, None, ..., 0] / 255)}
            error = run_model(feed)["output"].squeeze().clip(0, 1) - target[..., 0] / 255
            psnrs.append(-10 * np.log10(np.square(error).mean()))
        return f"{np.mean(psnrs):.2f}"

    print_header("espcn", "MACs, G", "PSNR dB", "Seconds")
    print_row("float", "", measure_psnr(Session(onnx.load(case.model))), "")
    for title, pass_options, settings in [
        ("8 bits", None, {}),
        ("`macs=0.333`", "macs=0.333", {}),
        ("`fir-iir-core`", None, {"target": "fir-iir-core"}),
    ]:
        result, seconds = compile_case(case, pass_options, **settings)
        psnr = measure_psnr(isp2npu.CompiledModel(result.model))
        print_row(title, f"{result.after.multiplications / 1e9:.2f}", psnr, f"{seconds:.0f}")


def measure_resnet(options: Namespace) -> None:
    """Print and plot the top-1 accuracy of ResNet-18 against its MACs, for each fitting method."""
    case = load_case("resnet18", options)
    assert case.labels is not None
    samples = case.read_scored_samples()
    labels, feeds = read_class_labels(case.labels, samples, IMAGENET_CLASS_COUNT), list(samples)

    def measure_point(pass_options: str | None, sample_count: int) -> list[float]:
        """Return GMACs, top-1 and seconds, from a cache file if there is one."""
        cache_path = options.output_directory / f"resnet18-{pass_options}.json"
        if not cache_path.exists():
            data = {"calib": options.data / "flickr/images", "samples": sample_count}
            result, seconds = compile_case(case, pass_options, min_snr=NO_MIN_SNR, **data)
            results = isp2npu.CompiledModel(result.model).run_samples(feeds)
            classes = [next(iter(outputs.values())).argmax() for outputs in results]
            top1 = 100 * np.mean(classes == labels)
            cache_path.write_text(json.dumps([result.after.multiplications / 1e9, top1, seconds]))
        return json.loads(cache_path.read_text())

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    print_header("ResNet-18", "MAC fraction", "MACs, G", "Top-1", "Seconds")
    for title, method_options, sample_count, fractions in [
        ("Plain SVD", "fit=weights,steps=0", 128, (0.5, 0.75)),
        ("Fitted on activations", "steps=0", 128, (0.33, 0.5, 0.75)),
        ("Fitted and refined", f"steps={options.steps}", 1000, (0.5,)),
        ("Not lowered", None, 128, (1,)),
    ]:
        points = []
        for fraction in fractions:
            pass_options = method_options and f"macs={fraction},{method_options}"
            gmacs, top1, seconds = measure_point(pass_options, sample_count)
            points.append((gmacs, top1))
            print_row(title, fraction, f"{gmacs:.2f}", f"{top1:.1f}", f"{seconds:.0f}")
        axes.plot(*zip(*points, strict=True), "o-", label=title)
    axes.set(xlabel="MACs, G", ylabel="Top-1 of the compiled ResNet-18, %")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(options.output_directory / "fir-iir.png", dpi=110)


def measure_cycles(options: Namespace) -> None:
    """Print Vela's cycle estimates for ResNet-18, with and without the pass."""
    case = load_case("resnet18", options)
    print_header("ResNet-18", "Cycles, unmodified", "Cycles, `macs=0.5`")
    for target in ("ethos-u85", "ethos-u55"):
        cells = []
        for pass_options in (None, "macs=0.5,steps=0"):
            result, _ = compile_case(case, pass_options, target=target, effort="fast")
            cells.append(f"{next(iter(result.vendor.values()))['cycles'] / 1e6:.1f} M")
        print_row(f"`{target}`", *cells)


def train_filter_networks(options: Namespace) -> tuple[Path, Path]:
    """Train a blur network with 17 x 17 kernels and a ten-layer denoiser; return their paths."""
    paths = find_images(options.data / "flickr/images")[:200]

    @cache
    def load_image(index: int) -> np.ndarray:
        return (read_image(paths[index]).transpose(2, 0, 1) / 255).astype(np.float32)

    def draw_crops(random: np.random.Generator) -> np.ndarray:
        origins = random.integers([len(paths), 230, 230], size=(4, 3))
        crops = [load_image(index)[:, y : y + 64, x : x + 64] for index, y, x in origins]
        return np.stack(crops).copy()

    def draw_blur_batch(random: np.random.Generator) -> Batch:
        crops = draw_crops(random)
        blurred = ndimage.gaussian_filter(crops, 5, mode="constant", axes=(2, 3))
        return torch.tensor(crops), torch.tensor(blurred), 1

    def draw_noisy_batch(random: np.random.Generator) -> Batch:
        crops = torch.tensor(draw_crops(random))
        return crops + 0.06 * torch.randn_like(crops), crops, 1

    blur_model = train_network(
        options.output_directory / "blur.onnx",
        lambda: build_conv_stack(3, 8, 3, kernel_size=17),
        draw_blur_batch,
        500,
        3e-4,
    )
    denoiser_model = train_network(
        options.output_directory / "deep.onnx",
        lambda: build_conv_stack(3, *[16] * 9, 3),
        draw_noisy_batch,
        500,
    )
    return blur_model, denoiser_model


def measure_line_buffers(options: Namespace) -> None:
    """Print the line-buffer size of networks with large receptive fields, on `fir-iir-core`."""
    blur_model, denoiser_model = train_filter_networks(options)
    images = options.data / "coco/images"
    print_header("Model", "Form", "Line-buffer bytes", "MACs, M", "SNR dB, compiled")
    for model, title, passes, size in [
        (blur_model, "`iir=false`", ["fir-iir:iir=false"], 256),
        (blur_model, "default", [], 256),
        (blur_model, "`snr=33,iir=false`", ["fir-iir:snr=33,iir=false"], 256),
        (blur_model, "`snr=33`", ["fir-iir:snr=33"], 256),
        (denoiser_model, "default", [], 256),
        (options.data / "onnx/sci_lowlight.onnx", "default", [], 512),
    ]:
        settings: dict[str, Any] = {"mean": 0, "std": 255, "size": size, "samples": 32}
        result = isp2npu.compile(
            model, "fir-iir-core", calib=images / "train", passes=passes, **settings
        )
        scores = isp2npu.verify(model, result.model, find_images(images / "val")[:24]).outputs
        total, phases = result.tables[TITLE][-1], ("before", "after")
        print_row(
            model.stem,
            title,
            " to ".join(f"{total[f'line-buffer bytes {phase}']:,}" for phase in phases),
            " to ".join(f"{total[f'multiplications {phase}'] / 1e6:.0f}" for phase in phases),
            f"{min(score.snr for score in scores):.1f}",
        )


PARTS = {
    "espcn": measure_espcn,
    "resnet": measure_resnet,
    "cycles": measure_cycles,
    "tall": measure_line_buffers,
}


def main() -> None:
    """Print the table of each requested part."""
    parser = create_parser(__doc__, [])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--steps", type=int, default=500, help="fine-tuning steps for ResNet-18")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
