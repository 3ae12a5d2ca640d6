"""The report's plots, as PNG. Names from the model appear only in tables, never in a plot."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from isp2npu.evaluation.layer_errors import LayerError
from isp2npu.evaluation.tasks.depth import is_map
from isp2npu.graph import edit
from isp2npu.graph.partition import ISP
from isp2npu.graph.session import Session
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support.typing import Array, Feed

_WIDTH_INCHES = 10
_FRAME_COUNT = 3
_MAX_IMAGE_SIZE = 640
"""Larger images are subsampled, which keeps the page small."""
_MAX_PLOTTED_SNR = 80
"""In dB. Higher values are clamped, so that an exact layer does not compress the axis."""
_MIN_TABLE_LENGTH = 256
"""A Gather from a shorter constant is not plotted as a lookup table."""
_MAX_LINEAR_AXIS_LENGTH = 4096
"""Longer lookup tables are plotted on a logarithmic axis."""

type _Panel = tuple[str, Array, dict[str, Any]]
"""A title, an image, and keyword arguments for `imshow`."""


def plot_layer_errors(layers: Sequence[LayerError], worst_layers: Sequence[LayerError]) -> bytes:
    """Plot the SNR of each of `layers`, and number those of `worst_layers` that add noise."""
    figure = _create_figure(3)
    axes = figure.subplots()
    axes.plot([min(layer.snr, _MAX_PLOTTED_SNR) for layer in layers], ".-")
    for rank, layer in enumerate((layer for layer in worst_layers if layer.added > 0), 1):
        point = layers.index(layer), min(layer.snr, _MAX_PLOTTED_SNR)
        axes.plot(*point, "o", color="tab:red")
        axes.annotate(str(rank), point, xytext=(4, 6), textcoords="offset points")
    axes.set(xlabel="Layers, in execution order", ylabel="SNR against float, dB")
    axes.grid(alpha=0.3)
    return _encode_png(figure)


def plot_tone_curves(compiled: CompiledModel) -> bytes | None:
    """Plot the ISP's lookup tables and their inverses on the host; None if there are none."""
    tables_by_title = _collect_lookup_tables(compiled)
    if not (tables_by_title and (compiled.metadata.sensors or compiled.metadata.depth_outputs)):
        return None
    figure = _create_figure(3.2)
    (all_axes,) = figure.subplots(1, len(tables_by_title), squeeze=False)
    for axes, (title, tables) in zip(all_axes, tables_by_title.items(), strict=True):
        for table in tables:
            axes.plot(table)
        axes.set(title=title, xlabel="Input value", ylabel="Output value")
        if max(map(len, tables)) > _MAX_LINEAR_AXIS_LENGTH:
            axes.set_xscale("log")
            axes.set_xlim(left=64)
        axes.grid(alpha=0.3)
    return _encode_png(figure)


def plot_frames(compiled: CompiledModel, feeds: Sequence[Feed]) -> bytes | None:
    """Plot the first camera frames above their link tensors; None if there is no camera."""
    metadata = compiled.metadata
    cameras = [name for name, sensor in metadata.sensors.items() if sensor.kind == "camera"]
    if not cameras:
        return None
    input_name, link_name, feeds = cameras[0], next(iter(metadata.links)), feeds[:_FRAME_COUNT]
    sensor = metadata.sensors[input_name]
    figure = _create_figure(6.4)
    for column, feed in zip(figure.subplots(2, len(feeds), squeeze=False).T, feeds, strict=True):
        link_values = compiled.emulator.run(compiled.quantize_inputs(feed), [link_name])[link_name]
        images = {
            "Frame": feed[input_name] / sensor.max_value,
            "Link": link_values / ((1 << metadata.links[link_name]) - 1),
        }
        for axes, (title, values) in zip(column, images.items(), strict=True):
            pixels = np.moveaxis(values, sensor.channel_axis, -1)[0]
            axes.imshow(
                _subsample_image(pixels), cmap="gray", vmin=0, vmax=1, interpolation="nearest"
            )
            axes.set_title(f"{title}, {pixels.shape[1]} x {pixels.shape[0]}")
            axes.axis("off")
    return _encode_png(figure)


def plot_depth(
    reference: Session, compiled: CompiledModel, feed: Feed, output_name: str | None = None
) -> bytes:
    """Plot the depth input, the compiled output, and its difference from the float output.

    Args:
        reference: A session of the float model.
        compiled: The compiled model.
        feed: One sample of the compiled model's inputs.
        output_name: The output to plot. The default is the first single-channel image.
    """
    compiled_outputs = compiled(feed)
    float_outputs = reference(compiled.create_reader().to_model_feed(feed))
    map_names = (name for name, values in compiled_outputs.items() if is_map(values.shape))
    output_name = output_name or next(map_names)
    gain, offset = compiled.metadata.depth_outputs.get(output_name, (1, 0))
    actual, expected = (
        outputs[output_name][0].squeeze() * gain + offset
        for outputs in (compiled_outputs, float_outputs)
    )
    depth_style = {
        "cmap": "viridis_r",
        "vmin": np.percentile(expected, 1),
        "vmax": np.percentile(expected, 99),
    }
    error_limit = max(float(np.percentile(np.abs(actual - expected), 99)), 1e-9)
    error_style = {"cmap": "RdBu", "vmin": -error_limit, "vmax": error_limit}
    panels: list[_Panel] = [
        *(("Input", depths, depth_style) for depths in _extract_depth_inputs(compiled, feed)),
        ("Compiled output", actual, depth_style),
        ("Compiled minus float", actual - expected, error_style),
    ]
    figure = _create_figure(3.2)
    for axes, (title, values, style) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        image = axes.imshow(_subsample_image(values), interpolation="nearest", **style)
        axes.set(title=title, xticks=[], yticks=[], facecolor="black")
        figure.colorbar(image, ax=axes, location="bottom", shrink=0.8)
    return _encode_png(figure)


def _collect_lookup_tables(compiled: CompiledModel) -> dict[str, list[Array]]:
    """Return the lookup tables of the ISP and the host, by the title of their panel."""
    tables_by_title: dict[str, list[Array]] = {}
    for node in compiled.graph.nodes:
        table, host_reason = edit.get_constant_input(node, 0), compiled.metadata.host.get(node.name)
        if node.op != "Gather" or not host_reason or table is None:
            continue
        if table.ndim == 1 and table.size >= _MIN_TABLE_LENGTH:
            title = "Denoiser gain, by edge strength" if "_gain" in node.name else "Tone curves"
            title = title if host_reason == ISP else "Inverse curves"
            tables_by_title.setdefault(title, []).append(table)
    return tables_by_title


def _extract_depth_inputs(compiled: CompiledModel, feed: Feed) -> list[Array]:
    """Return the first depth channel of each sensor, with its missing values masked."""
    depth_inputs: list[Array] = []
    for name, sensor in compiled.metadata.sensors.items():
        if sensor.depth_channels:
            depths = np.moveaxis(feed[name], sensor.channel_axis, 1)[0, sensor.depth_channels[0]]
            depths = np.ma.masked_equal(depths, 0)
            depth_inputs.append(np.ma.masked_values(depths, sensor.missing or 0))
    return depth_inputs


def _create_figure(height_inches: float) -> Figure:
    return Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")


def _encode_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return buffer.getvalue()


def _subsample_image(pixels: Array) -> Array:
    stride = -(-max(pixels.shape[:2]) // _MAX_IMAGE_SIZE)
    return pixels[::stride, ::stride]
