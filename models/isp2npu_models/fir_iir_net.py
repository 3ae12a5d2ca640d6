"""The depth paper's network: a separable encoder-decoder, with IIRs in its bottleneck."""

from typing import cast

import torch
from torch import Tensor, nn

from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal
from isp2npu_models.training.trainable_graph import MAX_POLE

_FULL_CHANNELS, _QUARTER_CHANNELS, _BOTTLENECK_CHANNELS = 8, 24, 72
_IIR_BLOCK_COUNT = 6
_POOL_FACTOR = 4


def _create_convolution(
    in_channels: int, out_channels: int, kernel: tuple[int, int], groups: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel, groups=groups)
    nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def apply_convolution(ops: Backend, x: Signal, layer: nn.Conv2d, gain: float = 1.0) -> Signal:
    """Apply `layer` on the backend `ops`, with SAME padding and its weights times `gain`."""
    padding = [side // 2 for side in layer.kernel_size]
    return ops.convolve(x, layer.weight * gain, layer.bias, padding=padding, groups=layer.groups)


class SeparableBlock(nn.Module):
    """A 3 x 1 and a 1 x 3 convolution, then a Relu."""

    def __init__(self, in_channels: int, out_channels: int):
        """Create both convolutions, with random weights."""
        super().__init__()
        self.vertical = _create_convolution(in_channels, out_channels, (3, 1))
        self.horizontal = _create_convolution(out_channels, out_channels, (1, 3), gain=2**0.5)

    def forward(self, ops: Backend, x: Signal, gain: float = 1.0) -> Signal:
        """Apply the block to `x` times `gain`."""
        return apply_convolution(
            ops, apply_convolution(ops, x, self.vertical, gain), self.horizontal
        ).relu()


class IirBlock(nn.Module):
    """A residual block of a vertical IIR, a horizontal FIR and a pointwise filter."""

    def __init__(self, channels: int):
        """Create the filters, with random poles and weights."""
        super().__init__()
        self.pole = nn.Parameter(torch.rand(channels, 1))
        self.taps = nn.Parameter(torch.tensor([1.0, 0.0])[:, None, None].repeat(1, channels, 1))
        self.horizontal = _create_convolution(channels, channels, (1, 5), channels)
        self.pointwise = _create_convolution(channels, channels, (1, 1), gain=0.4)

    def compute_coefficients(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the IIR's a, b0 and b1. The pole a is always inside the unit circle."""
        a = MAX_POLE * self.pole.tanh()
        b0, b1 = self.taps * (1 - a.abs())
        return a, b0, b1

    def forward(self, ops: Backend, x: Signal) -> Signal:
        """Apply the block to `x`."""
        y = apply_convolution(
            ops, ops.apply_recurrence(x, *self.compute_coefficients()), self.horizontal
        )
        return (x + apply_convolution(ops, y, self.pointwise)).relu()


class FirIirNet(nn.Module):
    """A U-Net of about 50,000 parameters, at full, 1/4 and 1/16 size, for frames of any size."""

    def __init__(self, inputs: int = 6, outputs: int = 6, heads: int = 1):
        """Create `heads` output layers of `outputs` channels each, which start at zero."""
        super().__init__()
        self.full_in = SeparableBlock(inputs, _FULL_CHANNELS)
        self.quarter_in = nn.ModuleList(
            [
                SeparableBlock(_FULL_CHANNELS, _QUARTER_CHANNELS),
                SeparableBlock(_QUARTER_CHANNELS, _QUARTER_CHANNELS),
            ]
        )
        self.widen = _create_convolution(
            _QUARTER_CHANNELS, _BOTTLENECK_CHANNELS, (1, 1), gain=2**0.5
        )
        self.bottleneck = nn.ModuleList(
            IirBlock(_BOTTLENECK_CHANNELS) for _ in range(_IIR_BLOCK_COUNT)
        )
        self.narrow = _create_convolution(_BOTTLENECK_CHANNELS, _QUARTER_CHANNELS, (1, 1), gain=0.5)
        self.quarter_out = SeparableBlock(_QUARTER_CHANNELS, _QUARTER_CHANNELS)
        self.rise = _create_convolution(_QUARTER_CHANNELS, _FULL_CHANNELS, (1, 1), gain=0.5)
        self.full_out = SeparableBlock(_FULL_CHANNELS, 2 * _FULL_CHANNELS)
        self.heads = nn.ModuleList(
            _create_convolution(2 * _FULL_CHANNELS, outputs, (1, 1), gain=0) for _ in range(heads)
        )

    def compute_features(
        self, x: Signal, ops: Backend = TORCH_BACKEND, gain: float = 1.0
    ) -> Signal:
        """Return the input of the heads. `gain` on `x` is folded into the first filter."""
        with ops.name_scope("encoder"):
            full = self.full_in(ops, x, gain)
            quarter = ops.max_pool(full, _POOL_FACTOR)
            for block in self.quarter_in:
                quarter = block(ops, quarter)
        with ops.name_scope("bottleneck"):
            x = apply_convolution(ops, ops.max_pool(quarter, _POOL_FACTOR), self.widen).relu()
            for block in self.bottleneck:
                x = block(ops, x)
        with ops.name_scope("decoder"):
            x = quarter + ops.upsample(
                apply_convolution(ops, x, self.narrow), _POOL_FACTOR, quarter
            )
            x = apply_convolution(ops, self.quarter_out(ops, x), self.rise)
            return self.full_out(ops, full + ops.upsample(x, _POOL_FACTOR, full))

    def apply_heads(self, features: Signal, ops: Backend = TORCH_BACKEND) -> list[Signal]:
        """Return each head's output for `features`."""
        heads = cast("list[nn.Conv2d]", self.heads)
        return [apply_convolution(ops, features, head) for head in heads]

    def forward(self, x: Signal, ops: Backend = TORCH_BACKEND) -> Signal:
        """Return the outputs of all heads, concatenated."""
        return ops.concatenate(self.apply_heads(self.compute_features(x, ops), ops))
