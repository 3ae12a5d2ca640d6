import numpy as np
import pytest
from PIL import Image

from helpers.sample_data import read_values, write_file
from isp2npu import InputError
from isp2npu.data.bayer import is_bayer_mosaic
from isp2npu.data.photos import generate_photo


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("offset", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_bayer_mosaic_is_refused_for_an_rgb_input(offset):
    channels = np.roll(np.tile([[0, 1], [1, 2]], (32, 32)), offset, (0, 1))[..., None]
    raw_rgb = (generate_photo(0, 0, 64, 64) * [2, 4, 3]).astype(np.uint16)
    path = write_file("raw.png", np.take_along_axis(raw_rgb, channels, 2)[..., 0])
    with pytest.raises(InputError, match=r"raw\.png looks like a Bayer mosaic"):
        read_values(path, std=1)
    assert read_values(path, (1, 1, 64, 64), std=1).shape == (1, 1, 64, 64)


def test_grey_images_are_not_mosaics():
    random = np.random.default_rng(0)
    planes = [
        generate_photo(index, 0, side, side)[..., 1] for index in range(32) for side in (32, 128)
    ]
    grey = planes[1]
    noise = random.integers(1, 256, grey.shape)
    planes += [
        noise,
        noise * (random.random(grey.shape) < 0.02),
        grey + np.arange(128) % 2 * 20,
        np.asarray(Image.fromarray(grey).convert("1")),
    ]
    assert not any(map(is_bayer_mosaic, planes))
