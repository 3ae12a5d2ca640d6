"""The summary table: each layer's MACs, line buffers and SNR, before and after decomposition."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_graphsurgeon as gs

from isp2npu.evaluation.cost import count_macs
from isp2npu_passes.fir_iir.candidates import Candidate, ConvolutionLayer
from isp2npu_passes.fir_iir.line_buffers import LineBuffers, compute_line_buffers
from isp2npu_targets.constraints.limits import Shapes

TITLE = "Lowered layer"
"""The table's key in `Context.tables` and in `--json` output."""

_COUNT_COLUMNS = (
    "multiplications before",
    "multiplications after",
    "line-buffer bytes before",
    "line-buffer bytes after",
)


def build_summary_table(
    graph: gs.Graph,
    shapes: Shapes,
    layers: Sequence[tuple[ConvolutionLayer, Candidate, Sequence[gs.Node]]],
    original_buffers: LineBuffers,
    snrs: Mapping[str, float],
    output_names: Sequence[str],
) -> list[dict[str, Any]]:
    """Return a row for each layer, one for the delay lines, and one with the totals.

    Args:
        graph: The decomposed graph.
        shapes: The concrete shapes of its tensors.
        layers: Each original layer, with its selected candidate and the nodes that it became.
        original_buffers: The line buffers before decomposition.
        snrs: The SNR in dB of the layers' and the graph's outputs, by tensor name.
        output_names: The graph's outputs. The last row has the lowest of their SNRs.
    """
    buffers = compute_line_buffers(graph, shapes)
    rows = []
    for layer, candidate, nodes in layers:
        counts = (
            layer.original.mac_count,
            sum(count_macs(node, shapes) for node in nodes),
            layer.original.buffer_bytes,
            sum(buffers.filter_bytes.get(node.name, 0) for node in nodes),
        )
        rows.append(_make_row(layer.name, candidate.describe(), counts, snrs[layer.output]))
    delay_counts = (0, 0, original_buffers.delay_bytes, buffers.delay_bytes)
    rows.append(_make_row("delay lines where paths merge", None, delay_counts, None))
    totals = [sum(row[column] for row in rows) for column in _COUNT_COLUMNS]
    min_snr = min((snrs[name] for name in output_names), default=None)
    return [*rows, _make_row("total", None, totals, min_snr)]


def _make_row(
    name: str, description: str | None, counts: Sequence[int], snr: float | None
) -> dict[str, Any]:
    return {
        "layer": name,
        "form": description,
        **dict(zip(_COUNT_COLUMNS, counts, strict=True)),
        "SNR dB": snr and round(snr, 1),
    }
