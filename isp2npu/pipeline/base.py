"""The base class of all passes, and the graph properties by which passes are ordered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_graphsurgeon as gs

from isp2npu.data.sensor import Offer, Sensor
from isp2npu.pipeline.context import Context

__all__ = ["CANONICAL", "LEGAL", "PLACED", "QUANTIZED", "TABLES_FOLDED", "Context", "Pass"]

CANONICAL = "canonical"
"""Opset 21 or newer, float32; constants, BatchNorm and Pad are folded; Gemm has one form."""
TABLES_FOLDED = "tables-folded"
"""Each elementwise function of one tensor is one Table node (a lookup table)."""
LEGAL = "legal"
"""Operators that exceed the target's limits are rewritten, where an exact rewrite exists."""
PLACED = "placed"
"""The graph is partitioned: `Context.host` names every node that the accelerator does not run."""
QUANTIZED = "quantized"
"""The graph is in QDQ form."""


@dataclass(frozen=True)
class Pass:
    """A graph transformation. A subclass is a frozen dataclass whose fields are its options.

    The scheduler orders passes by the four sets of graph properties below. With the defaults, a
    pass receives the canonical float graph, and the nodes that it adds are canonicalized and
    quantized like all others.
    """

    requires: ClassVar[frozenset[str]] = frozenset({CANONICAL})
    """Preconditions: the properties that must hold before the pass runs."""
    ensures: ClassVar[frozenset[str]] = frozenset()
    """Postconditions: the properties that hold afterwards. A property can be any string."""
    precedes: ClassVar[frozenset[str]] = frozenset({TABLES_FOLDED})
    """The pass runs before any pass that ensures one of these, unless `requires` prevents it."""
    disturbs: ClassVar[frozenset[str]] = frozenset({CANONICAL})
    """The properties that the pass may invalidate. They are restored when a pass requires them."""

    def sensors(self, offers: Sequence[Offer]) -> dict[str, Sensor]:
        """Claim the inputs that `run` will replace with raw sensor frames.

        This is called before any sample is read, because it changes how samples are decoded.

        Args:
            offers: A description of each input of the float model.

        Returns:
            The sensor for each claimed input, by input name.
        """
        return {}

    def list_fallbacks(self, sensors: Mapping[str, Sensor]) -> Sequence[Pass] | None:
        """Return weaker settings of a pass that exists only for accuracy, or None for any other.

        Unless the result is None, the model is also compiled without the pass. If the pass lowers
        the SNR of an output, the fallbacks are tried in order; if they all do, it is skipped.

        Args:
            sensors: The inputs that passes have claimed, by name.
        """
        return None

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Transform `graph` in place.

        Raises:
            InputError: For a problem that the user can correct. The scheduler reports any other
                exception as a `PassError`.
        """
        raise NotImplementedError
