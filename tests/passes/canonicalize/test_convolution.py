"""The canonical form of convolutions and pools."""

from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr


def test_1d_layers_run_on_the_accelerator():
    net = GraphBuilder((1, 2, 40))
    y = net.MaxPool(
        net.Conv(net.x, net.normal(4, 2, 5), pads=[2, 1]), kernel_shape=[2], strides=[2]
    )
    model = net.model(y)
    result = compile_model(model)
    assert not result.host and compute_compiled_snr(model, result) > 30
