import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from isp2npu import InputError
from isp2npu.data.images import read_image

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PIXELS = np.random.default_rng(0).integers(0, 1024, (6, 8, 3), np.uint16)
PIXELS_8_BIT = (PIXELS >> 2).astype(np.uint8)


def assert_decodes_to(path, expected):
    np.testing.assert_array_equal(read_image(path), expected, strict=True)


def test_colour_modes_and_exif_rotation_decode_to_rgb(tmp_path):
    image = Image.fromarray(RGB_IMAGE)
    for mode in ("RGBA", "CMYK"):
        image.convert(mode).save(tmp_path / "a.tif")
        assert np.array_equal(read_image(tmp_path / "a.tif"), RGB_IMAGE)
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    indexed.putpalette(RGB_IMAGE.tobytes())
    indexed.save(tmp_path / "p.png")
    assert np.array_equal(read_image(tmp_path / "p.png"), RGB_IMAGE)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB_IMAGE)).save(tmp_path / "r.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "r.png"), RGB_IMAGE)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_files_keep_their_low_byte(tmp_path, channels, suffix):
    pixels = RGB_IMAGE[..., :channels].astype(np.uint16) * 251
    imagecodecs.imwrite(tmp_path / f"d.{suffix}", pixels.squeeze())
    assert np.array_equal(read_image(tmp_path / f"d.{suffix}"), pixels)


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
@pytest.mark.parametrize("signature", ["P2", "P3", "P5", "P6"])
def test_netpbm_values_are_not_rescaled(tmp_path, signature, max_value):
    expected = PIXELS[..., : 3 if signature in ("P3", "P6") else 1]
    raster = expected.astype(">u2").tobytes()
    if signature in ("P2", "P3"):
        raster = " ".join(map(str, expected.flat)).encode()
    path = tmp_path / "image.pnm"
    path.write_bytes(f"{signature}\n# comment\n8 6\n{max_value}\n".encode() + raster)
    assert_decodes_to(path, expected)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"image\.pnm"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["avif", "jp2"])
def test_10_bit_images_keep_their_values(tmp_path, suffix):
    options = {"level": 100} if suffix == "avif" else {"reversible": True}
    encode = imagecodecs.avif_encode if suffix == "avif" else imagecodecs.jpeg2k_encode
    (tmp_path / f"image.{suffix}").write_bytes(encode(PIXELS, bitspersample=10, **options))
    assert_decodes_to(tmp_path / f"image.{suffix}", PIXELS)


@pytest.mark.parametrize("channel_count", [2, 4])
def test_16_bit_png_drops_alpha(tmp_path, channel_count):
    expected = PIXELS[..., : channel_count - 1]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([expected, PIXELS[..., 0]])))
    assert_decodes_to(tmp_path / "a.png", expected)


@pytest.mark.parametrize("expected", [PIXELS, PIXELS_8_BIT, PIXELS.astype(np.float32)])
def test_planar_big_endian_tiff_is_interleaved(tmp_path, expected):
    options = {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}
    tifffile.imwrite(tmp_path / "a.tif", expected.transpose(2, 0, 1), compression="lzw", **options)
    assert_decodes_to(tmp_path / "a.tif", expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, orientation):
    image = Image.fromarray(PIXELS_8_BIT)
    exif = image.getexif()
    exif[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    stored_values = PIXELS_8_BIT.astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stored_values, extratags=[(274, "H", 1, orientation)])
    assert_decodes_to(tmp_path / "a.tif", expected.astype(np.uint16))
    Image.fromarray(stored_values[..., 0]).save(tmp_path / "a.png", exif=exif)
    assert_decodes_to(tmp_path / "a.png", expected[..., :1].astype(np.uint16))
    image.convert("CMYK").save(tmp_path / "cmyk.tif", exif=exif)
    assert_decodes_to(tmp_path / "cmyk.tif", expected)
    image.save(tmp_path / "a.avif", exif=exif, quality=100, subsampling="4:4:4")
    np.testing.assert_allclose(read_image(tmp_path / "a.avif").astype(int), expected, atol=4)


def test_tiff_thumbnail_is_not_a_page(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PIXELS_8_BIT[::2, ::2], subfiletype=1)
    tifffile.imwrite(path, PIXELS, append=True)
    assert_decodes_to(path, PIXELS)
    tifffile.imwrite(path, PIXELS, append=True)
    with pytest.raises(InputError, match="2 pages"):
        read_image(path)
