"""Reading of model files."""

import numpy as np
import onnx
import pytest
import torch

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
)
from helpers.operator_models import build_operator_model


def test_external_data_is_loaded_and_never_overwritten(tmp_path):
    net = GraphBuilder()
    model = net.model(net.conv(net.x, 3, 4))
    samples, copy = generate_feeds(model), onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(
        copy, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0
    )
    assert compute_compiled_snr(model, isp2npu.compile(tmp_path / "m.onnx", calib=samples)) > 35
    with pytest.raises(isp2npu.InputError, match="over the input"):
        isp2npu.compile(tmp_path / "m.onnx", output=tmp_path / "m.bin", calib=samples)
    (tmp_path / "m.bin").unlink()
    with pytest.raises(isp2npu.InputError, match="external data"):
        isp2npu.compile(tmp_path / "m.onnx", calib=samples)


def test_non_spatial_batch_norm_with_per_channel_parameters_is_spatial():
    def build_batch_norm_model(spatial):
        parameters = np.random.default_rng(0).uniform(0.5, 1.5, (4, 4))
        return build_operator_model(
            lambda net, x: net.BatchNormalization(x, *parameters, spatial=spatial), 8
        )

    model = build_batch_norm_model(0)
    result = compile_model(model, effort="fast", threads=1)
    assert not result.host and compute_compiled_snr(build_batch_norm_model(1), result) > 30
    assert model == build_batch_norm_model(0)


def test_model_that_is_not_onnx_is_rejected():
    with pytest.raises(isp2npu.InputError, match=r"not Conv2d.*torch\.onnx\.export"):
        isp2npu.compile(torch.nn.Conv2d(3, 4, 1), "int8-npu")
