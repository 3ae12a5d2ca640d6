"""Decomposed transposes in the TOSA reference model."""

from itertools import permutations

import numpy as np
import pytest

from helpers.tosa_reference import run_reference_model
from isp2npu_targets.operators.tosa_graph import transpose
from isp2npu_targets.operators.tosa_graph.builder import TosaBuilder

pytest.importorskip("tosa_tools")


@pytest.mark.parametrize("shape", [(2, 7, 3, 4), (5, 2, 3, 2, 3), (1, 9, 1, 8)])
def test_tiled_transposes_equal_numpy(shape, monkeypatch):
    monkeypatch.setattr(transpose, "MAX_AXIS_SIZE", 8)
    values = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    builder, orders = TosaBuilder(), list(permutations(range(len(shape))))
    x = builder.add_input("x", shape)
    for index, axes in enumerate(orders):
        builder.add_output(f"y{index}", transpose.emit_transpose(builder, x, axes))
    expected = [values.transpose(axes).tobytes() for axes in orders]
    assert run_reference_model(builder.serialize(), [values]) == expected
