"""The canonical form of Gemm."""

import pytest

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    run_passes_through,
)


@pytest.mark.parametrize("bias_shape", [(), (5,), (1, 5), (2, 5)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_normalization_preserves_outputs(bias_shape, transposed):
    net = GraphBuilder((2, 7))
    weights = net.normal(*(5, 7) if transposed else (7, 5))
    model = net.model(
        net.Gemm(net.x, weights, net.normal(*bias_shape), transB=transposed, alpha=0.5, beta=2.0)
    )
    run_passes_through(model, "canonicalize")
    assert compute_compiled_snr(model, compile_model(model)) > 30
