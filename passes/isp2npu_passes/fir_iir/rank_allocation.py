"""Lagrangian rank allocation: selects one candidate decomposition for each layer.

With additive losses and costs, minimizing `loss + multiplier * cost` separately in each layer gives
the lowest total loss for the resulting total cost, and bisection finds the Lagrange multiplier that
meets a constraint. This is the bit allocation method of rate-distortion coding (Shoham and Gersho,
1988), applied to ranks. It reaches only selections on the convex hull, so a local search follows.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from isp2npu_passes.fir_iir.candidates import Candidate, ConvolutionLayer, Selection, sum_macs

type SelectionPredicate = Callable[[Selection], bool]

_LOG_MULTIPLIER_RANGE = (-25.0, 15.0)
"""log10 of multipliers that select the most accurate and the cheapest candidates of any model."""
_BISECTION_STEPS = 24
"""More steps separate closer multipliers. Each new selection may cost a validation run."""
_TRIMMED_LAYER_COUNT = 3
"""The layers whose rank is lowered by measurement. Each takes several validation runs."""
_MAX_BUFFER_GROWTH = 1.5
"""By what factor spending leftover MACs may grow a layer's line buffers."""


class RankAllocator:
    """Trades the layers' predicted losses against their costs with one Lagrange multiplier."""

    def __init__(
        self,
        layers: Sequence[ConvolutionLayer],
        candidates: Sequence[Sequence[Candidate]],
        count_buffers: bool,
    ):
        """Compute each candidate's cost, as a fraction of the original layers' total.

        Args:
            layers: The layers to decompose.
            candidates: The candidates of each layer.
            count_buffers: Whether line buffers are a cost too. All the original buffers then weigh
                as much as all the original MACs.
        """
        total_macs = sum_macs(layer.original for layer in layers)
        total_bytes = sum(layer.original.buffer_bytes for layer in layers) or 1

        def compute_cost(candidate: Candidate) -> float:
            buffer_cost = count_buffers * candidate.buffer_bytes / total_bytes
            return candidate.mac_count / total_macs + buffer_cost

        self._candidates = candidates
        self._costs = [np.array([compute_cost(c) for c in options]) for options in candidates]
        self._losses = [np.array([c.loss for c in options]) for options in candidates]

    def allocate_for_macs(self, max_macs: float) -> Selection:
        """Return the selection with the lowest loss within `max_macs`, or else the cheapest one."""
        _, selection = self._bisect_multiplier(lambda trial: sum_macs(trial) <= max_macs)
        # Spend the leftover MACs greedily, by loss reduction per MAC.
        while True:
            spare_macs = max_macs - sum_macs(selection)
            upgrades = [
                ((current.loss - other.loss) / (other.mac_count - current.mac_count), index, other)
                for index, current in enumerate(selection)
                for other in self._candidates[index]
                if 0 < other.mac_count - current.mac_count <= spare_macs
                and other.loss < current.loss
                and other.buffer_bytes <= _MAX_BUFFER_GROWTH * current.buffer_bytes
            ]
            if not upgrades:
                return selection
            _, index, candidate = max(upgrades, key=lambda upgrade: upgrade[0])
            selection[index] = candidate

    def allocate_for_accuracy(self, is_accurate: SelectionPredicate) -> Selection:
        """Return the cheapest selection that `is_accurate` accepts, or else the most accurate."""
        selection, _ = self._bisect_multiplier(lambda trial: not is_accurate(trial))
        return self._trim_ranks(selection, is_accurate)

    def _select_candidates(self, multiplier: float) -> Selection:
        """Return each layer's minimizer of `loss + multiplier * cost`."""
        return [
            options[int(np.argmin(losses + multiplier * costs))]
            for options, losses, costs in zip(
                self._candidates, self._losses, self._costs, strict=True
            )
        ]

    def _bisect_multiplier(self, predicate: SelectionPredicate) -> tuple[Selection, Selection]:
        """Return the selections below and above the multiplier where `predicate` turns true."""
        low, high = _LOG_MULTIPLIER_RANGE
        results: dict[tuple[Candidate, ...], bool] = {}
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            selection = self._select_candidates(10**middle)
            key = tuple(selection)
            if key not in results:
                results[key] = predicate(selection)
            low, high = (low, middle) if results[key] else (middle, high)
        return self._select_candidates(10**low), self._select_candidates(10**high)

    def _trim_ranks(self, selection: Selection, is_accurate: SelectionPredicate) -> Selection:
        """Give each of the costliest layers its cheapest candidate that `is_accurate` accepts.

        Predicted losses are linear and miss the effect of a Relu, so a single multiplier can
        allocate too high a rank to some layers.
        """
        selected_costs = [
            costs[options.index(current)]
            for costs, options, current in zip(
                self._costs, self._candidates, selection, strict=True
            )
        ]
        for index in np.argsort(selected_costs)[::-1][:_TRIMMED_LAYER_COUNT]:
            order = np.argsort(self._costs[index], kind="stable")
            losses = self._losses[index][order]
            is_pareto_optimal = losses == np.minimum.accumulate(losses)
            is_cheaper = self._costs[index][order] < selected_costs[index]
            trials = [
                [*selection[:index], self._candidates[index][option], *selection[index + 1 :]]
                for option in order[is_pareto_optimal & is_cheaper]
            ]
            selection = [*trials, selection][bisect_left(trials, True, key=is_accurate)]
        return selection
