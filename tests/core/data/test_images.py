import numpy as np
import pytest
import tifffile
from PIL import Image

from isp2npu import InputError
from isp2npu.data.images import find_images, read_image

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PIXELS = np.random.default_rng(0).integers(0, 1024, (6, 8, 3), np.uint16)
PIXELS_8_BIT = (PIXELS >> 2).astype(np.uint8)


def test_find_images_handles_unicode_links_and_list_files(tmp_path):
    (tmp_path / "größe 1").mkdir()
    expected = [tmp_path / "b.PNG", tmp_path / "größe 1/a.JPEG"]
    for path in expected:
        Image.fromarray(RGB_IMAGE).save(path, "PNG")
    for file_name in ("Thumbs.db", "._b.PNG", "notes.md"):
        (tmp_path / file_name).write_text("x")
    (tmp_path / "größe 1/up").symlink_to(tmp_path)
    assert find_images(tmp_path) == expected
    (tmp_path / "list.txt").write_bytes('b.PNG\r\n\r\n"größe 1\\a.JPEG"\r\n'.encode("utf-8-sig"))
    assert find_images(tmp_path / "list.txt") == expected
    assert np.array_equal(read_image(expected[1]), RGB_IMAGE)


@pytest.mark.parametrize("suffix", ["heic", "DNG"])
def test_unsupported_formats_are_refused_by_name(tmp_path, suffix):
    Image.fromarray(PIXELS_8_BIT).save(tmp_path / "a.jpg")
    tifffile.imwrite(tmp_path / f"a.{suffix}", PIXELS_8_BIT)
    assert find_images(tmp_path) == [tmp_path / "a.jpg"]
    with pytest.raises(InputError, match=f"{suffix.lower()} is not supported"):
        read_image(tmp_path / f"a.{suffix}")
    (tmp_path / f"b.{suffix}").touch()
    with pytest.raises(InputError, match=rf"1 \.{suffix.lower()}.*b\.{suffix}"):
        find_images(tmp_path)


def test_list_file_error_names_the_line(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "list.txt").write_text("a.jpg\n\na.jpg 3\n")
    with pytest.raises(InputError, match=r"line 3.*'a\.jpg 3'"):
        find_images(tmp_path / "list.txt")
