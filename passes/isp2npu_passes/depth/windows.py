"""Dividing a range of values among byte channels, so that the relative error is minimal."""

from itertools import pairwise

import numpy as np

from isp2npu.support.typing import Array

_CANDIDATE_COUNT = 96
"""Candidate edges, both at quantiles and evenly spaced. The search is quadratic in them."""
_UNIFORM_WEIGHT = 0.1
"""The weight spread evenly over the range, for depths that the calibration frames lack."""


def compute_windows(
    values: Array, weights: Array, value_range: tuple[float, float], count: int
) -> list[tuple[float, float]]:
    """Return `count` adjacent windows that cover `value_range`, by dynamic programming.

    The rounding error of each of `values` is proportional to its window's width, and counts by its
    entry of `weights`.
    """
    order = np.argsort(values)
    sorted_values, cumulative_weights = (
        values[order],
        weights[order].cumsum() / max(weights.sum(), 1e-300),
    )
    quantiles = sorted_values[
        np.searchsorted(cumulative_weights[:-1], np.linspace(0, 1, _CANDIDATE_COUNT))[: values.size]
    ]
    edges = np.unique(
        np.concatenate(
            [np.clip(quantiles, *value_range), np.linspace(*value_range, _CANDIDATE_COUNT)]
        )
    )
    cumulative = _UNIFORM_WEIGHT * (edges - value_range[0]) / (value_range[1] - value_range[0])
    cumulative += np.interp(edges, sorted_values, cumulative_weights) if values.size else 0
    widths = edges - edges[:, None]
    costs = np.where(
        widths > (value_range[1] - value_range[0]) / 1024,
        widths * (cumulative - cumulative[:, None]),
        np.inf,
    )
    best, backpointers = costs[0], []
    for _ in range(count - 1):
        totals = best[:, None] + costs
        best = totals.min(0)
        backpointers.append(totals.argmin(0))
    path = [len(edges) - 1]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    return list(pairwise(edges[[0, *reversed(path)]].tolist()))
