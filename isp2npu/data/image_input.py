"""Image preprocessing: channel conversion, resizing and normalization.

Images are arrays of shape [height, width, channels].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.graph.source import InputSpec, check_tensor_size
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The ITU-R BT.601 weights of red, green and blue."""

_LETTERBOX_GREY = 114
"""The padding value of 8-bit images, as in YOLO's preprocessing. Other images are padded with 0."""
_MAX_CHANNELS = 8
"""A longer axis is taken to be spatial, or to belong to a feature map."""


def get_channel_axis(spec: InputSpec) -> int | None:
    """Return 1 for an NCHW image input, 3 for an NHWC one, and None for any other input.

    An axis of length 1 or 3 is preferred. Other short axes may hold images with depth or masks.
    """
    for channel_counts in ((1, 3), range(2, _MAX_CHANNELS + 1)):
        for axis in (1, 3):
            if len(spec.shape) == 4 and spec.shape[axis] in channel_counts:
                return axis
    return None


@dataclass(frozen=True)
class ImageInput:
    """A model input that takes images.

    Attributes:
        spec: The input.
        channel_axis: 1 for NCHW, or 3 for NHWC.
        channels: The number of channels.
        size: The height and the width, each None if it is dynamic.
    """

    spec: InputSpec
    channel_axis: int
    channels: int
    size: tuple[int | None, int | None]

    @classmethod
    def from_spec(
        cls, spec: InputSpec, size: tuple[int, int] | None = None, composite: bool = False
    ) -> ImageInput:
        """Interpret `spec` as an image input.

        Args:
            spec: The input.
            size: The height and the width to use for dynamic axes.
            composite: Whether the input may combine the channels of several files, as in RGB-D.

        Raises:
            InputError: `spec` is not an image input, or `size` contradicts its static shape.
        """
        channel_axis = get_channel_axis(spec)
        if channel_axis is None or not (composite or spec.shape[channel_axis] in (1, 3)):
            raise _make_non_image_error(spec)
        height, width = (spec.shape[axis] for axis in (1, 2, 3) if axis != channel_axis)
        if size is not None:
            if (height or size[0], width or size[1]) != size:
                raise InputError(f"--size {size[0]},{size[1]} does not fit the input {spec}.")
            height, width = size
            check_tensor_size(spec.name, (spec.shape[channel_axis], *size))
        return cls(spec, channel_axis, spec.shape[channel_axis] or 0, (height, width))

    def preprocess_images(self, images: Sequence[Array], preprocessing: Preprocessing) -> Array:
        """Return `images`, resized, concatenated by channel and normalized, as a batch of one.

        Raises:
            InputError: The channel count is wrong, or a value overflows an integer input.
        """
        if len(images) == 1 and self.channels in (1, 3):
            images = [convert_channels(images[0], self.channels)]
        if sum(image.shape[2] for image in images) != self.channels:
            raise _make_non_image_error(self.spec)
        mean, std = preprocessing.get_mean_and_std(self.spec, self.channels)
        channel_stride = -1 if preprocessing.bgr else 1
        resized = [self.fit_image(image, preprocessing.resize) for image in images]
        planes = np.concatenate(
            [image.transpose(2, 0, 1)[::channel_stride] for image in resized], dtype=np.float32
        )
        planes -= mean[:, None, None]
        planes /= std[:, None, None]
        if self.spec.dtype.kind in "iu":
            planes = np.rint(planes)
            bounds = np.iinfo(self.spec.dtype.name)
            if planes.min() < bounds.min or planes.max() > bounds.max:
                raise InputError(
                    f"The image's values do not fit the {bounds.dtype} input {self.spec}."
                )
        batch = np.moveaxis(planes[None], 1, self.channel_axis)
        return batch.astype(self.spec.dtype, "C", copy=False)

    def compute_sizes(
        self, image_height: int, image_width: int, mode: str
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the size that an image is resized to, and the size after cropping or padding.

        `mode` is a value of `Preprocessing.resize`. If only one axis of the input is dynamic, its
        length follows from the image's aspect ratio.
        """
        height, width = self.size
        if height is None and width is None:
            return (image_height, image_width), (image_height, image_width)
        height = height or max(round(image_height * (width or 0) / image_width), 1)
        width = width or max(round(image_width * height / image_height), 1)
        if mode == "stretch":
            return (height, width), (height, width)
        scale = (max if mode == "crop" else min)(height / image_height, width / image_width)
        scale = min(scale, 1) if mode == "pad" else scale
        resized_size = max(round(image_height * scale), 1), max(round(image_width * scale), 1)
        return resized_size, (height, width)

    def fit_image(self, pixels: Array, mode: str) -> Array:
        """Resize an image, then centre-crop it or pad its bottom and right to the input's size."""
        resized_size, (height, width) = self.compute_sizes(pixels.shape[0], pixels.shape[1], mode)
        pixels = crop_centre(resize_image(pixels, *resized_size), height, width)
        if pixels.shape[:2] == (height, width):
            return pixels
        padding = ((0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0))
        fill_value = _LETTERBOX_GREY if pixels.dtype == np.uint8 else 0
        return np.pad(pixels, padding, constant_values=fill_value)


def _make_non_image_error(spec: InputSpec) -> InputError:
    return InputError(
        f"Input {spec} does not take grey or colour images. Pass its samples in a .npy file "
        "(--calib when compiling, --data when verifying), or as a depth dataset with --channels."
    )


def convert_channels(pixels: Array, channel_count: int) -> Array:
    """Convert an image to grey (`channel_count` 1) or to RGB (`channel_count` 3)."""
    if pixels.shape[2] == channel_count:
        return pixels
    if channel_count == 3:
        return pixels.repeat(3, axis=2)
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return (pixels @ np.array(LUMA_WEIGHTS, np.float32))[..., None]


def crop_centre(pixels: Array, height: int, width: int) -> Array:
    """Return the central region of an image, of at most `height` by `width` pixels."""
    top, left = max(pixels.shape[0] - height, 0) // 2, max(pixels.shape[1] - width, 0) // 2
    return pixels[top : top + height, left : left + width]


def resize_image(pixels: Array, height: int, width: int) -> Array:
    """Resize an image with antialiasing: bicubic for uint8, and else bilinear in float32.

    A single channel of more than 8 bits may be depth, where interpolation would blend surfaces
    and missing values, so it takes the nearest neighbour instead.
    """
    if pixels.shape[:2] == (height, width):
        return pixels
    is_grey = pixels.shape[2] == 1
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels[..., 0] if is_grey else pixels)
        return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)))
    method = Image.Resampling.NEAREST if is_grey else Image.Resampling.BILINEAR
    planes = [Image.fromarray(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1)]
    return np.dstack([np.asarray(plane.resize((width, height), method)) for plane in planes])
