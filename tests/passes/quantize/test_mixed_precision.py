"""Per-node overrides of the recipe, and the mixed-precision search."""

import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr
from helpers.quantization import get_output_params
from helpers.random_graphs import build_random_model


def build_three_convolutions():
    net = GraphBuilder()
    return net.model(net.conv(net.Tanh(net.conv(net.Relu(net.conv(net.x, 3, 8)), 8, 8)), 8, 4))


def test_node_overrides_set_scale_bit_width_and_partition():
    model = build_three_convolutions()
    nodes = {"Conv0": {"scale": 0.03125, "zero_point": -100}, "Tanh*": {"bits": 16}}
    result = compile_model(model, "mixed-npu", nodes=nodes)
    params = get_output_params(result)
    assert (params["Conv0"].scale, params["Conv0"].zero_point) == (0.03125, -100)
    assert (params["Tanh3"].bits, params["Conv4"].bits) == (16, 8)
    assert compute_compiled_snr(model, result) > 28
    hosted = compile_model(model, nodes={"Conv2": {"host": True}})
    assert hosted.host["Conv2"] == "the recipe sets host = true for this node"
    assert hosted.after.host_round_trips == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nodes": {"Cnov0": {"host": True}}}, "Did you mean 'Conv0'"),
        ({"nodes": {"Conv0": {"bits": 16}}}, "mixed-npu"),
        ({"passes": ["quantize:snr=40"]}, "mixed-npu"),
        ({"nodes": {"Conv0": {"scale": 1, "zero_point": 200}}}, "zero point"),
        ({"nodes": {"Conv2": {"host": True}}, "strict": True}, "Conv2' needs a host round trip"),
    ],
)
def test_invalid_override_is_rejected(settings, message):
    with pytest.raises(isp2npu.InputError, match=message):
        compile_model(build_three_convolutions(), **settings)


@pytest.mark.parametrize("target", ["mixed-npu", "int16x8-npu"])
def test_higher_target_snr_selects_more_16_bit_tensors(target):
    model, counts = build_three_convolutions(), []
    for target_snr in (20, 38):
        result = compile_model(model, target, passes=[f"quantize:snr={target_snr}"])
        counts.append(sum(params.bits == 16 for params in get_output_params(result).values()))
        assert compute_compiled_snr(model, result) > target_snr - 1
    assert 0 == counts[0] < counts[1]


@pytest.mark.parametrize("seed", range(300, 312))
def test_random_graphs_with_mixed_bit_widths_are_accurate(seed):
    model = build_random_model(seed)
    names = list(get_output_params(compile_model(model, "mixed-npu", passes=["quantize:groups=1"])))
    result = compile_model(model, "mixed-npu", nodes={name: {"bits": 16} for name in names[::2]})
    assert compute_compiled_snr(model, result) > 15
