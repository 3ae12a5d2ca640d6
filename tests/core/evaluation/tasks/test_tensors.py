"""The default bounds on SNR."""

import pytest

import isp2npu
from helpers.evaluation_models import compile_fast
from helpers.graph_builder import GraphBuilder, generate_feeds


@pytest.mark.parametrize(("channel_count", "gain", "expected_snr"), [(4, 0.6, 8), (3, 0.75, 12)])
def test_default_snr_bounds_fail_a_degraded_tensor_and_image(channel_count, gain, expected_snr):
    def build_model(gain):
        builder = GraphBuilder((1, 3, 8, 8))
        return builder.model(builder.conv(builder.x, 3, channel_count, gains=gain))

    samples = generate_feeds(build_model(1))
    compiled = compile_fast(build_model(gain), samples).model
    result = isp2npu.verify(build_model(1), compiled, samples)
    assert not result.passed and result.outputs[0].snr == pytest.approx(expected_snr, abs=1)
    assert isp2npu.verify(build_model(1), compiled, samples, min_snr=5).passed
