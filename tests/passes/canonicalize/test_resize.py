"""The canonical form of Resize."""

import pytest

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
)


@pytest.mark.parametrize("operands", [([2.0, 3.0],), (None, [20, 24])])
def test_resize_with_axes_attribute_compiles(operands):
    net = GraphBuilder(("n", 3, 8, 8), opset=18)
    y = net.Resize(net.conv(net.x, 3, 4), None, *operands, axes=[-2, 3], mode="linear")
    model = net.model(net.conv(y, 4, 2))
    assert compute_compiled_snr(model, compile_model(model)) > 30
