"""Reading depth files."""

import numpy as np
import pytest
from PIL import Image

import isp2npu
from helpers.depth_data import generate_depth_frames
from isp2npu.data.depth_dataset import read_depth


def test_all_formats_give_same_raw_values(tmp_path):
    depth = generate_depth_frames(1)[0, 0]
    for suffix in ("png", "pgm", "tiff"):
        Image.fromarray(depth).save(tmp_path / f"d.{suffix}")
        assert np.array_equal(read_depth(tmp_path / f"d.{suffix}")[..., 0], depth)
    np.save(tmp_path / "d.npy", np.where(depth, depth / 1000, np.nan))
    assert np.array_equal(read_depth(tmp_path / "d.npy", 1000)[..., 0], depth)
    with pytest.raises(isp2npu.InputError, match="--depth-scale"):
        read_depth(tmp_path / "d.npy")
    Image.fromarray(np.uint8(depth >> 8)).save(tmp_path / "bytes.png")
    with pytest.raises(isp2npu.InputError, match="8-bit"):
        read_depth(tmp_path / "bytes.png")
