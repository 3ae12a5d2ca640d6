"""Low-rank decomposition of convolutions into separable FIR filters and IIR sections.

`decomposition.decompose_convolutions` is the top-level function. It uses these modules:

| Module | Responsibility |
|---|---|
| `candidates` | A decomposable layer, and a candidate decomposition of it |
| `statistics` | Each layer's input covariance and output sensitivity |
| `spatial_svd` | Candidates with a vertical and a horizontal FIR filter (spatial SVD) |
| `iir_fit` | Candidates whose vertical filter is an IIR cascade |
| `rank_allocation` | Lagrangian selection of one candidate for each layer |
| `rewrite` | Replaces a convolution by the nodes of its factors |
| `trials` | Measures a selection on a copy of the graph, and fine-tunes it by distillation |
| `line_buffers`, `summary` | Memory accounting, and the table of results |
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import onnx_graphsurgeon as gs
from pydantic import Field

from isp2npu.pipeline.base import Context, Pass
from isp2npu_passes.fir_iir.config import DecompositionConfig

SEPARATED = "separated"
"""The graph property that holds once convolutions have been decomposed."""


@dataclass(frozen=True)
class FirIir(Pass):
    """Decompose k x k convolutions into separable FIR filters, or IIR where the target has it."""

    ensures = frozenset({SEPARATED})

    macs: Annotated[float, Field(gt=0)] | None = None
    """The fraction of the k x k layers' MACs to keep."""
    snr: float | None = None
    """The minimum SNR in dB against the float outputs. With neither bound, it is 30."""
    iir: bool = True
    """Whether vertical filters may become IIR cascades."""
    fit: Literal["activations", "weights"] = "activations"
    """`weights` is a plain SVD, with the same MAC fraction in every layer."""
    steps: Annotated[int, Field(ge=0)] | None = None
    """The number of fine-tuning steps. By default, --effort decides."""

    def __post_init__(self) -> None:
        """Reject two bounds at once."""
        if self.macs is not None and self.snr is not None:
            raise ValueError("set macs or snr, not both")

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Decompose the convolutions, and forbid later passes to add MACs."""
        from isp2npu_passes.fir_iir.decomposition import decompose_convolutions

        config = DecompositionConfig(
            mac_fraction=self.macs,
            min_snr=self.snr,
            allow_iir=self.iir,
            data_aware=self.fit == "activations",
            fine_tuning_steps=self.steps,
        )
        decompose_convolutions(graph, context, config)
        context.budgeted = True
