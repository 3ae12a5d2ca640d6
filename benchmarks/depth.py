"""Table 1 of the depth paper on our data, and the depth passes on ordinary float networks."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from scipy import ndimage
from torch import nn

import isp2npu
from isp2npu.data.depth_dataset import DepthDataset, read_depth
from isp2npu.data.image_input import convert_channels, crop_centre, resize_image
from isp2npu.data.images import read_image
from isp2npu.evaluation.tasks.depth import MAX_RAW_VALUE, DepthErrors
from isp2npu.graph.session import Session
from isp2npu_models.depth.dataset import CompletionDataset
from isp2npu_models.depth.sensor_artifacts import simulate_artifacts
from small_networks import Batch, UNet, build_conv_stack, train_network
from suite import NO_MIN_SNR, create_parser, print_header, print_row

ENCODINGS: dict[str, dict[str, Any]] = {
    "One channel, float": {"encoding": "float"},
    "One channel, 8 bits": {"encoding": "linear"},
    "High and low byte": {"encoding": "split16"},
    "One tone map": {"channels": 1},
    "Four tone maps": {"channels": 4},
}
TEST_SETS = ("test", "pairs", "lidar")
DEPTH_RANGES = ("all", "0 to 1000", "2000 to 4000", "from 16000")
SIMULATIONS_PER_FRAME = 3
"""The number of raw frames simulated from each frame of a set that has no raw frames."""

type CompletionMethod = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Returns the completed depth, from the raw depth and the guide image."""


class Frame(NamedTuple):
    """One scored frame."""

    raw_depth: np.ndarray
    guide: np.ndarray
    ground_truth: np.ndarray


def open_dataset(directory: Path) -> DepthDataset:
    """Return the depth dataset in `directory`, or exit if there is none."""
    if (dataset := DepthDataset.from_directory(directory)) is None:
        sys.exit(f"{directory} is not a depth dataset.")
    return dataset


def load_frames(directory: Path) -> list[Frame]:
    """Read a test set. If it has no ground truth, simulate sensor artifacts on its frames."""
    dataset, random, frames = open_dataset(directory), np.random.default_rng(0), []
    for index, path in enumerate(dataset.frames):
        depth = read_depth(path)[..., 0]
        image = convert_channels(read_image(dataset.list_files("image")[index]), 1)
        guide = resize_image(image, *depth.shape)[..., 0]
        if "truth" in dataset.directories:
            ground_truth = read_depth(dataset.list_files("truth")[index])[..., 0]
            frames.append(Frame(depth, guide, ground_truth))
        else:
            frames += [
                Frame(simulate_artifacts(depth, random), guide, depth)
                for _ in range(SIMULATIONS_PER_FRAME)
            ]
    return frames


def score_method(complete: CompletionMethod, frames: list[Frame]) -> tuple[float, float, float]:
    """Return the MAE, PSNR and relative error of `complete` on `frames`."""
    errors = DepthErrors()
    for raw_depth, guide, ground_truth in frames:
        valid = (ground_truth > 0) & (ground_truth < MAX_RAW_VALUE)
        errors.add(ground_truth, complete(raw_depth, guide), valid)
    overall = errors.compute_scores()[0]
    return overall.mae, overall.psnr, overall.relative


def fill_nearest(raw_depth: np.ndarray, _guide: np.ndarray) -> np.ndarray:
    """Fill each hole with the nearest valid value."""
    return raw_depth[tuple(ndimage.distance_transform_edt(raw_depth == 0, return_indices=True)[1])]


def train_completer(options: Namespace, settings: dict, seed: int) -> CompletionMethod:
    """Train a completer unless its file exists, and compile it unless its encoding is float."""
    data = options.data / "depth/train"
    suffix = "-".join(map(str, [*settings.values(), seed, options.steps]))
    path = options.output_directory / f"depth-{suffix}.onnx"
    if not path.exists():
        isp2npu.train("depth", data, path, steps=options.steps, seed=seed, **settings)
    run_model: Callable[[dict], dict]
    if is_float := settings.get("encoding") == "float":
        run_model = Session(onnx.load(path))
    else:
        result = isp2npu.compile(path, "fir-iir-core", calib=data, samples=32, min_snr=NO_MIN_SNR)
        run_model = isp2npu.CompiledModel(result.model)

    def complete_depth(raw_depth: np.ndarray, guide: np.ndarray) -> np.ndarray:
        feed = {
            "depth": raw_depth[None, None].astype(np.float32 if is_float else np.uint16),
            "guide": guide[None, None].astype(np.float32),
        }
        return run_model(feed)["completed"][0, 0]

    return complete_depth


def compare_encodings(options: Namespace) -> None:
    """Print the errors of depth completion with each input encoding."""
    test_sets = [load_frames(options.data / "depth" / name) for name in TEST_SETS]
    print_header(
        "Method", "MAE, test", "PSNR, test", "Relative %, test", "MAE, pairs", "MAE, lidar"
    )

    def print_scores(title: str, methods: list[CompletionMethod]) -> None:
        scores = np.array(
            [[score_method(method, frames) for frames in test_sets] for method in methods]
        )
        columns = (*scores[:, 0].T, scores[:, 1, 0], scores[:, 2, 0])
        print_row(title, *map(_format_mean, columns))

    print_scores("Input, unprocessed", [lambda raw_depth, _: raw_depth])
    print_scores("Nearest valid sample", [fill_nearest])
    for title, settings in ENCODINGS.items():
        if not options.rows or title in options.rows:
            seeds = range(options.seeds)
            print_scores(title, [train_completer(options, settings, seed) for seed in seeds])


def _format_mean(values: np.ndarray) -> str:
    return f"{values.mean():.4g}" + (f" ± {values.std():.2g}" if len(values) > 1 else "")


def compare_passes(options: Namespace) -> None:
    """Print the relative error against float of two plain networks, under each depth pass."""
    data = options.data / "depth"
    dataset = CompletionDataset([data / "train/depth"], 0, 1.0)

    def draw_batch(random: np.random.Generator) -> Batch:
        batch = dataset.draw_batch(random, 8)
        raw_depth, ground_truth = (batch[key][..., :64, :64] / 1000 for key in ("depth", "truth"))
        return raw_depth, ground_truth, (ground_truth > 0) / ground_truth.clamp(min=0.3)

    paths = open_dataset(data / "train").frames
    depths = np.stack([crop_centre(read_depth(path), 352, 512)[None, ..., 0] for path in paths])
    valid_depths = (depths * (depths < MAX_RAW_VALUE) / 1000).astype(np.float32)
    defaults: dict[str, Any] = {"calib": data / "train/depth", "mean": 0, "std": 1000}
    variants: dict[str, dict[str, Any]] = {
        "Plain": {},
        "Plain, 65535 removed first": {"calib": valid_depths},
        "`split16`": {"passes": ["split16"]},
        "`depth-tonemap:channels=4,steps=0`": {"passes": ["depth-tonemap:channels=4,steps=0"]},
        "`depth-tonemap:channels=4`": {"passes": ["depth-tonemap:channels=4"]},
        "`int16x8-npu`": {"target": "int16x8-npu"},
    }
    networks: dict[str, Callable[[], nn.Module]] = {
        "u-net": UNet,
        "stack": lambda: build_conv_stack(1, 24, 24, 24, 24, 24, 1),
    }
    print_header("Network", "Compiled as", *DEPTH_RANGES, "Seconds")
    for name, create_network in networks.items():
        path = options.output_directory / f"{name}.onnx"
        model = train_network(path, create_network, draw_batch, 2000)
        for title, settings in variants.items():
            start_time = time.perf_counter()
            result = isp2npu.compile(model, **defaults | settings)
            seconds = time.perf_counter() - start_time
            scores = isp2npu.verify(model, result.model, data / "test/depth").depth
            by_range = {score.range: f"{score.relative:.2f}" for score in scores}
            print_row(name, title, *(by_range[key] for key in DEPTH_RANGES), f"{seconds:.0f}")


PARTS = {"table": compare_encodings, "ordinary": compare_passes}


def main() -> None:
    """Print the table of each requested part."""
    parser = create_parser(__doc__, [])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", nargs="+", choices=ENCODINGS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
