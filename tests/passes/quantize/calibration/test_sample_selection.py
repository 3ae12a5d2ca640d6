import numpy as np
import pytest

from isp2npu.config.profile import Target
from isp2npu_passes.quantize.calibration.sample_selection import (
    pack_samples_in_place,
    select_calibration_samples,
)


def generate_samples(count, width=4):
    return [{"x": np.full((1, width), index, np.float32)} for index in range(count)]


@pytest.mark.parametrize(
    ("profile", "element_count", "expected_count"),
    [("int8-npu", 4, 8), ("int8-npu", 10**8, 4), ("int8-npu", 10**9, 2), ("int16x8-npu", 7e7, 3)],
)
def test_selection_limits_memory_without_modifying_samples(profile, element_count, expected_count):
    samples = generate_samples(8)
    shapes = {"x": (1, 4), "y": (1, int(element_count))}
    selected = select_calibration_samples(samples, shapes, Target.load(profile))
    assert [sample["x"][0, 0] for sample in selected] == list(range(expected_count))
    assert len(samples) == 8 and selected is not samples


@pytest.mark.parametrize(("can_stack", "expected_sizes"), [(True, [2, 3, 2]), (False, [1] * 7)])
def test_packing_preserves_samples_and_shares_their_memory(can_stack, expected_sizes):
    expected = generate_samples(5) + generate_samples(2, width=6)
    samples = list(expected)
    batches = pack_samples_in_place(samples, {"x": (1, 4)}, 2, can_stack)
    assert batches.sizes == expected_sizes
    for sample, original in zip(samples, expected, strict=True):
        np.testing.assert_array_equal(sample["x"], original["x"])
        assert any(np.shares_memory(sample["x"], feed["x"]) for feed in batches.feeds)
