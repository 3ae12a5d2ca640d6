"""Model inputs that take raw sensor frames, and their conversion to the float model's inputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.image_input import LUMA_WEIGHTS, resize_image
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError
from isp2npu.support.schema import Schema
from isp2npu.support.typing import Array


@dataclass(frozen=True)
class Offer:
    """The description of one model input, from which `Pass.sensors` decides on a `Sensor`.

    Attributes:
        spec: The float model's input.
        how: The preprocessing settings of this input.
        deep: For each channel, whether its data has more than 8 bits. Empty if the input is not
            an image.
        are_arrays: Whether the samples are arrays rather than image files.
    """

    spec: InputSpec
    how: Preprocessing
    deep: tuple[bool, ...]
    are_arrays: bool


class Sensor(Schema):
    """The raw integer frames that replace a float model's input in the compiled model.

    Attributes:
        kind: "camera" frames are RGB, of any size. "samples" frames, such as depth, have the
            float model's channels and size.
        bits: The bit depth of the raw values.
        channel_axis: The channel axis of both shapes.
        frame_shape: The shape of the compiled model's input.
        model_shape: The shape of the float model's input.
        model_dtype: The numpy type name of the float model's input.
        mean: The normalization mean of each of the model's channels, in raw sensor values.
        std: The normalization std, in the same form.
        bgr: Whether the float model takes the blue channel first.
        depth_channels: The channels that hold depth.
        missing: A raw value that, like 0, marks a missing measurement in `depth_channels`.
    """

    kind: Literal["camera", "samples"]
    bits: int
    channel_axis: int
    frame_shape: tuple[int | None, ...]
    model_shape: tuple[int | None, ...]
    model_dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    depth_channels: tuple[int, ...] = ()
    missing: int | None = None

    @property
    def max_value(self) -> int:
        """The largest raw value."""
        return (1 << self.bits) - 1

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The unsigned integer type of frames."""
        return np.dtype(np.uint8 if self.bits == 8 else np.uint16)

    @property
    def colour_matrix(self) -> Array:
        """The [model channels, 3] matrix from a camera's RGB to grey, RGB or BGR."""
        if len(self.mean) == 1:
            return np.array([LUMA_WEIGHTS], np.float32)
        return np.eye(3, dtype=np.float32)[:: -1 if self.bgr else 1]

    def get_frame_spec(self, name: str) -> InputSpec:
        """Return the compiled model's input, under the name `name`."""
        return InputSpec(name, self.dtype, self.frame_shape)

    def get_model_spec(self, name: str) -> InputSpec:
        """Return the float model's input, under the name `name`."""
        return InputSpec(name, np.dtype(self.model_dtype), self.model_shape)

    def get_spatial_size(self, shape: tuple[int | None, ...]) -> tuple[int, int]:
        """Return the height and the width of a four-dimensional `shape`, with 0 for dynamic."""
        height, width = (shape[axis] or 0 for axis in (1, 2, 3) if axis != self.channel_axis)
        return height, width

    def check_range(self, raw_values: Array, label: str) -> None:
        """Raise an `InputError` that names `label` if `raw_values` exceed the bit depth."""
        if raw_values.max() > self.max_value:
            raise InputError(
                f"{label} reaches {raw_values.max()}, but the sensor has {self.bits} bits."
            )

    def to_model(self, frames: Array) -> Array:
        """Convert a batch of raw frames to the float model's input."""
        pixels = np.moveaxis(frames, self.channel_axis, -1)
        if self.kind == "camera":
            pixels = self._resize_batch(pixels, self.model_shape) @ self.colour_matrix.T
        elif self.missing is not None:
            is_depth = np.isin(np.arange(pixels.shape[-1]), self.depth_channels)
            pixels = np.where(is_depth & (pixels == self.missing), 0, pixels)
        mean, std = np.asarray(self.mean, np.float32), np.asarray(self.std, np.float32)
        values = (pixels.astype(np.float32) - mean) / std
        values = values if np.dtype(self.model_dtype).kind == "f" else np.rint(values)
        return np.moveaxis(values, -1, self.channel_axis).astype(self.model_dtype, "C")

    def from_model(self, values: Array) -> Array:
        """Convert a batch of the float model's inputs to raw frames, inverting `to_model`."""
        std = np.asarray(self.std, np.float32)
        pixels = np.moveaxis(values, self.channel_axis, -1) * std + self.mean
        pixels = np.rint(pixels).clip(0, self.max_value).astype(self.dtype)
        if self.kind == "camera":
            pixels = np.broadcast_to(pixels[..., :: -1 if self.bgr else 1], (*pixels.shape[:3], 3))
            pixels = self._resize_batch(pixels, self.frame_shape)
        return np.moveaxis(pixels, -1, self.channel_axis).astype(self.dtype, "C")

    def _resize_batch(self, images: Array, shape: tuple[int | None, ...]) -> Array:
        size = self.get_spatial_size(shape)
        return np.stack([resize_image(np.ascontiguousarray(image), *size) for image in images])
