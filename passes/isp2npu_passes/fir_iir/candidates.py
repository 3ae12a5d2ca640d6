"""A convolution that can be decomposed, and its candidate decompositions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.evaluation.cost import count_macs
from isp2npu.graph.window import WindowAxis, to_filters
from isp2npu_targets.constraints import limits


@dataclass(frozen=True)
class LowRankFactors:
    """The weights of a decomposed convolution. Filters are [group, out, in, rows, columns].

    Attributes:
        first: The filters that are applied first.
        last: The filters that are applied last.
        dc_gain: The response of the entire decomposition to a constant input, as [group, out, in].
        sections: The IIR sections between the two filters, as [section, (a, b0, b1), channel].
        newest_row: The row of the original kernel that the sections' newest input corresponds to.
    """

    first: Tensor
    last: Tensor
    dc_gain: Tensor
    sections: Tensor | None = None
    newest_row: int = 0


class Structure(Enum):
    """The sequence of filters that replaces a convolution."""

    ORIGINAL = auto()
    VERTICAL_FIRST = auto()
    HORIZONTAL_FIRST = auto()
    IIR_CASCADE = auto()


@dataclass(frozen=True)
class Candidate:
    """One possible decomposition of a layer, with its cost and its predicted error.

    Attributes:
        structure: The sequence of filters.
        rank: The number of intermediate channels in each group; 0 for the original layer.
        mac_count: The MACs at the calibration size.
        buffer_bytes: The line-buffer memory on a streaming core.
        loss: The predicted noise power at the model's outputs, relative to their variance.
        compute_factors: Returns the weights. None leaves the layer unchanged.
        section_count: The number of IIR sections.
    """

    structure: Structure
    rank: int
    mac_count: int
    buffer_bytes: int
    loss: float
    compute_factors: Callable[[], LowRankFactors] | None = field(default=None, repr=False)
    section_count: int = 0

    def describe(self) -> str:
        """Return the text for the summary table."""
        match self.structure:
            case Structure.ORIGINAL:
                return "unchanged: no decomposition saves enough for the error that it adds"
            case Structure.VERTICAL_FIRST:
                return f"vertical, horizontal, rank {self.rank}"
            case Structure.HORIZONTAL_FIRST:
                return f"horizontal, vertical, rank {self.rank}"
            case Structure.IIR_CASCADE:
                sections = "section" if self.section_count == 1 else "sections"
                return f"horizontal, {self.section_count} IIR {sections}, rank {self.rank}"


type Selection = list[Candidate]
"""One candidate for each layer, in the order of the layers."""


class ConvolutionLayer:
    """A 2-D Conv or ConvTranspose with its geometry at the calibration size.

    Attributes:
        node: The node in the graph that is being decomposed.
        name: The node's name, which identifies it in copies of the graph too.
        output: The name of its output tensor.
        groups: The ONNX `group` attribute.
        filters: The weights in float64, as [group, out, in, rows, columns].
        axes: The window geometry of the vertical and of the horizontal axis.
        batch_size: The size of the input's first axis.
        original: The candidate that leaves the layer unchanged.
    """

    def __init__(self, node: gs.Node, shapes: limits.Shapes):
        """Read the weights and the geometry of `node`."""
        self.node, self.name, self.output = node, node.name, node.outputs[0].name
        self.groups = node.attrs.get("group", 1)
        filters = to_filters(node.op, node.inputs[1].values, self.groups).copy()
        self.filters = torch.from_numpy(filters).double().unflatten(0, (self.groups, -1))
        self.axes: tuple[WindowAxis, ...] = limits.compute_window(node, shapes)
        input_shape = shapes[node.inputs[0].name]
        self.batch_size = input_shape[0]
        buffered_rows = (self.axes[0].span - 1) // self.axes[0].spacing
        buffer_bytes = buffered_rows * prod(input_shape[1::2])
        self.original = Candidate(
            Structure.ORIGINAL, 0, count_macs(node, shapes), buffer_bytes, loss=0.0
        )

    @property
    def has_2d_kernel(self) -> bool:
        """Whether the kernel has more than one row and more than one column."""
        return min(self.filters.shape[3:]) > 1


def sum_macs(candidates: Iterable[Candidate]) -> int:
    """Return the total MAC count of `candidates`."""
    return sum(candidate.mac_count for candidate in candidates)
