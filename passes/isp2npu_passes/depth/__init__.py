"""Passes that carry 10- to 16-bit samples through an 8-bit accelerator as several bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from isp2npu.data.sensor import Offer, Sensor
from isp2npu.pipeline.base import TABLES_FOLDED, Context, Pass
from isp2npu_passes.depth.config import HighBitDepthOptions, ToneMapOptions
from isp2npu_passes.depth.sensor_selection import select_sensor
from isp2npu_passes.fir_iir import SEPARATED

ENCODED = "depth-encoded"


@dataclass(frozen=True)
class HighBitDepthPass(HighBitDepthOptions, Pass):
    """The behaviour that `depth-tonemap` and `split16` share."""

    ensures = frozenset({ENCODED})
    precedes = frozenset({TABLES_FOLDED, SEPARATED})

    def sensors(self, offers: Sequence[Offer]) -> dict[str, Sensor]:
        """Claim the input that has more than 8 bits."""
        return select_sensor(offers, self, required=True)

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Insert the encodings, widen the layers beside them, and fine-tune."""
        from isp2npu_passes.depth.encoding import insert_encodings

        insert_encodings(graph, context, self)


@dataclass(frozen=True)
class DepthTonemap(ToneMapOptions, HighBitDepthPass):
    """Carry depth in and out as several tone-mapped 8-bit channels."""

    def sensors(self, offers: Sequence[Offer]) -> dict[str, Sensor]:
        """Claim the input that has more than 8 bits, unless only the output is encoded."""
        return {} if self.ends == "output" else select_sensor(offers, self, self.ends == "input")

    def list_fallbacks(self, sensors: Mapping[str, Sensor]) -> Sequence[Pass] | None:
        """Return the untuned pass as a fallback, or None if the pass defines an input's type."""
        if any(sensor.kind == "samples" for sensor in sensors.values()):
            return None  # The pass defines the input's type, so it cannot be left out.
        return [] if self.steps == 0 else [replace(self, steps=0)]


@dataclass(frozen=True)
class Split16(HighBitDepthPass):
    """Feed a 10- to 16-bit input as its high and its low byte."""
