"""The ISP's encoding of a high-bit-depth input as bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from scipy.linalg import block_diag
from torch import Tensor

from isp2npu.data.sensor import Sensor
from isp2npu.support.typing import Array, Feed
from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal
from isp2npu_models.curves import CurveKind
from isp2npu_models.depth.encodings import (
    ByteSplit,
    Knee,
    ToneMaps,
    normalize_depth,
    zero_missing_values,
)
from isp2npu_passes.depth.first_layers import ByteEncodedTensor
from isp2npu_passes.depth.windows import compute_windows

_SAMPLES_PER_FRAME = 4000
"""About this many values of each frame estimate the distribution of depths."""
_KNEE_PERCENTILE = 99.8
"""Depths above this percentile are compressed. Higher makes ordinary depths coarser."""
_FAR_FRAME_INTERVAL = 8
"""One calibration frame in this many is extended to the sensor's full range."""
_MAX_TARGET_LEVEL = 16384
"""The highest normalization level, which leaves a factor of 4 before 16 bits overflow."""


@dataclass
class InputEncoder:
    """Turns the frames of the input `name` into bytes, and into the float model's input."""

    name: str
    sensor: Sensor
    encoding: ToneMaps | ByteSplit
    target_level: int | None = None
    """The value to which each frame's 98th percentile is scaled, or None for no normalization."""

    def sample_valid_values(self, frames: Sequence[Array]) -> Array:
        """Return a subsample of the measured values in `frames`, after `clean_frame`."""
        channels, parts = list(self.sensor.depth_channels), []
        for frame in frames:
            depth_values = (
                self.clean_frame(TORCH_BACKEND, self.to_nchw(frame))[0][:, channels]
                .numpy()
                .reshape(-1)
            )
            parts.append(depth_values[:: depth_values.size // _SAMPLES_PER_FRAME | 1])
        values = np.concatenate(parts)
        return values[values > 0]

    def fit_normalization(self, frames: Sequence[Array]) -> None:
        """Set `target_level` to the median of the 98th percentiles of `frames`."""
        levels = [
            np.percentile(v, 98)
            for frame in frames
            if (v := self.sample_valid_values([frame])).size
        ]
        self.target_level = int(np.clip(np.median(levels or [1]), 256, _MAX_TARGET_LEVEL))

    def fit_tone_maps(self, frames: Sequence[Array], count: int, curve_type: CurveKind) -> None:
        """Set `encoding` to `count` tone maps that minimize the relative error on `frames`."""
        values, max_value = self.sample_valid_values(frames), self.sensor.max_value
        threshold = (
            1.05 * float(np.percentile(values, _KNEE_PERCENTILE)) if values.size else max_value
        )
        knee = Knee(max(threshold, 256.0) if threshold < 0.5 * max_value else None)
        compressed = knee.compress(torch.from_numpy(values)).numpy()
        weights = 1 / (values + 0.05 * np.median(values)) if values.size else values
        self.encoding = ToneMaps(
            compute_windows(compressed, weights, (0, knee.compress_scalar(max_value)), count),
            knee,
            curve_type,
        )

    def extend_frame_ranges(self, frames: list[Feed], seed: int) -> bool:
        """Stretch some of `frames`, in place, to the end of the sensor's range.

        The calibrated ranges of the network then cover far depths too.

        Returns:
            False if the frames already cover that range, and were not changed.
        """
        if not isinstance(self.encoding, ToneMaps) or not self.encoding.knee.threshold:
            return False
        sensor, random = self.sensor, np.random.default_rng(seed)
        for feed in frames[min(len(frames), _FAR_FRAME_INTERVAL) // 2 :: _FAR_FRAME_INTERVAL]:
            feed[self.name] = feed[self.name].copy()
            for n in sensor.depth_channels:
                plane = np.moveaxis(feed[self.name], sensor.channel_axis, 0)[n]
                valid = (plane > 0) & (plane != sensor.missing)
                if valid.any():
                    start, end = np.percentile(plane[valid], (random.uniform(0, 90), 97))
                    fraction = ((plane - start) / max(end - start, 1)).clip(0, 1)
                    stretched = plane * (sensor.max_value / end) ** fraction
                    plane[valid] = stretched.clip(1, sensor.max_value - 1)[valid]
        return True

    def to_nchw(self, frames: Array | Tensor) -> Tensor:
        """Return `frames` as a float NCHW tensor."""
        values = (
            frames if isinstance(frames, Tensor) else torch.from_numpy(frames.astype(np.float32))
        )
        return values.float().movedim(self.sensor.channel_axis, 1)

    def clean_frame(self, ops: Backend, frame: Signal) -> tuple[Signal, Signal]:
        """Return `frame` with missing samples at 0 and any normalization, and its level."""
        planes, level = self._split_channels(frame), None
        for n in self.sensor.depth_channels:
            planes[n] = zero_missing_values(planes[n], self.sensor.missing)
            if self.target_level:
                planes[n], level = normalize_depth(ops, planes[n], self.target_level)
        return ops.concatenate(planes), level

    def to_bytes(self, ops: Backend, frame: Signal) -> Signal:
        """Encode the result of `clean_frame`. Channels that are not depth pass unchanged."""
        depth_channels, max_value = (
            self.sensor.depth_channels,
            65535 if self.target_level else self.sensor.max_value,
        )
        return ops.concatenate(
            [
                byte
                for n, plane in enumerate(self._split_channels(frame))
                for byte in (
                    self.encoding.encode(ops, plane, max_value)
                    if n in depth_channels
                    else [plane.clamp(0, 255)]
                )
            ]
        )

    def to_model(self, ops: Backend, frame: Signal) -> Signal:
        """Convert the result of `clean_frame` to the float model's input, without rounding."""
        mean, std = (
            np.asarray(v, np.float32)[:, None, None] for v in (self.sensor.mean, self.sensor.std)
        )
        x = ops.to_float(frame)
        return (x - ops.make_constant(mean, x)) / ops.make_constant(std, x)

    def describe_bytes(self, byte_tensor: gs.Variable, centre: int) -> ByteEncodedTensor:
        """Express the float input in terms of `byte_tensor`, which holds bytes less `centre`."""
        mean, std = np.array(self.sensor.mean), np.array(self.sensor.std)
        scales = self.encoding.get_channel_scales().numpy()
        rows = [scales if n in self.sensor.depth_channels else np.ones(1) for n in range(len(mean))]
        matrix = block_diag(*rows) / std[:, None]
        zero = torch.from_numpy(np.rint(mean).clip(0)).float()[None, :, None, None]
        padding_values = self.to_bytes(TORCH_BACKEND, zero).detach().numpy().reshape(-1) - centre
        is_byte_split = isinstance(self.encoding, ByteSplit)
        is_low_byte = np.concatenate([np.arange(len(row)) * is_byte_split > 0 for row in rows])
        offset = matrix.sum(1) * centre - mean / std
        return ByteEncodedTensor(
            (byte_tensor,), matrix, offset, padding_values, is_low_byte, self.sensor.channel_axis
        )

    def _split_channels(self, frame: Signal) -> list[Signal]:
        count = len(self.sensor.mean)
        return [frame] if count == 1 else [frame[:, n : n + 1] for n in range(count)]
