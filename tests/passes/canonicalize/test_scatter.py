"""Rewriting of slice assignment."""

import numpy as np
import pytest

from helpers.graph_builder import (
    count_operators,
    run_passes_through,
)
from helpers.operator_models import build_operator_model


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(
    "axis_indices",
    [[[0], [1, 2]], [[0], [-1]], [[0], [3, 0], range(8), range(1, 8, 2)], [[0], range(4), [2, 3]]],
)
def test_slice_assignment_runs_on_the_accelerator(axis_indices, reduction):
    indices = np.stack(np.meshgrid(*axis_indices, indexing="ij"), -1)

    def add_assignment(net, x):
        updates = net.Sigmoid(x)
        for axis, selected in enumerate(axis_indices):
            updates = net.Slice(updates, [0], [len(selected)], [axis])
        return net.ScatterND(x, indices, updates, reduction=reduction)

    assert not run_passes_through(build_operator_model(add_assignment), "place")[1].host


def test_scatter_with_irregular_indices_is_unchanged():
    indices = [[0, 0, 1, 2], [0, 3, 2, 1]]
    model = build_operator_model(lambda net, x: net.ScatterND(x, indices, [5.0, 6.0]))
    assert count_operators(run_passes_through(model, "canonicalize")[0])["ScatterND"] == 1
