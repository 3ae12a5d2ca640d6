"""`train visionisp`: training a front end, and optionally its backbone, on the user's images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.data.reader import SampleReader
from isp2npu.data.sensor import Sensor
from isp2npu.data.sources import Data
from isp2npu.executor import to_array
from isp2npu.graph import edit
from isp2npu.graph.load import load_graph
from isp2npu.graph.source import ModelSource, get_input_specs, list_model_files, read_float_model
from isp2npu.pipeline import scheduler
from isp2npu.pipeline.base import Context
from isp2npu.pipeline.pass_specs import resolve_pass
from isp2npu.support.errors import InputError
from isp2npu.support.files import write_files
from isp2npu.support.typing import StrPath
from isp2npu.training import Training
from isp2npu_models.training.command import TrainingRun
from isp2npu_models.training.loop import Phase, run_phases
from isp2npu_models.visionisp.camera import create_camera_sensor, select_camera_input
from isp2npu_models.visionisp.dataset import Batch, CameraDataset
from isp2npu_models.visionisp.front_end import FrontEnd
from isp2npu_models.visionisp.objectives import Loss, Objectives
from isp2npu_models.visionisp.options import Options
from isp2npu_models.visionisp.store import DENOISER_PREFIX, StoredFrontEnd, load_front_end

_DEFAULT_STEPS = 600
_PIXEL_CROP_SIDE = 48
"""The side, after the scaler, of the crops for pixel losses. Smaller is faster, but noisier."""
_PIXEL_STEP_RATIO = 8
"""Steps on the pixel loss for each step through the backbone, which costs far more."""


def train_visionisp(
    model: ModelSource,
    data: Data,
    output: StrPath | None = None,
    *,
    front_end: str | Options = "visionisp",
    finetune: bool = False,
    clean: Data | None = None,
    objective: Literal["features", "psnr"] = "features",
    fresh: bool = False,
    loss: Loss | None = None,
    labels: Sequence[Any] | None = None,
    **settings: Any,
) -> Training:
    """Train a front end for the float `model` on `data`.

    Args:
        model: The backbone.
        data: The training images.
        output: The weights file to write.
        front_end: The configuration, as for `--pass`.
        finetune: Whether to fine-tune the backbone too.
        clean: Clean versions of noisy `data`, matched by name.
        objective: The denoiser's loss.
        fresh: Whether to ignore shipped weights as a starting point.
        loss: `loss(outputs, labels)`, which is added to the distillation loss.
        labels: One entry per sample, in sorted order. With labels, images are resized as
            `compile` does, and are not augmented.
        **settings: The other flags of the command, as keywords.
    """
    specified = {key: value for key, value in settings.items() if value is not None}
    run = TrainingRun.parse(
        {key: specified.pop(key) for key in TrainingRun.model_fields if key in specified}, "Options"
    )
    preprocessing, options = Preprocessing.parse(specified, "Options"), _parse_options(front_end)
    if clean is not None:
        options = replace(options, denoise=True)
    source = read_float_model(model)
    reader = SampleReader(get_input_specs(source), preprocessing)
    sources = reader.find_sources(data)
    offer = select_camera_input(reader.describe_inputs(sources), options.input)
    initial = load_front_end(options, len(offer.deep) == 1)
    design, name = initial.design, offer.spec.name
    if not (design.denoise or design.has_trained_link or finetune):
        raise InputError(f"{design.spec} has nothing to train, unless you add --finetune.")
    if design.denoise and not design.noise and clean is None:
        raise InputError(
            "The denoiser needs a noise variance, such as noise=0.06, or pairs with --clean."
        )
    sensor = create_camera_sensor(offer, options, design)
    reader = SampleReader(reader.specs, preprocessing, sensors={name: sensor})
    pairs = None if clean is None else reader.find_sources(clean)
    dataset = CameraDataset(reader, sources, pairs, labels is not None, design.noise, run.seed)
    if labels is not None and (loss is None or len(labels) != len(dataset.samples)):
        raise InputError(
            f"Labels need a loss, and one entry for each of {len(dataset.samples)} samples."
        )

    paths = [] if output is None else [Path(output)]
    input_paths = [
        *list_model_files(model),
        *dataset.samples.files,
        *filter(None, [options.weights]),
    ]
    with run.start(paths, input_paths) as checkpoint:
        graph = _load_backbone(source, dataset, name, sensor)
        module = FrontEnd(design)
        initial_weights = {} if fresh else initial.front_end
        module.load_state_dict(
            {key: torch.tensor(v) for key, v in initial_weights.items()}, strict=False
        )
        objectives = Objectives(module, graph, (name, sensor), finetune, run.device)
        compute_task_loss = partial(objectives.compute_task_loss, loss=loss, labels=labels)
        phases = _plan_phases(
            objectives,
            dataset,
            run,
            compute_task_loss,
            objective,
            initial_weights,
            loss is not None,
        )
        inputs = source.SerializeToString(), dataset.samples, labels, initial_weights
        identity = inputs, design, preprocessing, sensor, run.batch, finetune, objective, loss
        results = run_phases(objectives, phases, run.seed, checkpoint, identity)
        metadata: dict[str, Any] = {
            "seed": run.seed,
            "samples": len(dataset.samples),
            "phases": list(map(vars, results)),
        }
        contents = dict.fromkeys(paths, _collect_weights(objectives, metadata).to_bytes())
        write_files(contents)
    return Training(
        design.spec,
        len(dataset.training_set),
        len(dataset.validation_set),
        metadata["phases"],
        paths,
        module,
    )


def _load_backbone(
    source: onnx.ModelProto, dataset: CameraDataset, name: str, sensor: Sensor
) -> gs.Graph:
    """Return the canonical graph of `source`, with a float32 input `name`."""
    example = dataset.get_validation_batches(1)[0]
    frames = np.moveaxis(example.clean.numpy(), 1, sensor.channel_axis).astype(sensor.dtype)
    feed = example.other_inputs | {name: sensor.to_model(frames)}
    graph = load_graph(source, feed)
    next(tensor for tensor in graph.inputs if tensor.name == name).dtype = np.dtype(np.float32)
    context = Context(
        Target(name="any"), Recipe(), [feed | {name: np.asarray(feed[name], np.float32)}]
    )
    scheduler.run_passes(
        scheduler.schedule_passes((), scheduler.MANDATORY_PASSES[:2]), graph, context
    )
    return graph


def _parse_options(front_end: str | Options) -> Options:
    instance = resolve_pass(front_end).instance if isinstance(front_end, str) else front_end
    if not isinstance(instance, Options):
        raise InputError(f"train visionisp takes --pass visionisp:key=value,..., not {front_end}.")
    return Options(**vars(instance))


def _plan_phases(
    objectives: Objectives,
    dataset: CameraDataset,
    run: TrainingRun,
    compute_task_loss: Callable[[Batch], Tensor],
    objective: str,
    initial_weights: dict[str, Any],
    has_user_loss: bool,
) -> list[Phase]:
    """Return the phases in order. Blocks without initial weights start on a pixel loss."""
    steps = _DEFAULT_STEPS if run.steps is None else run.steps
    module, get_validation_batches = (
        objectives.front_end,
        cache(lambda: dataset.get_validation_batches(run.batch)),
    )
    parameters = dict(module.named_parameters())
    denoiser = [p for key, p in parameters.items() if key.startswith(DENOISER_PREFIX)]
    link = [p for key, p in parameters.items() if not key.startswith(DENOISER_PREFIX)]
    link, backbone = link * module.design.has_trained_link, list(objectives.backbone.parameters())
    side = round(_PIXEL_CROP_SIDE * (1 if module.design.restore else module.design.scale))

    def make_phase(
        name: str,
        count: int,
        rates: list[tuple[Sequence[nn.Parameter], float]],
        loss: Callable[[Batch], Tensor],
        crop: tuple[int, int] | None = None,
    ) -> Phase:
        return Phase(
            name,
            count,
            rates,
            lambda random: loss(dataset.draw_batch(random, run.batch, crop)),
            lambda: float(np.mean([loss(batch).item() for batch in get_validation_batches()])),
        )

    crop = min(side, dataset.size[0]), min(side, dataset.size[1])
    is_denoiser = [
        key.startswith(DENOISER_PREFIX) for key in parameters.keys() - initial_weights.keys()
    ]
    has_new_denoiser, has_new_link = any(is_denoiser), not all(is_denoiser)
    # A link with many bits starts nearly lossless, so it needs a low learning rate.
    pixel_rate = (
        0.01
        if module.design.restore
        else min(0.16 / (1 << (module.design.bits << module.design.packed)), 0.01)
    )
    feature_rate = 0.001 if has_user_loss else pixel_rate / 10
    on_features = objective == "features"
    denoiser_steps = steps // 3 * (has_new_denoiser or not on_features)
    link_steps = steps * _PIXEL_STEP_RATIO * has_new_link
    return [
        make_phase(
            "denoiser on pixels",
            denoiser_steps,
            [(denoiser, 0.1)],
            objectives.compute_denoiser_pixel_loss,
            crop,
        ),
        make_phase(
            "denoiser",
            steps // 6 * on_features,
            [(denoiser, 0.06)],
            objectives.compute_denoiser_feature_loss,
        ),
        make_phase(
            "link on pixels",
            link_steps,
            [(link, pixel_rate)],
            objectives.compute_link_pixel_loss,
            crop,
        ),
        make_phase(
            "link", steps // (4 if backbone else 1), [(link, feature_rate)], compute_task_loss
        ),
        make_phase(
            "backbone",
            (steps - steps // 4) * bool(backbone),
            [(link, feature_rate / 2), (backbone, 0.002)],
            compute_task_loss,
        ),
    ]


def _collect_weights(objectives: Objectives, metadata: dict[str, Any]) -> StoredFrontEnd:
    """Return the front end's weights and the backbone's nonzero updates."""
    changes, fingerprints = {}, {}
    for node, index, values in objectives.backbone.get_tuned_values():
        original, key = edit.get_constant_input(node, index), f"{index}/{node.outputs[0].name}"
        assert original is not None
        if (values != original).any():
            changes[key], fingerprints[key] = values - original, float(np.linalg.norm(original))
    front_end = objectives.front_end
    weights = {key: to_array(value) for key, value in front_end.state_dict().items()}
    return StoredFrontEnd(front_end.design, weights, changes, fingerprints, metadata)
