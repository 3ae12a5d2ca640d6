"""The provenance of the built-in profiles' fields."""

import isp2npu


def test_fir_iir_core_marks_its_weight_bit_width_as_assumed():
    target = isp2npu.Target.load("fir-iir-core")
    assert target.get_field_source("weights.bits") is None and "weights.bits" in target.assumed
