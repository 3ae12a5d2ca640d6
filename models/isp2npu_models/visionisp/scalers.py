"""The feature extraction of the trainable vision scaler (TVS), and a bicubic resize."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from isp2npu.support.typing import Array
from isp2npu_models.backends import Backend, Signal
from isp2npu_models.visionisp.filters import BIAS_SCALE, BYTE_MIDPOINT, FixedPointConv
from isp2npu_models.visionisp.options import Design

Size = tuple[int, int]

_UNIT_GAIN = 256


def split_scale_factor(scale: float, kernel: int) -> list[float]:
    """Split `scale` into one factor per pass, each at most `kernel` - 1. Integers come first."""
    max_factor = kernel - 1
    if scale <= max_factor:
        return [scale]
    first = next((n for n in range(max_factor, 1, -1) if scale % n == 0), min(max_factor, 4))
    return [first, *split_scale_factor(scale / first, kernel)]


def compute_sampling_points(size: int, count: int) -> Array:
    """Return the `count` pixels of an axis of `size` on which the kernel is centred.

    This is the paper's stride pattern: for a factor of 2.5, the pixels 0, 3, 5, 8, 10, ...
    """
    factor = size / count
    return (2 * np.arange(count) * size + count) // (2 * count) + math.floor((factor - 0.99) / 2)


def _arrange_windows(
    ops: Backend, x: Signal, size: Size, out_size: Size, kernel: int
) -> tuple[Signal, list[int]]:
    """Return `x` rearranged, and the strides with which a kernel visits the sampling points."""
    strides, margins = [], []
    for axis, length, count in zip((2, 3), size, out_size, strict=True):
        points = compute_sampling_points(length, count)
        first = int(points[0]) - kernel // 2
        if length % count == 0 and first <= 0:
            strides.append(length // count)
            margins += [-first, max(int(points[-1]) + kernel // 2 + 1 - length, 0)]
        else:
            taps = points[:, None] + np.arange(kernel) - kernel // 2
            x = ops.take(x, axis, taps.reshape(-1).clip(0, length - 1))
            strides.append(kernel)
            margins += [0, 0]
    return ops.pad_edge(x, *margins), strides


def _evaluate_cubic_kernel(distance: Array) -> Array:
    t = np.abs(distance)
    return np.where(
        t < 1, (1.5 * t - 2.5) * t * t + 1, (t < 2) * (((2.5 - 0.5 * t) * t - 4) * t + 2)
    )


def _make_low_pass_kernel(kernel: int, factor: float) -> Tensor:
    centre = 0.5 * (round(factor) % 2 == 0)
    taps = _evaluate_cubic_kernel(
        (np.arange(kernel) - kernel // 2 - centre) / min(factor, kernel / 3)
    )
    return torch.tensor(np.outer(taps, taps) / taps.sum() ** 2, dtype=torch.float32)


def resize_antialiased(ops: Backend, x: Signal, size: Size, out_size: Size) -> Signal:
    """Resize the bytes `x` from `size` to `out_size`, bicubically with antialiasing, as Pillow."""
    for axis, length, count in zip((2, 3), size, out_size, strict=True):
        factor = length / count
        centres = (np.arange(count) + 0.5) * factor - 0.5
        tap_indices = (
            np.ceil(centres - 2 * factor).astype(np.int64) + np.c_[: math.ceil(4 * factor)]
        )
        weights = (
            _evaluate_cubic_kernel((tap_indices - centres) / factor)
            * (tap_indices >= 0)
            * (tap_indices < length)
        )
        gains = np.diff(np.rint(weights.cumsum(0) / weights.sum(0) * _UNIT_GAIN), axis=0, prepend=0)
        terms = (
            ops.take(x, axis, indices.clip(0, length - 1))
            * ops.make_constant(gain.reshape(-1, *[1] * (3 - axis)), x)
            for indices, gain in zip(tap_indices, gains, strict=True)
        )
        x = ops.divide(sum(terms) + _UNIT_GAIN // 2, _UNIT_GAIN).clamp(0, 255)
    return x


class FeatureExtractor(nn.Module):
    """Colour conversion and strided filters, from RGB bytes to `design.features` smaller maps.

    Before training, the first map of each third of them is one colour channel, resized.
    """

    def __init__(self, design: Design, factor: float):
        """Create the filter banks of `design.extractor`, for downscaling by `factor`."""
        super().__init__()
        kernel, maps_per_colour = design.kernel, design.features // 3
        self.extractor_type = design.extractor
        self.colour = FixedPointConv(3, 3, 1)
        self.mix = None
        with torch.no_grad():
            self.colour.weight[:, :, 0, 0] = torch.eye(3)
            if self.extractor_type == "multiscale":
                sides = [max(kernel - 2 * n, 3) for n in (1, 0, 2)]
                self.banks = nn.ModuleList(
                    FixedPointConv(1, maps_per_colour, side) for side in sides
                )
            elif self.extractor_type == "separable":
                self.banks = nn.ModuleList([FixedPointConv(3, 9, kernel, groups=3)])
                self.mix = FixedPointConv(9, design.features, 1)
            else:
                self.banks = nn.ModuleList([FixedPointConv(3, design.features, kernel)])
            for bank in self.banks:
                assert isinstance(bank, FixedPointConv)
                _initialize_as_resize(bank, factor, 1 if self.extractor_type == "multiscale" else 3)
            if self.mix is not None:
                self.mix.weight.normal_(0, 0.3)
                self.mix.weight[::maps_per_colour, :, 0, 0] = torch.eye(9)[::3]

    def forward(self, ops: Backend, rgb: Signal, size: Size, out_size: Size) -> Signal:
        """Return the feature maps, of `out_size`, for the image `rgb` of `size`."""
        with ops.name_scope("colour"):
            colours = self.colour(ops, rgb)
        maps = []
        for index, bank in enumerate(self.banks):
            assert isinstance(bank, FixedPointConv)
            with ops.name_scope(f"features{index}"):
                x = (
                    colours[:, index : index + 1]
                    if self.extractor_type == "multiscale"
                    else colours
                )
                maps.append(
                    bank(ops, *_arrange_windows(ops, x, size, out_size, bank.weight.shape[2]))
                )
        features = ops.concatenate(maps)
        with ops.name_scope("mix"):
            return features if self.mix is None else self.mix(ops, features)


def _initialize_as_resize(bank: FixedPointConv, factor: float, colours: int) -> None:
    """Make one filter per colour a low-pass filter, and the others random high-pass filters.

    Saturation at 0 is the activation function of the high-pass filters.
    """
    out_channels, in_channels, side, _ = bank.weight.shape
    low_pass = _make_low_pass_kernel(side, factor)
    detail = (
        torch.randn(out_channels, 1, side, side).repeat(1, in_channels, 1, 1)
        * low_pass.abs() ** 0.5
    )
    detail -= detail.sum((2, 3), keepdim=True) * low_pass
    bank.weight.copy_(detail / in_channels)
    bank.bias[2::3] = 0
    for colour, index in enumerate(range(0, out_channels, out_channels // colours)):
        bank.weight[index] = 0
        bank.weight[index, colour % in_channels] = low_pass
        bank.bias[index] = BYTE_MIDPOINT / BIAS_SCALE
