"""Cancellation of layout changes."""

from helpers.graph_builder import GraphBuilder, count_operators, run_passes_through


def test_channels_last_transposes_cancel():
    net = GraphBuilder((1, 12, 10, 3))

    def add_channels_last_conv(x, in_channels, out_channels):
        y = net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), in_channels, out_channels)
        return net.Add(net.Transpose(y, perm=[0, 2, 3, 1]), net.normal(out_channels))

    first = add_channels_last_conv(net.x, 3, 6)
    swished = net.Mul(first, net.Sigmoid(first))
    second = add_channels_last_conv(net.Pad(swished, [0, 1, 0, 0, 0, 0, 1, 0]), 6, 6)
    model = net.model(
        net.ReduceMean(net.Concat(second, net.Relu(second), axis=-1), axes=[1, 2], keepdims=0)
    )
    counts = count_operators(run_passes_through(model, "canonicalize")[0])
    assert (counts["Transpose"], counts["Add"], counts["Pad"]) == (1, 0, 0)
