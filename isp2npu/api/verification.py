"""`verify`: compares a compiled model with the unmodified float model on onnxruntime."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from isp2npu.api.job import filter_paths
from isp2npu.config.bounds import Bounds
from isp2npu.data.depth_dataset import DepthDataset
from isp2npu.data.noise import add_noise
from isp2npu.data.reader import SampleReader
from isp2npu.data.samples import Samples
from isp2npu.data.sensor import Offer
from isp2npu.data.sources import Data
from isp2npu.evaluation.comparison import Comparison
from isp2npu.evaluation.detection.decoders import Decoder
from isp2npu.evaluation.interface import describe_interface_change
from isp2npu.evaluation.layer_errors import compute_layer_errors
from isp2npu.evaluation.results import Verification
from isp2npu.evaluation.tasks.selection import choose_evaluators
from isp2npu.evaluation.verdict import LABELLED_BOUNDS, describe_unapplied_bound
from isp2npu.graph.session import Session
from isp2npu.graph.source import ModelSource, get_model_label, list_model_files, read_float_model
from isp2npu.runtime.compiled_model import CompiledModel, Engine
from isp2npu.support import progress
from isp2npu.support.errors import InputError
from isp2npu.support.files import check_destinations, write_files
from isp2npu.support.threads import limit_threads
from isp2npu.support.typing import Feed, StrPath

_PHOTO_SAMPLE_COUNT = 32
"""The number of samples that are generated from the built-in photographs without `data`."""
_PHOTO_SEED_OFFSET = 1000
"""Added to the seed of `compile`, so that those samples differ from its calibration set."""
_LAYER_SAMPLE_COUNT = 4
"""The number of samples behind the per-layer errors, each of which keeps every activation."""
_RUNTIME_SAMPLE_COUNT = 8
"""The number of samples that run on both onnxruntime and the emulator."""


def verify(
    model: ModelSource,
    compiled: ModelSource,
    data: Data | None = None,
    labels: Any = None,
    *,
    engine: Engine = "emulator",
    min_snr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    max_top1_drop: float | None = None,
    max_map_drop: float | None = None,
    min_iou: float | None = None,
    max_detection_loss: float | None = None,
    max_depth_error: float | None = None,
    max_runtime_noise: float | None = None,
    decoder: str | Decoder | None = None,
    noise: float | None = None,
    report: StrPath | None = None,
    threads: int | None = None,
    **preprocessing: Any,
) -> Verification:
    """Evaluate a compiled model against its float model, and check the accuracy bounds.

    A bound that is None takes the value that was passed to `compile`, or else the default for the
    model's task. A violated bound raises no exception: `passed` is False in the result.

    Args:
        model: The float model, as a path or a `ModelProto`.
        compiled: The model that was compiled from it.
        data: The samples. The default is built-in photographs.
        labels: Class labels, bounding boxes or ground-truth depth for `data`.
        engine: What runs `compiled`: "emulator" or "onnxruntime".
        min_snr: The minimum SNR of each output, in dB. 0 disables the default bounds.
        min_agreement: The minimum top-1 agreement with the float model, in percent.
        max_kl: The maximum mean KL divergence of a classifier from the float model.
        max_top1_drop: The maximum loss of top-1 accuracy on `labels`, in percentage points.
        max_map_drop: The maximum loss of mAP, in percentage points.
        min_iou: The minimum IoU of masks and class maps with the float model's, in percent.
        max_detection_loss: The maximum of missed and spurious detections, in percent.
        max_depth_error: The maximum mean relative depth error, in percent.
        max_runtime_noise: The maximum difference between onnxruntime and the emulator, in dB
            relative to the quantization noise.
        decoder: The decoder of a detection head. By default it is detected.
        noise: The variance of noise to add to camera frames. The float model gets clean frames.
        report: The path of an HTML report to write.
        threads: The thread count. The default is one for each core.
        **preprocessing: Overrides of the preprocessing that `compile` recorded, such as `mean`.

    Raises:
        InputError: If the models do not belong together, the data or the labels are invalid, or a
            bound among the arguments applies to no output.
    """
    explicit_bounds = Bounds.parse(
        {
            "min_snr": min_snr,
            "min_agreement": min_agreement,
            "min_iou": min_iou,
            "max_kl": max_kl,
            "max_top1_drop": max_top1_drop,
            "max_map_drop": max_map_drop,
            "max_detection_loss": max_detection_loss,
            "max_depth_error": max_depth_error,
            "max_runtime_noise": max_runtime_noise,
        },
        "Options",
    ).model_dump(exclude_none=True)
    with limit_threads(threads):
        source, compiled_model = _load_models(model, compiled)
        assumes_normalization = compiled_model.metadata.scaling_is_assumed and labels is None
        reader = compiled_model.create_reader(assumes_normalization, **preprocessing)
        has_normalization = reader.preprocessing.has_normalization
        if data is None and (
            labels is not None or not (has_normalization or assumes_normalization)
        ):
            raise InputError("Specify the samples to verify on with --data.")
        samples, offers = _load_samples(reader, data, compiled_model.metadata.recipe.seed)
        if report is not None:
            model_files = [*list_model_files(model), *list_model_files(compiled)]
            check_destinations(
                [Path(report)], [*model_files, *filter_paths(data, labels), *samples.files]
            )
        ground_truth = _find_ground_truth_depth(data)
        labels = ground_truth if labels is None else labels

        reference = Session(source, get_model_label(model))
        create_evaluators = partial(
            choose_evaluators,
            compiled=compiled_model,
            reader=reader,
            samples=samples,
            offers=offers,
            labels=labels,
            decoder=decoder,
        )
        first_feeds = list(samples.select(range(min(len(samples), _RUNTIME_SAMPLE_COUNT))))
        comparison = Comparison(
            source,
            reference,
            compiled_model,
            first_feeds[0],
            create_evaluators,
            engine,
            _RUNTIME_SAMPLE_COUNT,
        )
        rng = np.random.default_rng(0)
        comparison.add(
            progress.track(samples, "verify", len(samples)),
            (lambda feed: add_camera_noise(feed, compiled_model, noise, rng)) if noise else None,
        )
        result = _check_bounds(
            comparison, compiled_model.bounds, explicit_bounds, has_labels=labels is not None
        )
        result.layers = compute_layer_errors(
            source, compiled_model, first_feeds[:_LAYER_SAMPLE_COUNT]
        )

    if data is None:
        result.warnings.append("Without --data, these metrics are for the built-in photographs.")
    if assumes_normalization and samples.are_images and not has_normalization:
        result.warnings.append(
            "The images were normalized in turn with ImageNet's mean and std, to 0..1 and to "
            "-1..1. Add --mean and --std to measure with the model's actual normalization."
        )
    if report is not None:
        from isp2npu.report import render_report  # matplotlib is slow to import.

        write_files({Path(report): render_report(reference, compiled_model, result, first_feeds)})
    return result


def add_camera_noise(
    feed: Feed, compiled: CompiledModel, variance: float, random: np.random.Generator
) -> Feed:
    """Return `feed` with noise of `variance` added to each camera input of `compiled`.

    Raises:
        InputError: If `variance` is negative, or `compiled` has no camera input.
    """
    sensors = compiled.metadata.sensors
    cameras = {name: sensor for name, sensor in sensors.items() if sensor.kind == "camera"}
    if not cameras or variance < 0:
        raise InputError(
            "--noise is a variance of 0 or more, and requires a model compiled with visionisp."
        )
    return feed | {
        name: add_noise(feed[name], variance, camera.max_value, random)
        for name, camera in cameras.items()
    }


def _load_models(
    model: ModelSource, compiled: ModelSource
) -> tuple[onnx.ModelProto, CompiledModel]:
    """Read the float and the compiled model, and check that their interfaces match."""
    source, compiled_model = read_float_model(model), CompiledModel(compiled)
    if change := describe_interface_change(source, compiled_model):
        raise InputError(
            f"{compiled_model.label} was not compiled from {get_model_label(model)}: {change}."
        )
    return source, compiled_model


def _load_samples(
    reader: SampleReader, data: Data | None, compile_seed: int
) -> tuple[Samples, list[Offer]]:
    """Return the samples of `data` or of the built-in photographs, and each input's description."""
    sources = None if data is None else reader.find_sources(data)
    samples = (
        reader.load_samples(sources)
        if sources
        else reader.generate_photo_samples(_PHOTO_SAMPLE_COUNT, compile_seed + _PHOTO_SEED_OFFSET)
    )
    return samples, reader.describe_inputs(sources)


def _find_ground_truth_depth(data: Data | None) -> Path | None:
    """Return the `truth` directory, if `data` is a depth dataset that has one."""
    paths = filter_paths(data)
    dataset = DepthDataset.from_directory(paths[0]) if paths else None
    return dataset.directories.get("truth") if dataset else None


def _check_bounds(
    comparison: Comparison,
    recorded_bounds: Bounds,
    explicit_bounds: dict[str, float],
    *,
    has_labels: bool,
) -> Verification:
    """Finish `comparison` under the bounds that `compile` recorded, and the caller's overrides."""
    disabled_bounds = dict.fromkeys(() if has_labels else LABELLED_BOUNDS)
    verdict = comparison.finish(
        recorded_bounds.model_copy(update=disabled_bounds | explicit_bounds)
    )
    for key in verdict.list_unapplied_keys():
        if key in explicit_bounds and verdict.result.passed:
            raise InputError(describe_unapplied_bound(key))
    return verdict.result
