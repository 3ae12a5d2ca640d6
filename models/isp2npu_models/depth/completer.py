"""Depth completion: normalize, encode to bytes, run the FIR-IIR network, and decode."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from isp2npu.support.schema import Schema
from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal
from isp2npu_models.depth.encodings import (
    MAX_RAW_VALUE,
    ByteSplit,
    Knee,
    ToneMaps,
    normalize_depth,
    zero_missing_values,
)
from isp2npu_models.depth.names import INTEGER_SCOPE
from isp2npu_models.fir_iir_net import FirIirNet

_NORMALIZED_LEVEL = 4096
"""The value to which each frame's 98th percentile is scaled."""
_KNEE = Knee(1.1 * _NORMALIZED_LEVEL)
_BYTE_MIDPOINT = 128
_PYRAMID_LEVELS = 6
"""Levels of the hole-filling pyramid. Each one doubles the largest hole that is filled."""
_INPUT_SCALE = 48
"""The byte difference that the network sees as 1."""
_CORRECTION_SCALE = 3.0
"""The byte difference that a correction of 1 from the network stands for."""
_MAX_SMOOTHING = 2.5
"""The largest smoothing update, in byte values. It keeps smoothing from blurring edges."""


class CompleterConfig(Schema):
    """The architecture of a depth completer, as its weights file stores it."""

    encoding: Literal["tonemap", "split16", "linear", "float"] = "tonemap"
    """`linear` is plain 8 bits. `float` is one channel that is never rounded."""
    channels: int = Field(4, ge=1, le=4)
    curve: Literal["gamma", "free"] = "gamma"
    guide: bool = True
    confidence: bool = False


class DepthCompleter(nn.Module):
    """Fills the holes of a depth frame and denoises it.

    Depth is in the sensor's raw values, and the guide and the confidence in 0..255. All are NCHW.
    """

    def __init__(self, design: CompleterConfig):
        """Create the untrained tone maps and network of `design`."""
        super().__init__()
        self.design, count = design, design.channels if design.encoding == "tonemap" else 1
        gammas = np.geomspace(0.4, 0.9, count + 2)[1:-1] if design.encoding == "tonemap" else [1.0]
        self.maps = ToneMaps(
            [(0, _KNEE.compress_scalar(MAX_RAW_VALUE))] * count, _KNEE, design.curve, list(gammas)
        )
        self.channels = 2 if design.encoding == "split16" else count
        self.network = FirIirNet(self.channels + 2 + design.guide, self.channels, heads=2)
        self.smoothing = nn.Parameter(torch.full((2, self.channels, 2), 0.12))

    def get_filter_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that run on the accelerator."""
        return [*self.network.parameters(), self.smoothing]

    def get_curve_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters of the tone maps."""
        return list(self.maps.parameters()) if self.design.encoding == "tonemap" else []

    def forward(
        self, depth: Tensor, guide: Tensor | None = None, confidence: Tensor | None = None,
        level: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Return the completed depth. `level` lets a crop use its full frame's percentile."""
        encoded, level = self.encode(depth, TORCH_BACKEND, level)
        return self.decode(
            self.complete(encoded - _BYTE_MIDPOINT, guide, confidence, TORCH_BACKEND),
            level,
            TORCH_BACKEND,
        )

    def encode(self, depth: Signal, ops: Backend, level: Signal = None) -> tuple[Signal, Signal]:
        """Run the ISP's part, and return the bytes and the frame's normalization level."""
        x, level = normalize_depth(
            ops, zero_missing_values(depth, MAX_RAW_VALUE), _NORMALIZED_LEVEL, level
        )
        if self.design.encoding == "float":
            return self.maps.encode_channel(0, ops.to_float(x)), level
        if self.design.encoding == "split16":
            sixteen_bit = ops.apply_table(
                x, MAX_RAW_VALUE, lambda y: self.maps.encode_channel(0, y) * 257
            )
            return ops.concatenate(ByteSplit().encode(ops, sixteen_bit)), level
        return ops.concatenate(self.maps.encode(ops, x)), level

    def complete(self, encoded: Signal, guide: Signal, confidence: Signal, ops: Backend) -> Signal:
        """Run the accelerator's part. Its input and its output are bytes less 128.

        Pooling finds the nearest and the farthest sample around each hole. The network chooses a
        depth between them, and corrects every sample.
        """
        holes = _find_holes(ops, encoded)
        farthest = _fill_holes(ops, encoded, holes, _PYRAMID_LEVELS)
        inverted = _invert_depth(ops, encoded)
        depth_range = (_fill_holes(ops, inverted, holes, _PYRAMID_LEVELS) + farthest).clamp(
            0, _BYTE_MIDPOINT - 1
        )
        confidence_input = holes * -127 + 64 if confidence is None else confidence - _BYTE_MIDPOINT
        parts = [
            farthest,
            depth_range[:, :1],
            confidence_input,
            *([] if guide is None else [guide - _BYTE_MIDPOINT]),
        ]
        features = self.network.compute_features(ops.concatenate(parts), ops, 1 / _INPUT_SCALE)
        with ops.name_scope("correction"):
            blend, offset = self.network.apply_heads(features, ops)
            near_offset, correction = (
                depth_range * (blend.clamp(-1, 1) * -0.5 - 0.5),
                offset * _CORRECTION_SCALE,
            )
            for axis, taps in enumerate(self.smoothing, 2):
                correction = correction + _compute_smoothing(ops, farthest, taps, axis)
        with ops.name_scope(INTEGER_SCOPE):
            # The small corrections are added last, so that they are rounded only once.
            return (farthest + near_offset + correction).clamp(-_BYTE_MIDPOINT, _BYTE_MIDPOINT - 1)

    def decode(self, centred: Signal, level: Signal, ops: Backend) -> Signal:
        """Run the host's part: invert the encoding and the normalization."""
        if self.design.encoding == "float":
            x = self.maps.decode_channel(0, centred + _BYTE_MIDPOINT)
        else:
            encoded = ops.to_integer(centred) + _BYTE_MIDPOINT
            parts = [encoded[:, n : n + 1] for n in range(self.channels)]
            if self.design.encoding == "split16":
                x = self.maps.decode_channel(0, ByteSplit().decode(ops, parts) / 257)
            else:
                x = self.maps.decode(ops, parts)
        return x * (ops.to_float(level) / _NORMALIZED_LEVEL)


def _find_holes(ops: Backend, encoded: Signal) -> Signal:
    """Return 1 where the first channel has the lowest byte, which marks a hole, and else 0."""
    hole_logit = encoded[:, :1] * -1 + (1 - _BYTE_MIDPOINT)
    with ops.name_scope(INTEGER_SCOPE):
        return hole_logit.clamp(0, 1)


def _invert_depth(ops: Backend, encoded: Signal) -> Signal:
    """Swap near and far, with holes still lowest, so that a maximum finds the nearest sample."""
    negated = encoded * -1
    wrapped = (negated + (1 - _BYTE_MIDPOINT)).clamp(0, 1) * (2 * _BYTE_MIDPOINT)
    with ops.name_scope(INTEGER_SCOPE):
        return negated - wrapped


def _compute_smoothing(ops: Backend, encoded: Signal, taps: Tensor, axis: int) -> Signal:
    """Return the update towards the neighbours along `axis`, weighted by distance with `taps`."""
    weights = torch.cat([taps.flip(1), -2 * taps.sum(1, keepdim=True), taps], 1)[:, None]
    radius = taps.shape[1]
    padded = ops.pad_edge(encoded, *[radius * (axis == 2)] * 2, *[radius * (axis == 3)] * 2)
    update = ops.convolve(padded, weights.unsqueeze(5 - axis), None, groups=len(taps))
    return update.clamp(-_MAX_SMOOTHING, _MAX_SMOOTHING)


def _fill_holes(ops: Backend, encoded: Signal, holes: Signal, levels: int) -> Signal:
    """Fill each hole with the largest value around it, from the finest level that has one."""
    if not levels:
        return encoded
    pooled = ops.max_pool(encoded, 2)
    neighbourhood = ops.upsample(
        _fill_holes(ops, pooled, _find_holes(ops, pooled), levels - 1), 2, encoded
    )
    negated = holes * -1
    with ops.name_scope(INTEGER_SCOPE):
        return encoded * (negated + 1) + neighbourhood * holes
