"""Horizontal fusion of channel groups."""

import pytest

from helpers.graph_builder import compile_model, compute_compiled_snr, count_operators
from helpers.quantization import build_wide_input_block, find_rule_violations
from isp2npu_targets import cost_model


def test_channel_groups_of_a_wide_input_are_fused_at_equal_snr(monkeypatch):
    model = build_wide_input_block()
    fused = compile_model(model)
    monkeypatch.setattr(cost_model, "is_horizontal_fusion_profitable", lambda *_: False)
    unfused = compile_model(model)
    assert count_operators(fused.model)["Conv"] == 2 < count_operators(unfused.model)["Conv"]
    expected_snr = compute_compiled_snr(model, unfused)
    assert compute_compiled_snr(model, fused) == pytest.approx(expected_snr, abs=0.5)
    assert not find_rule_violations(fused)
