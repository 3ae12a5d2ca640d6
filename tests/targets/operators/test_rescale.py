"""Rounding, saturation and overflow checks of the requantization."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    make_profile,
)
from isp2npu.config.profile import ArithmeticRules
from isp2npu.metadata import Code
from isp2npu_targets.operators.rescale import Rescale

UNIT_PARAMS = Code(scale=1, zero_point=0)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("half-up", [-2, -1, 0, 1, 2, 3, 127, -128]), ("half-even", [-2, -2, 0, 0, 2, 2, 127, -128])],
)
def test_rescale_rounds_ties_and_saturates(rounding, expected):
    halve = Rescale.from_scales(UNIT_PARAMS, 0.5, 1000, ArithmeticRules(rounding=rounding))
    assert halve(np.array([-5, -3, -1, 1, 3, 5, 999, -999], np.int32)).tolist() == expected


def test_overflowing_mean_is_rejected_at_compile_time():
    builder = GraphBuilder((1, 1, 64, 64))
    with pytest.raises(isp2npu.InputError, match="overflow the 18-bit accumulator"):
        compile_model(
            builder.model(builder.GlobalAveragePool(builder.x)),
            make_profile(arithmetic={"accumulator_bits": 18}),
        )
