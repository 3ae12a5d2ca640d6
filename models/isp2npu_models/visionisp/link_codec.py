"""The two ends of the camera link: the ISP's encoder, and the accelerator's expander."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from isp2npu_models.backends import Backend, Signal
from isp2npu_models.visionisp.filters import (
    BIAS_SCALE,
    BYTE_MIDPOINT,
    FixedPointConv,
    reduce_bit_depth,
)
from isp2npu_models.visionisp.options import Design
from isp2npu_models.visionisp.scalers import Size

_YUV = ((1 / 3, 1 / 3, 1 / 3), (0.5, 0, -0.5), (-0.25, 0.5, -0.25))
_LOW_BIT_CHROMA_GAIN = 2
"""Chroma gain for words of 4 bits or fewer: finer ordinary colours, clipped saturated ones."""
_MEAN_MOMENTUM = 0.02
"""The update rate of the running mean. Higher follows the weights faster, but is noisier."""
_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, spread the dither thresholds evenly over a tile."""


def _make_tile_basis(colours: int, period: int, packed: bool, bits: int) -> Tensor:
    """Return the initial filter of each word of a tile, as [word, colour, row, column].

    An unpacked word is one sample. A packed tile has half as many words, in YUV 4:2:0.
    """
    if not packed:
        return torch.eye(colours * period**2).view(-1, colours, period, period)
    pixels = torch.eye(period**2).view(-1, 1, period, period)
    quads = torch.eye(period**2 // 4).view(-1, 1, period // 2, period // 2)
    quads = quads.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4
    luma, chroma_orange, chroma_green = torch.tensor(_YUV)[:, :, None, None]
    quads = quads * (_LOW_BIT_CHROMA_GAIN if bits <= 2 else 1)
    return torch.cat([pixels * luma, quads * chroma_orange, quads * chroma_green])


class LinkEncoder(nn.Module):
    """The paper's fusion layer: a filter to `bits`-bit channels that are centred on the data.

    With a `period` above 1, each word of a period x period tile has its own filter and threshold.
    That is ordered dithering, and it lets a tile spend more bits on luma than on chroma. A packed
    word has twice the bits, and is sent as two values.
    """

    mean: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bits: int,
        period: int = 1,
        radius: int = 0,
        groups: int = 1,
        packed: bool = False,
    ):
        """Create the filter, which reads `radius` pixels around each tile."""
        super().__init__()
        self.bits, self.period, self.radius, self.packed = bits, period, radius, packed
        basis = _make_tile_basis(out_channels, period, packed, bits)
        self.filter = FixedPointConv(in_channels, len(basis), period + 2 * radius, groups)
        self.register_buffer("mean", torch.zeros(len(basis)))
        with torch.no_grad():
            tile = self.filter.weight[..., radius : radius + period, radius : radius + period]
            if groups > 1:
                tile[:, 0] = basis.sum(1)
            else:
                tile[:, :: in_channels // out_channels] = basis
            order = torch.arange(len(basis)) * _GOLDEN_RATIO_FRACTION % 1
            thresholds = (order.argsort().argsort() + 0.5) / len(order) - 0.5
            self.filter.bias.copy_(
                thresholds * (256 >> (bits << packed)) / BIAS_SCALE * (period > 1)
            )

    def forward(self, ops: Backend, x: Signal, size: Size) -> Signal:
        """Return the link's values for the bytes `x` of `size`, padded to complete tiles."""
        period, radius = self.period, self.radius
        pad_bottom, pad_right = (-side % period for side in size)
        x = ops.pad_edge(x, radius, radius + pad_bottom, radius, radius + pad_right)
        # The bias holds only the dither thresholds, within one quantization step of the mean.
        word_scale = 256 >> (self.bits << self.packed)
        bias = (self.filter.bias * BIAS_SCALE).clamp(-word_scale, word_scale) + (
            BYTE_MIDPOINT + 0.5 - self.mean
        )
        sums, shift = self.filter.accumulate(ops, x, (period, period), bias)
        if self.training and torch.is_grad_enabled():
            batch_mean = sums.detach().mean((0, 2, 3)) / (1 << shift) - bias.detach()
            self.mean += _MEAN_MOMENTUM * (batch_mean - self.mean)
        quantized = reduce_bit_depth(ops, sums, 8 + shift, self.bits << self.packed)
        if self.packed:
            high = ops.divide(quantized, 1 << self.bits)
            quantized = ops.concatenate([high, quantized - high * (1 << self.bits)])
        return ops.depth_to_space(quantized, period)


class Expander(nn.Module):
    """Decodes the centred link to the backbone's input, in float: demosaicing and upscaling.

    It has a linear path and, if `design.expander` is not 0, three convolutions in parallel with it.
    """

    unpack: Tensor

    def __init__(self, design: Design):
        """Start as a bilinear reconstruction from the encoder's initial tile basis."""
        super().__init__()
        self.design, period = design, design.mosaic
        self.factor = round(design.scale) if design.restore else 1
        colours, block, hidden_channels = (
            1 if design.grey else 3,
            self.factor * period,
            design.expander,
        )
        basis = _make_tile_basis(colours, period, design.packed, design.bits).flatten(1)
        word_count, side = len(basis), 3 if block > 1 else 1
        digits = torch.tensor([[1 << design.bits, 1.0]] if design.packed else [[1.0]])
        unpack = torch.kron(digits, torch.eye(word_count)).view(word_count, colours, period, period)
        self.register_buffer("unpack", unpack, persistent=False)
        self.linear = nn.Conv2d(word_count, colours * block**2, side)
        hidden = [
            (word_count, hidden_channels, side),
            (hidden_channels, hidden_channels, 3),
            (hidden_channels, colours * block**2, 3),
        ]
        self.layers = nn.ModuleList(nn.Conv2d(*sizes) for sizes in hidden if hidden_channels)
        with torch.no_grad():
            positions = (
                (torch.arange(block)[:, None] + 0.5) / self.factor - 0.5 + side // 2 * period
            )
            taps = (1 - (positions - torch.arange(side * period)).abs()).clamp(min=0)
            taps = taps.view(block, side, period)
            samples = torch.linalg.pinv(basis).view(colours, period, period, word_count)
            bilinear = torch.einsum("cvhw,ytv,xuh->cyxwtu", samples, taps, taps)
            self.linear.weight.copy_(bilinear.flatten(0, 2))
            for parameter in (self.linear.bias, *self.layers[2:].parameters()):
                assert parameter is not None
                parameter.zero_()

    def forward(
        self,
        ops: Backend,
        link: Signal,
        size: Size,
        out_size: Size,
        input_transform: tuple[Tensor, Tensor],
    ) -> Signal:
        """Return the backbone's input.

        Args:
            ops: The backend.
            link: The link's values, less their midpoint.
            size: The link's height and width, without the padding to complete tiles.
            out_size: The backbone's height and width.
            input_transform: The matrix and offset from RGB in 0..255 to the backbone's input.
        """
        design, (matrix, offset) = self.design, input_transform
        period, word_scale = design.mosaic, 256 >> (design.bits << design.packed)
        block, grey = self.factor * period, BYTE_MIDPOINT + word_scale / 2 - 0.5
        if not design.has_trained_link:
            link = link if size == out_size else ops.interpolate(link, out_size)
            return ops.convolve(
                link, matrix[:, :, None, None] * word_scale, matrix.sum(1) * grey + offset
            )

        def convolve_link(weights: Tensor, bias: Tensor) -> Signal:
            """Apply a convolution over words as a strided one over the values that hold them."""
            unpacked = torch.einsum("owtu,wcvh->octvuh", weights, self.unpack)
            if design.packed:
                # Centring both halves separately offsets a word by half a step of its high half.
                bias = bias + weights.sum((1, 2, 3)) * (1 << design.bits - 1)
            margin = weights.shape[2] // 2 * period
            return ops.convolve(
                link, unpacked.flatten(4).flatten(2, 3), bias, (period, period), (margin, margin)
            )

        def apply_transform(values: Tensor) -> Tensor:
            return (matrix @ values.view(len(offset), -1)).view_as(values)

        assert self.linear.bias is not None
        bias = apply_transform(self.linear.bias * BIAS_SCALE + grey) + offset.repeat_interleave(
            block**2
        )
        x = convolve_link(apply_transform(self.linear.weight * word_scale), bias)
        if self.layers:
            first, second, last = cast("list[Any]", self.layers)
            y = convolve_link(first.weight * (word_scale / BIAS_SCALE), first.bias).relu()
            y = ops.convolve(y, second.weight, second.bias, padding=(1, 1)).relu()
            x = x + ops.convolve(
                y,
                apply_transform(last.weight * BIAS_SCALE),
                apply_transform(last.bias * BIAS_SCALE),
                padding=(1, 1),
            )
        x = ops.depth_to_space(x, block)
        rows, columns = (side * self.factor for side in size)
        if size[0] % period or size[1] % period:
            x = x[:, :, :rows, :columns]
        return x if (rows, columns) == out_size else ops.interpolate(x, out_size)
