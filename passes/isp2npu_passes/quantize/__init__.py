"""The `quantize` pass: post-training quantization. `quantizer.py` lists its stages."""

from dataclasses import dataclass
from typing import Annotated

import onnx_graphsurgeon as gs
from pydantic import Field

from isp2npu.pipeline.base import PLACED, QUANTIZED, Pass
from isp2npu.pipeline.context import Context
from isp2npu_passes.quantize.config import QuantizerConfig


@dataclass(frozen=True)
class Quantize(Pass):
    """Calibrate, equalize and quantize the accelerator's layers, and write the QDQ graph."""

    requires = frozenset({PLACED})
    ensures = frozenset({QUANTIZED})
    precedes = frozenset()
    disturbs = frozenset()

    factors: bool = True
    """Cross-layer equalization. False also disables channel groups and channel duplication."""
    groups: Annotated[int, Field(ge=1)] = 8
    """The maximum number of channel groups, each with a separate scale, in one layer."""
    copies: bool = True
    """Channel duplication: finer resolution for the most sensitive channels, for some more MACs."""
    refit: bool = True
    """Reconstruction, GPTQ, bias correction and any fine-tuning. False rounds to nearest."""
    snr: float | None = None
    """Mixed precision: 16 bits for the fewest tensors that reach this output SNR, in dB."""

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Replace the accelerator's float nodes in `graph` with their QDQ form."""
        # Imported here, so that listing passes and inspecting a model do not load torch.
        from isp2npu_passes.quantize.quantizer import quantize_model

        config = QuantizerConfig(
            equalization=self.factors,
            max_group_count=self.groups,
            channel_duplication=self.copies,
            optimize_weights=self.refit,
            target_snr=self.snr,
        )
        quantize_model(graph, context, config)
