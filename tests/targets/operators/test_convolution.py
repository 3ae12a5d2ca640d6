"""The convolution kernels against a reference in arbitrary-precision integers."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from isp2npu.config.profile import ArithmeticRules
from isp2npu.metadata import Code
from isp2npu_targets.operators.convolution import Convolution
from isp2npu_targets.operators.rescale import Rescale

UNIT_PARAMS = Code(scale=1, zero_point=0)


def compute_reference_rescale(value, multiplier, shift, rounding):
    exact = Fraction(value * multiplier, 1 << shift)
    if rounding == "half-even":
        return round(exact)
    if rounding == "double" and shift > 31:
        exact += Fraction(1 << 30 if value >= 0 else -(1 << 30), 1 << shift)
    return (exact + Fraction(1, 2)).__floor__()


def compute_reference_convolution(quantized, conv, strides, dilations, pads):
    centered = np.pad(
        quantized.astype(object) - conv.zero_point,
        [(0, 0), (0, 0), *zip(pads[:2], pads[2:], strict=True)],
    )
    out_channels, in_channels_per_group, *kernel = conv.filters.shape
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    output_size = [
        (n - span) // s + 1 for n, span, s in zip(centered.shape[2:], spans, strides, strict=True)
    ]
    output, rescale = np.zeros((len(quantized), out_channels, *output_size), np.int64), conv.rescale
    for n, o, y, x in product(*map(range, output.shape)):
        first_channel = o // (out_channels // conv.groups) * in_channels_per_group
        window = centered[
            n,
            first_channel : first_channel + in_channels_per_group,
            y * strides[0] :,
            x * strides[1] :,
        ]
        window = window[:, : spans[0] : dilations[0], : spans[1] : dilations[1]]
        accumulator = int((window * conv.filters[o].astype(object)).sum()) + int(conv.bias[o])
        value = compute_reference_rescale(
            accumulator, int(rescale.multiplier[o]), int(rescale.shift[o]), rescale.rounding
        )
        output[n, o, y, x] = min(
            max(value + rescale.zero_point, rescale.output_min), rescale.output_max
        )
    return output


@pytest.mark.parametrize("seed", range(18))
def test_convolution_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    bits = 16 if seed % 6 == 5 else 8
    groups, in_channels_per_group, out_channels_per_group = [
        (1, 5, 35),
        (7, 1, 1),
        (3, 1, 2),
        (2, 3, 2),
        (1, 1, 3),
        (1, 4, 3),
    ][seed % 6 if seed < 12 else seed % 5]
    kernel, strides, dilations = (rng.integers(1, limit, 2).tolist() for limit in (4, 4, 3))
    pads = rng.integers(0, 3, 4).tolist()
    params = Code(scale=1, zero_point=0 if bits == 16 else int(rng.integers(-20, 20)), bits=bits)
    arithmetic = ArithmeticRules(
        accumulator_bits=16 + 2 * bits,
        multiplier_bits=48 - 2 * bits,
        rounding=["half-up", "half-even", "double"][seed // 6],
    )
    out_channels = groups * out_channels_per_group
    conv = Convolution(
        "Conv",
        {"strides": strides, "dilations": dilations, "pads": pads},
        rng.integers(-127, 128, (out_channels, in_channels_per_group, *kernel)).astype(np.int8),
        rng.integers(-3000, 3000, out_channels).astype(np.int32),
        groups,
        params.zero_point,
        Rescale.from_scales(params, rng.uniform(0.001, 0.01, out_channels), 1 << 30, arithmetic),
    )
    quantized = rng.integers(
        params.bounds[0], params.bounds[1] + 1, (2, groups * in_channels_per_group, 7, 9)
    ).astype(params.dtype)
    assert np.array_equal(
        conv(quantized), compute_reference_convolution(quantized, conv, strides, dilations, pads)
    )


def test_full_scale_products_do_not_saturate():
    filters = np.full((1, 512, 1, 1), 127, np.int8)
    rescale = Rescale.from_scales(UNIT_PARAMS, 2.0**-18, 1 << 30, ArithmeticRules())
    conv = Convolution("Conv", {}, filters, np.zeros(1, np.int32), 1, -128, rescale)
    assert conv(np.full((1, 512, 1, 1), 127, np.int8)).item() == round(512 * 127 * 255 / 2**18)
