"""The sample counts, memory and computation that each `--effort` level allows.

Every limit is a count and none is a duration, so results do not depend on the machine's speed.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QuantizerEffort:
    """The quantizer's trade-offs between accuracy and time or memory."""

    gradient_samples: int
    """The number of samples on which the sensitivity of each channel is estimated."""
    rows_per_weight: int
    """Input patches sampled for a layer's reconstruction, for each weight of one filter."""
    max_rows: int
    """The upper limit on the input patches sampled for one layer."""
    max_sampled_values: float
    """The upper limit on the values sampled over all layers, which bounds the memory."""
    block_size: int
    """The number of weights of a filter that share one block of the Hessian."""
    scale_search_budget: int
    """The number of candidate scales for low-bit weights, times the length of a filter."""
    min_group_gain: float
    """The fraction of the predicted noise that a split into channel groups must remove."""
    fine_tunes: bool = False
    """Whether the scales and biases of weights under 8 bits are fine-tuned by gradient descent."""


@dataclass(frozen=True, kw_only=True)
class EffortBudget:
    """Everything that one `--effort` level controls."""

    max_samples: int
    """The default of `--samples`: the size of the calibration and validation sets together."""
    max_sample_bytes: float
    """The upper limit on the total size of those samples, unless `--samples` is set."""
    tuning_macs: float
    """Forward-pass MACs over all steps of a pass's tuning, from which the step count follows."""
    max_tuning_steps: int
    """The upper limit on that step count."""
    decomposition_samples: int
    """The number of samples on which `fir-iir` collects the statistics of each layer."""
    quantizer: QuantizerEffort


EFFORT_BUDGETS = {
    "fast": EffortBudget(
        max_samples=96,
        max_sample_bytes=100e6,
        tuning_macs=8e11,
        max_tuning_steps=60,
        decomposition_samples=32,
        quantizer=QuantizerEffort(
            gradient_samples=8,
            rows_per_weight=6,
            max_rows=3072,
            max_sampled_values=4e7,
            block_size=384,
            scale_search_budget=1024,
            min_group_gain=0.03,
        ),
    ),
    "default": EffortBudget(
        max_samples=256,
        max_sample_bytes=300e6,
        tuning_macs=5e12,
        max_tuning_steps=300,
        decomposition_samples=96,
        quantizer=QuantizerEffort(
            gradient_samples=16,
            rows_per_weight=16,
            max_rows=8192,
            max_sampled_values=7e7,
            block_size=640,
            scale_search_budget=4096,
            min_group_gain=0.008,
        ),
    ),
    "max": EffortBudget(
        max_samples=1024,
        max_sample_bytes=700e6,
        tuning_macs=2.4e13,
        max_tuning_steps=4000,
        decomposition_samples=256,
        quantizer=QuantizerEffort(
            gradient_samples=96,
            rows_per_weight=48,
            max_rows=32768,
            max_sampled_values=4e8,
            block_size=4608,
            scale_search_budget=32768,
            min_group_gain=0.002,
            fine_tunes=True,
        ),
    ),
}
"""The budget of each value of `Recipe.effort`."""
