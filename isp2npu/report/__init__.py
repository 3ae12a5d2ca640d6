"""The self-contained HTML page that `--report` writes."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from isp2npu.evaluation.results import Verification
from isp2npu.graph.partition import filter_host_nodes
from isp2npu.graph.session import Session
from isp2npu.report import plots
from isp2npu.report.advice import get_layer_advice
from isp2npu.report.stages import summarize_stages
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support.formatting import format_value
from isp2npu.support.typing import Feed


def render_report(
    reference: Session,
    compiled: CompiledModel,
    result: Verification,
    feeds: Sequence[Feed],
    warnings: Sequence[str] = (),
) -> bytes:
    """Render the report. Every name that comes from the model is HTML-escaped.

    Args:
        reference: A session of the float model.
        compiled: The compiled model.
        result: Its comparison with the float model.
        feeds: Inputs of the compiled model, for the plots of frames and depth maps.
        warnings: Warnings to show before those of `result`.

    Returns:
        The page, encoded as UTF-8.
    """
    metadata = compiled.metadata
    page = _load_template().render(
        title=compiled.model.graph.name,
        target=metadata.profile.name,
        result=result,
        warnings=[*warnings, *result.warnings],
        metric_tables=_build_metric_tables(result),
        stages=summarize_stages(compiled),
        host_nodes=_group_host_nodes(compiled),
        pass_tables=metadata.tables,
        layer_advice=[
            (layer, get_layer_advice(layer, compiled))
            for layer in result.worst_layers()
            if layer.added > 0
        ],
        recipe=metadata.recipe.model_dump(mode="json", exclude_defaults=True),
        **_render_plots(reference, compiled, result, feeds),
    )
    return page.encode()


def _load_template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "formatted": format_value,
        "base64": lambda data: b64encode(data).decode(),
    }
    return environment.from_string(files(__name__).joinpath("page.html").read_text("utf-8"))


def _build_metric_tables(result: Verification) -> list[list[dict[str, Any]]]:
    """Return the rows of each non-empty table of metrics."""
    tables: list[Sequence[Any]] = [
        result.list_tightest_bounds(),
        result.outputs,
        result.quantities,
        result.thresholds,
        [result.detection] if result.detection else [],
        result.depth,
    ]
    return [[asdict(row) for row in rows] for rows in tables if rows]


def _group_host_nodes(compiled: CompiledModel) -> dict[str, list[str]]:
    """Return the names of the host nodes, by the reason that they run on the host."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in filter_host_nodes(compiled.metadata.host).items():
        names_by_reason.setdefault(reason, []).append(name)
    return names_by_reason


def _render_plots(
    reference: Session, compiled: CompiledModel, result: Verification, feeds: Sequence[Feed]
) -> dict[str, bytes | None]:
    """Return each plot as PNG by its template variable, or None if it does not apply."""
    layer_plot = depth_plot = None
    if result.layers:
        layer_plot = plots.plot_layer_errors(result.layers, result.worst_layers())
    if result.depth:
        depth_plot = plots.plot_depth(reference, compiled, feeds[0], result.depth[0].output)
    return {
        "layer_plot": layer_plot,
        "tone_curve_plot": plots.plot_tone_curves(compiled),
        "frame_plot": plots.plot_frames(compiled, feeds),
        "depth_plot": depth_plot,
    }
