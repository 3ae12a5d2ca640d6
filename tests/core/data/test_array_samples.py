import numpy as np
import pytest
import torch

from helpers.sample_data import PIXELS, read_values, write_file
from isp2npu import InputError


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("bgr", [False, True])
def test_integer_arrays_are_normalized_like_images(bgr):
    options = {"mean": (1, 2, 3), "std": (4, 5, 6), "bgr": bgr}
    paths = [write_file(f"{index}.png", pixels) for index, pixels in enumerate(PIXELS)]
    expected = read_values(paths, **options)
    for data in (PIXELS, write_file("x.npy", PIXELS), torch.from_numpy(PIXELS), expected):
        assert np.array_equal(read_values(data, **options), expected)
    actual = read_values(PIXELS.transpose(0, 2, 3, 1), (1, 8, 8, 3), **options)
    assert np.array_equal(actual, expected.transpose(0, 2, 3, 1))


def test_normalization_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="look like raw pixels"):
        read_values(PIXELS.astype(np.float32), std=255)
    with pytest.raises(InputError, match="no channel axis"):
        read_values(PIXELS.reshape(4, -1), (1, 192), std=255)
