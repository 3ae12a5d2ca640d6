"""`compile`: from a float model to a quantized, validated file."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from isp2npu.api.fallbacks import Candidate, run_with_fallbacks
from isp2npu.api.job import CompilationJob, resolve_job
from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.data.sources import Data
from isp2npu.evaluation.accuracy_check import run_accuracy_check
from isp2npu.evaluation.cost import Cost, compute_cost
from isp2npu.evaluation.layer_errors import compute_layer_errors
from isp2npu.evaluation.results import Verification
from isp2npu.graph import partition
from isp2npu.graph.load import load_graph
from isp2npu.graph.session import Session
from isp2npu.graph.source import ModelSource, get_input_specs
from isp2npu.pipeline.artifacts import record_artifacts, replace_outputs
from isp2npu.pipeline.base import Pass
from isp2npu.pipeline.calibration_data import CalibrationData, load_calibration_data
from isp2npu.pipeline.context import Context
from isp2npu.pipeline.export import export_model
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.runtime.isp import split_at_links
from isp2npu.runtime.manifest import build_manifest
from isp2npu.support import threads
from isp2npu.support.errors import InputError, LimitError
from isp2npu.support.files import check_destinations, write_files
from isp2npu.support.signals import unwind_on_termination
from isp2npu.support.typing import Feed, StrPath

_REPORT_SAMPLE_COUNT = 4
"""The number of validation samples behind the report's per-layer errors and images."""


@dataclass
class Compilation:
    """The result of `compile`: the compiled model, and everything that the summary shows."""

    model: onnx.ModelProto = field(repr=False)
    """The compiled model, in QDQ form."""
    target: str
    """The name of the target profile."""
    passes: list[str]
    """The names of the passes that ran, in order."""
    calibration_samples: int
    """The size of the calibration set."""
    accelerator_layers: int
    """The number of layers that run on the accelerator."""
    host: dict[str, str]
    """For each node that runs on the host, the reason, by node name."""
    before: Cost
    """The cost of the float model."""
    after: Cost
    """The cost of the compiled model."""
    check: Verification
    """The comparison with the float model on the validation set."""
    notes: list[str]
    warnings: list[str]
    isp_nodes: int = 0
    """The number of nodes that run on the ISP."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The metrics that passes report, by table title."""
    vendor: dict[str, Any] = field(default_factory=dict)
    """The estimates of the vendor's compiler, if the target has one and it is installed."""
    artifacts: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The files of emitters and of `--split`, by the suffix that replaces `.onnx`."""
    files: list[Path] = field(default_factory=list)
    """The paths of all files that were written."""
    seconds: float = 0.0
    """The wall-clock duration of the compilation."""

    @property
    def passed(self) -> bool:
        """Whether the accuracy check and every emitter's check passed."""
        return self.check.passed

    def save(self, path: StrPath) -> None:
        """Write the model to `path` and its artifacts beside it, replacing an earlier model's."""
        self._replace_outputs(Path(path), self.serialize_files(Path(path)))

    def serialize_files(self, path: Path) -> dict[Path, bytes]:
        """Return the content of the model at `path` and of its artifacts, by file path."""
        artifacts = {path.with_suffix(suffix): data for suffix, data in self.artifacts.items()}
        return {path: self.model.SerializeToString(), **artifacts}

    def write_files(self, contents: dict[Path, bytes]) -> None:
        """Write `contents` atomically, and add their paths to `files`."""
        write_files(contents)
        self.files += contents

    def _replace_outputs(
        self, path: Path, contents: dict[Path, bytes], input_paths: Sequence[Path] = ()
    ) -> None:
        self.warnings += replace_outputs(path, self.artifacts, contents, input_paths)
        self.files += contents

    def to_dict(self) -> dict[str, Any]:
        """Return what `compile --json` prints: `passed`, and all fields but the files' content."""
        values = {
            key: value for key, value in vars(self).items() if key not in ("model", "artifacts")
        }
        return values | {
            "passed": self.passed,
            "before": asdict(self.before),
            "after": asdict(self.after),
            "check": self.check.to_dict(),
            "files": [str(path) for path in self.files],
        }


@unwind_on_termination()
def compile(
    model: ModelSource,
    target: Target | StrPath | None = None,
    output: StrPath | None = None,
    *,
    calib: Data | None = None,
    passes: Sequence[str | Pass] | None = None,
    recipe: Recipe | StrPath | None = None,
    **settings: Any,
) -> Compilation:
    """Quantize a float ONNX model for an accelerator, and check it against the float model.

    A failed accuracy check raises no exception: the files are written, and `passed` is False.

    Args:
        model: The float model, as a path or a `ModelProto`.
        target: A profile, its name or its TOML file. The default is the recipe's.
        output: The path of the compiled model. By default it is not written.
        calib: The calibration samples. The default is the recipe's, or built-in photographs.
        passes: Pass instances or specifications, which are merged with the recipe's by name.
        recipe: The settings, as a `Recipe` or its TOML file.
        **settings: Any other field of `Recipe`. These override `recipe`.

    Raises:
        InputError: If an argument is invalid, or the model cannot be compiled for the target.
        PassError: If a pass crashes or leaves an invalid graph.
    """
    start_time = time.perf_counter()
    job = resolve_job(model, target, calib, passes, recipe, settings | {"output": output})
    # torch is slow to import, so invalid arguments are reported first.
    from isp2npu.executor import configure_torch

    with threads.limit_threads(job.recipe.threads), configure_torch(job.recipe.device):
        # Load.
        samples = load_calibration_data(
            get_input_specs(job.source),
            job.recipe,
            job.data,
            [entry.instance for entry in job.plan],
        )
        input_paths = [*job.input_paths, *samples.validation_set.files]
        check_destinations(job.output_paths, input_paths)
        graph = _load_float_graph(job, samples.calibration_set[0])
        context = _create_context(job, samples)
        float_cost = compute_cost(graph, context.input_shapes)

        # Canonicalize, run the user's passes, fold tables, legalize, partition and quantize.
        selected = run_with_fallbacks(Candidate(job.plan, graph, context), job.source, samples)
        compiled = CompiledModel(
            export_model(selected.graph, job.source, selected.context, selected.plan, job.data)
        )

        # Check and emit.
        reference = Session(job.source, job.label)
        check = run_accuracy_check(job.source, reference, compiled, samples)
        result = _summarize_compilation(selected, compiled, float_cost, check)
        compiled.emulator.attach_table_functions(selected.context.table_functions)
        _emit_artifacts(job, compiled, result)
        contents = _serialize_outputs(job, compiled, reference, samples, result)

    if job.recipe.output:
        result._replace_outputs(Path(job.recipe.output), contents, input_paths)
    else:
        result.write_files(contents)
    result.seconds = time.perf_counter() - start_time
    return result


def _load_float_graph(job: CompilationJob, example: Feed) -> gs.Graph:
    """Convert the float model to an editable graph, and check that onnxruntime can run it."""
    # Loading comes first, because it rejects a model that would be too large to run.
    try:
        graph = load_graph(job.source, example)
    except LimitError:
        raise
    except InputError:
        # If onnxruntime rejects the model too, its error is the more useful one.
        Session(job.source, job.label)(example)
        raise
    Session(job.source, job.label, optimize=False)(example)
    return graph


def _create_context(job: CompilationJob, samples: CalibrationData) -> Context:
    warnings = []
    if job.data is None:
        warnings.append(
            "Calibrated on built-in photographs. Representative images (--calib) are more accurate."
        )
    if samples.available_count == 1:
        warnings.append("There is only one sample, so the check runs on the calibration set.")
    return Context(
        target=job.target,
        recipe=job.recipe,
        samples=samples.calibration_set,
        scaling_is_assumed=samples.scaling_is_assumed,
        input_ranges=samples.input_ranges,
        sensors=dict(samples.reader.sensors),
        frames=samples.frames,
        model_properties=job.model_properties,
        warnings=warnings,
    )


def _summarize_compilation(
    selected: Candidate,
    compiled: CompiledModel,
    float_cost: Cost,
    check: Verification,
) -> Compilation:
    context = selected.context
    host_nodes = partition.filter_host_nodes(context.host)
    return Compilation(
        model=compiled.model,
        target=context.target.name,
        passes=[entry.name for entry in selected.plan],
        calibration_samples=len(context.samples),
        accelerator_layers=sum(len(segment.layers) for segment in compiled.emulator.segments),
        host=host_nodes,
        before=float_cost,
        after=compute_cost(compiled.graph, context.input_shapes, context.host),
        check=check,
        notes=context.notes,
        warnings=context.warnings,
        isp_nodes=len(context.host) - len(host_nodes),
        tables=context.tables,
    )


def _emit_artifacts(job: CompilationJob, compiled: CompiledModel, result: Compilation) -> None:
    """Add the outputs of `--split` and of the emitters to `result`, and record their digests."""
    if job.recipe.split:
        result.artifacts |= split_at_links(compiled)
    for emitter in job.emitters:
        emission = emitter.emit(compiled.emulator, compiled.example_feed)
        result.artifacts |= emission.files
        result.vendor |= emission.figures
        result.warnings += emission.warnings
        result.check.failures += emission.failures
    record_artifacts(result.model, result.artifacts)


def _serialize_outputs(
    job: CompilationJob,
    compiled: CompiledModel,
    reference: Session,
    samples: CalibrationData,
    result: Compilation,
) -> dict[Path, bytes]:
    """Return the content of the model, its artifacts, the manifest and the report, as requested."""
    recipe = job.recipe
    contents = result.serialize_files(Path(recipe.output)) if recipe.output else {}
    if recipe.manifest:
        contents[Path(recipe.manifest)] = json.dumps(build_manifest(compiled), indent=2).encode()
    if recipe.report:
        from isp2npu.report import render_report  # matplotlib is slow to import.

        feeds, check = list(samples.validation_set)[:_REPORT_SAMPLE_COUNT], result.check
        if check.outputs and not check.layers:
            check.layers = compute_layer_errors(job.source, compiled, feeds)
        contents[Path(recipe.report)] = render_report(
            reference, compiled, check, feeds, result.warnings
        )
    return contents
