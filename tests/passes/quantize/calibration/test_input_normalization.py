"""Calibration with an input normalization that is unspecified, or that the weights contradict."""

import numpy as np
import pytest
from PIL import Image

import isp2npu
from helpers.graph_builder import GraphBuilder, compute_compiled_snr
from isp2npu.data.photos import generate_photo
from isp2npu.graph.session import Session

IMAGES = (
    np.stack([generate_photo(index, 99, 32, 32) for index in range(48)])
    .transpose(0, 3, 1, 2)
    .astype(np.float32)
)
IMAGENET_MEAN = np.float32([123.675, 116.28, 103.53]).reshape(3, 1, 1)
IMAGENET_STD = np.float32([58.395, 57.12, 57.375]).reshape(3, 1, 1)
NORMALIZED_IMAGES = {
    "0..1": IMAGES / 255,
    "-1..1": IMAGES / 127.5 - 1,
    "imagenet": (IMAGES - IMAGENET_MEAN) / IMAGENET_STD,
}


def build_batch_norm_model(samples):
    """Return a model whose BatchNorm statistics come from `samples`, as a trained model's do."""
    builder = GraphBuilder(("n", 3, 32, 32))
    features, in_channels = builder.x, 3
    for _ in range(5):
        features = builder.conv(features, in_channels, 16)
        (values,) = Session(builder.model(features))({"x": samples}).values()
        mean, variance = values.mean((0, 2, 3)), values.var((0, 2, 3))
        bias = 0.5 * builder.normal(16)
        features = builder.BatchNormalization(features, np.ones(16), bias, mean, variance)
        features, in_channels = builder.Relu(features), 16
    return builder.model(features)


@pytest.mark.parametrize("normalization", NORMALIZED_IMAGES)
def test_default_calibration_covers_common_normalizations(normalization):
    images = NORMALIZED_IMAGES[normalization]
    model = build_batch_norm_model(images)
    result = isp2npu.compile(model)
    assert any("not stated" in warning for warning in result.warnings)
    assert compute_compiled_snr(model, result, [{"x": images}]) > 12


def test_byte_range_model_requires_normalization_flags():
    with pytest.raises(isp2npu.InputError, match="--mean 0 --std 1"):
        isp2npu.compile(build_batch_norm_model(IMAGES))


def test_mismatched_normalization_compiles_with_warning():
    result = isp2npu.compile(build_batch_norm_model(NORMALIZED_IMAGES["imagenet"]), calib=IMAGES)
    assert result.passed and "scaled far larger" in result.warnings[0]
    assert not isp2npu.compile(build_batch_norm_model(IMAGES), calib=IMAGES).warnings


def test_low_contrast_calibration_images_keep_full_input_range(tmp_path):
    for index in range(4):
        Image.fromarray(100 + generate_photo(index, 0, 32, 32) // 8).save(tmp_path / f"{index}.png")
    result = isp2npu.compile(build_batch_norm_model(IMAGES), calib=tmp_path, std=1)
    quant_params = isp2npu.CompiledModel(result.model).emulator.segments[0].inputs[0].code
    assert (quant_params.scale, quant_params.zero_point) == (1, -128)
