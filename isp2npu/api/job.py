"""Resolves and validates the arguments of `compile`, before any slow work starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from isp2npu.backend import Emitter
from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.data.sources import Data
from isp2npu.graph.source import ModelSource, get_model_label, list_model_files, read_float_model
from isp2npu.metadata import RAW_INPUTS
from isp2npu.pipeline import scheduler
from isp2npu.pipeline.base import Pass
from isp2npu.pipeline.pass_specs import NamedPass, list_pass_files, merge_passes
from isp2npu.support import plugins
from isp2npu.support.files import check_destinations
from isp2npu.support.typing import StrPath


@dataclass(frozen=True)
class CompilationJob:
    """The resolved arguments of one call to `compile`."""

    source: onnx.ModelProto
    """The float model, which is never modified."""
    label: str
    """The name of the model in messages."""
    model_properties: dict[str, str]
    """The `metadata_props` of `source`."""
    target: Target
    recipe: Recipe
    data: Data | None
    """The source of the calibration samples, or None for the built-in photographs."""
    plan: list[NamedPass]
    emitters: list[Emitter]
    input_paths: list[Path]
    """The paths that the arguments name as inputs, which must not be overwritten."""
    output_paths: list[Path]
    """The model, manifest, report and dump files. The names of artifacts are not known yet."""


def resolve_job(
    model: ModelSource,
    target: Target | StrPath | None,
    calib: Data | None,
    passes: Sequence[str | Pass] | None,
    recipe: Recipe | StrPath | None,
    settings: Mapping[str, Any],
) -> CompilationJob:
    """Read the recipe, the profile and the model, schedule the passes, and create the emitters.

    The arguments are those of `compile`, with its `output` among `settings`.

    Raises:
        InputError: If an argument is invalid, or an output would overwrite an input.
    """
    merged_recipe = merge_recipe(recipe, settings)
    profile = Target.load(merged_recipe.target if target is None else target)
    data = merged_recipe.calib if calib is None else calib
    pass_specs = merge_passes(
        merged_recipe.passes, [passes] if isinstance(passes, str | Pass) else passes or ()
    )
    source = read_float_model(model)
    model_properties = {entry.key: entry.value for entry in source.metadata_props}
    if RAW_INPUTS in model_properties and not merged_recipe.has_normalization:
        merged_recipe = merge_recipe(merged_recipe, {"mean": 0, "std": 1})
    plan = scheduler.schedule_passes(
        scheduler.add_required_passes(pass_specs, profile, model_properties)
    )
    input_paths = [
        *list_model_files(model),
        *filter_paths(recipe, target, data, merged_recipe.target),
        *list_pass_files(pass_specs, plan),
    ]
    output_paths = _list_output_paths(merged_recipe, plan)
    check_destinations(output_paths, input_paths)
    return CompilationJob(
        source=source,
        label=get_model_label(model),
        model_properties=model_properties,
        target=profile,
        recipe=merged_recipe,
        data=data,
        plan=plan,
        emitters=[
            plugins.load_plugin("emitters", name)(profile, options)
            for name, options in profile.emit.items()
        ],
        input_paths=input_paths,
        output_paths=output_paths,
    )


def merge_recipe(recipe: Recipe | StrPath | None, settings: Mapping[str, Any]) -> Recipe:
    """Return `recipe` (an instance, a file or the defaults) overridden by non-None `settings`."""
    if recipe is not None and not isinstance(recipe, Recipe):
        recipe = Recipe.load(recipe)
    overrides = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in settings.items()
        if value is not None
    }
    return Recipe.parse((recipe.model_dump() if recipe else {}) | overrides, "Options")


def filter_paths(*arguments: Any) -> list[Path]:
    """Return those of `arguments` that are strings or paths, rather than in-memory objects."""
    return [Path(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def _list_output_paths(recipe: Recipe, plan: Sequence[NamedPass]) -> list[Path]:
    paths = [Path(path) for path in (recipe.output, recipe.manifest, recipe.report) if path]
    return paths + scheduler.get_dump_paths(plan, recipe.dump)
