"""Reconstruction, GPTQ and bias correction together."""

import torch
from torch.overrides import TorchFunctionMode

from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    compute_compiled_snr,
)
from isp2npu_passes.quantize.weights.weight_quantizer import WeightQuantizer


def test_gptq_improves_snr_over_rounding_to_nearest():
    net = GraphBuilder()
    smooth = net.AveragePool(net.conv(net.x, 3, 16), kernel_shape=[5, 5])
    model = net.model(net.conv(net.Relu(net.conv(smooth, 16, 16)), 16, 4))
    nearest_snr = compute_compiled_snr(
        model, compile_model(model, "w4a8-npu", passes=["quantize:refit=false"])
    )
    assert compute_compiled_snr(model, compile_model(model, "w4a8-npu")) > nearest_snr + 4


def test_weight_quantization_creates_no_float64_tensor(monkeypatch):
    """MPS has no float64."""
    dtypes, quantize_weights = set(), WeightQuantizer.quantize_weights

    class DtypeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.update(t.dtype for t in (*args, result) if isinstance(t, torch.Tensor))
            return result

    def record_dtypes(*args):
        with DtypeRecorder():
            return quantize_weights(*args)

    monkeypatch.setattr(WeightQuantizer, "quantize_weights", record_dtypes)
    compile_model(build_classifier(), "w4a8-npu", threads=1)
    assert torch.float32 in dtypes and torch.float64 not in dtypes
