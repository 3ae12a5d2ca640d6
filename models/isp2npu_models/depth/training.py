"""`train depth`: the paper's network for depth completion, with any of its encodings."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from isp2npu.support.errors import InputError
from isp2npu.support.files import write_files
from isp2npu.support.typing import StrPath
from isp2npu.training import Training
from isp2npu_models.depth.completer import CompleterConfig, DepthCompleter
from isp2npu_models.depth.dataset import CompletionDataset
from isp2npu_models.depth.export import is_training_output, to_bytes, to_onnx
from isp2npu_models.training.command import TrainingRun
from isp2npu_models.training.loop import Phase, run_phases

_DEFAULT_STEPS = 6000
_FILTER_RATE = 0.004
_CURVE_RATE = 0.002
"""Peak learning rates. The curves change every input of the network, so theirs is lower."""


def compute_relative_mse(completed: Tensor, truth: Tensor) -> Tensor:
    """Return the mean squared relative error over the samples that `truth` has."""
    valid = truth > 0
    return ((completed - truth) / truth.clamp(min=1) * valid).square().sum() / valid.sum().clamp(
        min=1
    )


def train_depth(
    data: StrPath | Sequence[StrPath] | None,
    output: StrPath | None = None,
    *,
    generated: int = 0,
    depth_scale: float | None = None,
    **settings: Any,
) -> Training:
    """Train a depth completer.

    Args:
        data: Directories of depth frames or of scenes.
        output: The weights file. The model to compile is written beside it, as `.onnx`.
        generated: The number of synthetic scenes to add.
        depth_scale: The number of raw sensor values in one unit of the files.
        **settings: The other flags of the command, as keywords.
    """
    specified = {key: value for key, value in settings.items() if value is not None}
    run = TrainingRun.parse(
        {key: specified.pop(key) for key in TrainingRun.model_fields if key in specified}, "Options"
    )
    directories = [data] if isinstance(data, str | os.PathLike) else data or []
    dataset = CompletionDataset(list(map(Path, directories)), generated, depth_scale or 1.0)
    available = {"guide": dataset.has_part["image"], "confidence": dataset.has_part["confidence"]}
    design = CompleterConfig.parse(available | specified, "Options")
    if design.guide > available["guide"] or design.confidence > available["confidence"]:
        raise InputError(
            "Not every directory has `image` and `confidence` directories for those inputs."
        )
    paths = (
        [] if output is None else [Path(output).with_suffix(s) for s in (".safetensors", ".onnx")]
    )

    for path in paths:
        if path != Path(output or "") and path.is_file() and not is_training_output(path):
            raise InputError(
                f"Refusing to write over {path}, which train depth did not write. "
                "Move it, or choose another name for the output."
            )

    with run.start(paths, dataset.paths) as checkpoint:
        completer, get_validation_batch = (
            DepthCompleter(design).to(run.device),
            cache(dataset.get_validation_batches),
        )

        def compute_loss(batch: dict[str, Tensor]) -> Tensor:
            batch = {part: values.to(run.device) for part, values in batch.items()}
            guide = batch["image"] if design.guide else None
            confidence = batch["confidence"] if design.confidence else None
            completed = completer(batch["depth"], guide, confidence, batch["level"])
            # The square root has the same minimum, and limits the gradient of an outlier batch.
            return (compute_relative_mse(completed, batch["truth"]) + 1e-12).sqrt()

        phase = Phase(
            "completion",
            _DEFAULT_STEPS if run.steps is None else run.steps,
            [
                (completer.get_filter_parameters(), _FILTER_RATE),
                (completer.get_curve_parameters(), _CURVE_RATE),
            ],
            lambda random: compute_loss(dataset.draw_batch(random, run.batch)),
            lambda: compute_loss(get_validation_batch()).item(),
        )
        identity = (
            design,
            run.batch,
            depth_scale,
            dataset.names,
            map(Path.read_bytes, dataset.paths),
        )
        phases = list(map(vars, run_phases(completer, [phase], run.seed, checkpoint, identity)))
        metadata = {"seed": run.seed, "samples": len(dataset.names), "phases": phases}
        contents = to_bytes(completer.cpu(), metadata), to_onnx(completer).SerializeToString()
        write_files(dict(zip(paths, contents, strict=False)))
    description = f"a completion network with the {design.encoding} encoding"
    return Training(
        description,
        len(dataset.training_set),
        len(dataset.validation_set),
        phases,
        paths,
        completer,
    )
