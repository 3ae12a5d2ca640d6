"""Channel-group quantization."""

import numpy as np
import pytest

from helpers.graph_builder import (
    GraphBuilder,
    build_imbalanced_block,
    compile_model,
    compute_compiled_snr,
    count_operators,
    generate_feeds,
    make_profile,
)
from helpers.quantization import compute_min_layer_snr, find_rule_violations


@pytest.mark.parametrize("excite", [False, True])
def test_channel_groups_improve_table_snr_at_equal_mac_count(excite):
    model = build_imbalanced_block(lambda net, x: net.HardSwish(x), excite)
    result = compile_model(model, passes=["quantize:copies=false"])
    baseline_snr = compute_compiled_snr(model, compile_model(model, passes=["quantize:groups=1"]))
    assert compute_compiled_snr(model, result) > max(baseline_snr + 6, 27)
    assert result.after.multiplications == result.before.multiplications
    assert not find_rule_violations(result)
    assert compute_min_layer_snr(model, result) > 12


def test_channels_with_equal_ranges_are_not_split():
    net = GraphBuilder()
    model = net.model(
        net.conv(
            net.Tanh(net.Conv(net.x, np.ones((8, 3, 1, 1)) + 0.01 * net.normal(8, 3, 1, 1))), 8, 2
        )
    )
    assert count_operators(compile_model(model).model)["Conv"] == 2


def test_channel_groups_improve_per_tensor_weights():
    net = GraphBuilder()
    # Edge filters on a smooth input have large weights and small outputs; mean filters the reverse.
    filters = net.normal(8, 3, 3, 3)
    filters[::2] = 30 * (filters[::2] - filters[::2].mean((2, 3), keepdims=True))
    model = net.model(net.conv(net.Relu(net.Conv(net.x, filters)), 8, 4))
    smooth = [
        {"x": feed["x"][..., :1, :1] + 0.03 * feed["x"]} for feed in generate_feeds(model, 100)
    ]
    target = make_profile(weights={"per_channel": False, "bits": 6})
    ungrouped, grouped = (
        compile_model(model, target, calib=smooth[8:], passes=[f"quantize:groups={n}"])
        for n in (1, 8)
    )
    assert count_operators(grouped.model)["Conv"] > 2
    assert compute_compiled_snr(model, grouped, smooth[:8]) > compute_compiled_snr(
        model, ungrouped, smooth[:8]
    )
