"""The algorithms that the quantizer applies. Its budgets are in `isp2npu.config.effort`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QuantizerConfig:
    """The options of the `quantize` pass, under the names of the algorithms that they select."""

    equalization: bool
    """Apply cross-layer equalization (`factors`). The other range transforms require it."""
    max_group_count: int
    """The maximum number of channel groups in one layer (`groups`). 1 disables them."""
    channel_duplication: bool
    """Duplicate the most sensitive channels (`copies`)."""
    optimize_weights: bool
    """Apply reconstruction, GPTQ, bias correction and any fine-tuning (`refit`)."""
    target_snr: float | None
    """The output SNR, in dB, that the mixed-precision search must reach (`snr`), if any."""
