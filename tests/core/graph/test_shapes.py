"""Shape inference."""

import isp2npu
from helpers.graph_builder import GraphBuilder
from helpers.operator_models import CONTRIB, declare_output


def test_mac_count_includes_layers_after_computed_slices_and_custom_operators():
    net = GraphBuilder()
    value = net.conv(net.x, 3, 16, kernel=1)
    for channel_count in (8, 4):
        half = net.Div(net.Add(net.Gather(net.Shape(value), [1]), [1]), [2])
        value = net.conv(net.Slice(value, [0], half, [1]), channel_count, channel_count, kernel=1)
    model = declare_output(net.model(net.conv(net.Inverse(value, **CONTRIB), 4, 2, kernel=1)), 4)
    assert isp2npu.inspect(model).before.multiplications == 256 * (48 + 64 + 16 + 8)
