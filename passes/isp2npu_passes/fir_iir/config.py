"""The settings of the `fir-iir` pass, as its implementation receives them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecompositionConfig:
    """What to decompose a graph's convolutions for. At most one of the two bounds is set.

    Attributes:
        mac_fraction: The fraction of the decomposable layers' MACs to keep.
        min_snr: The minimum SNR in dB of the float outputs.
        allow_iir: Whether vertical filters may be IIR cascades, if the target has Recurrence.
        data_aware: Whether fits are weighted by calibration statistics. Otherwise they are a plain
            SVD, and every layer keeps the same `mac_fraction`.
        fine_tuning_steps: The number of distillation steps, or None for that of `--effort`.
    """

    mac_fraction: float | None
    min_snr: float | None
    allow_iir: bool
    data_aware: bool
    fine_tuning_steps: int | None
