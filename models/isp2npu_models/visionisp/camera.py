"""Selecting the model input that the camera feeds, and describing its frames."""

from collections.abc import Sequence

import numpy as np

from isp2npu.data.image_input import ImageInput, get_channel_axis
from isp2npu.data.reader import make_missing_normalization_error
from isp2npu.data.sensor import Offer, Sensor
from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu_models.visionisp.options import Design, Options


def select_camera_input(offers: Sequence[Offer], name: str | None) -> Offer:
    """Return the input `name`, or else the likeliest image input.

    Colour is preferred to grey, and 8-bit images to those of a higher bit depth, which may be
    depth.
    """
    if name is not None:
        for offer in offers:
            if offer.spec.name == name:
                return offer
        raise make_unknown_name_error("input", name, [offer.spec.name for offer in offers])
    images = [offer for offer in offers if len(offer.deep) in (1, 3)]
    if not images:
        raise InputError("Pass 'visionisp' needs an input that takes grey or colour images.")
    priorities = [(len(offer.deep), not offer.deep[0]) for offer in images]
    best = [
        offer
        for offer, priority in zip(images, priorities, strict=True)
        if priority == max(priorities)
    ]
    if len(best) > 1:
        names = " or ".join(f"input={offer.spec.name}" for offer in best)
        raise InputError(f"Pass 'visionisp': select the camera's input with {names}.")
    return best[0]


def create_camera_sensor(offer: Offer, options: Options, design: Design) -> Sensor:
    """Describe the camera frames that replace the input `offer`."""
    spec, preprocessing = offer.spec, offer.how
    image = ImageInput.from_spec(spec, preprocessing.size)
    height, width = image.size
    if height is None or width is None:
        raise InputError(f"A camera frame has a fixed size, but {spec} is dynamic. Add --size H,W.")
    if spec.dtype.kind == "f" and not preprocessing.has_normalization:
        raise make_missing_normalization_error(
            "The front end needs the backbone's input normalization."
        )
    bits = options.sensor_bits or (16 if offer.deep[0] else 8)
    # The mean and std are in the samples' values, and 8-bit samples are shifted up to `bits`.
    mean, std = np.array(preprocessing.get_mean_and_std(spec, image.channels)) * (
        1 if offer.deep[0] else 1 << bits - 8
    )
    frame_scale = 1 if design.restore else design.scale

    def make_shape(channels: int, rows: int, columns: int) -> tuple[int | None, ...]:
        sizes = [spec.shape[0], rows, columns]
        sizes.insert(image.channel_axis, channels)
        return tuple(sizes)

    return Sensor(
        kind="camera",
        bits=bits,
        channel_axis=get_channel_axis(spec) or 1,
        frame_shape=make_shape(3, round(height * frame_scale), round(width * frame_scale)),
        model_shape=make_shape(image.channels, height, width),
        model_dtype=spec.dtype.name,
        mean=mean.tolist(),
        std=std.tolist(),
        bgr=preprocessing.bgr,
    )


def get_input_transform(sensor: Sensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and offset from a front end's result, in 0..255, to the model's input."""
    std = np.array(sensor.std, np.float32)
    order = np.eye(len(std), dtype=np.float32)[:: -1 if sensor.bgr else 1]
    return order * (1 << sensor.bits - 8) / std[:, None], -np.asarray(sensor.mean, np.float32) / std
