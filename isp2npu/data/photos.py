"""The default calibration data: scikit-image's sample photographs, with random augmentation."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from isp2npu.support.typing import Array

_SCENES = (
    "astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "camera.png",
)  # fmt: skip
_TEXTURES = (
    "brick.png", "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png",
    "page.png", "retina.jpg",
)  # fmt: skip
_FILE_NAMES = _SCENES * 4 + _TEXTURES
"""Each scene is drawn four times as often as each texture."""
_FILE_STRIDE = 13
"""Coprime with `len(_FILE_NAMES)`, so that consecutive indices interleave all entries."""
_CROP_WIDTH_RANGE = (0.35, 1)
"""The width of a crop, as a fraction of the photograph's."""
_ASPECT_RATIO_RANGE = (0.75, 1.33)
_COLOUR_JITTER_RANGE = (0.65, 1.5)
"""The multipliers of brightness, contrast and saturation."""
_CHANNEL_SHUFFLE_PROBABILITY = 0.3


@cache
def _load_photo(name: str) -> Image.Image:
    # Located without importing scikit-image, which would take longer than reading the files.
    package = find_spec("skimage")
    assert package is not None and package.origin is not None
    with Image.open(Path(package.origin).parent / "data" / name) as image:
        return image.convert("RGB")


def generate_photo(index: int, seed: int, height: int, width: int) -> Array:
    """Return a uint8 RGB image of shape [height, width, 3] that depends only on the arguments.

    The augmentations are a random resized crop, colour jitter, a horizontal flip and a channel
    shuffle. They widen the activation ranges that a few photographs would give.
    """
    random = np.random.default_rng([seed, index])
    source = _load_photo(_FILE_NAMES[index * _FILE_STRIDE % len(_FILE_NAMES)])
    crop_width = source.width * random.uniform(*_CROP_WIDTH_RANGE)
    crop_height = min(crop_width * random.uniform(*_ASPECT_RATIO_RANGE), source.height)
    left = random.uniform(0, source.width - crop_width)
    top = random.uniform(0, source.height - crop_height)
    box = (left, top, left + crop_width, top + crop_height)
    image = source.resize((width, height), Image.Resampling.BICUBIC, box)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(*_COLOUR_JITTER_RANGE))
    pixels = np.asarray(image)[:, :: random.choice((1, -1))]
    if random.random() < _CHANNEL_SHUFFLE_PROBABILITY:
        pixels = pixels[..., random.permutation(3)]
    return pixels
