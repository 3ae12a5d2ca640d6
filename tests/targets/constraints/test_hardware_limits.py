"""Violations of a profile's hardware limits."""

import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    make_profile,
)
from isp2npu.support.errors import ConstraintViolationsError


def test_all_limit_violations_are_reported_together():
    builder = GraphBuilder()
    model = builder.model(builder.conv(builder.conv(builder.x, 3, 4, 7), 4, 40, (3, 9)))
    target = make_profile(limits={"kernel_height": 5, "kernel_area": 25, "channels": 32})
    expected = [
        "Conv 'Conv0': a dilated kernel is at most 5 rows tall, not 7",
        "Conv 'Conv0': a dilated kernel's area is at most 25, not 49",
        "Conv 'Conv1': a dilated kernel's area is at most 25, not 27",
        "Conv 'Conv1': there are at most 32 channels, not 40",
    ]
    with pytest.raises(ConstraintViolationsError) as raised:
        compile_model(model, target)
    assert raised.value.lines == expected == isp2npu.inspect(model, target).violations
