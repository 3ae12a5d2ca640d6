"""Image decoders that keep the stored bit depth, which Pillow reduces or rescales."""

import re
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile

from isp2npu.support.typing import Array

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class TiffPage:
    """One image of a TIFF file. With `offset`, reading it does not scan the earlier pages."""

    index: int
    offset: int
    pixel_count: int


def is_tiff(path: Path) -> bool:
    """Return whether `path` starts with a TIFF or BigTIFF signature."""
    with path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


def list_tiff_pages(path: Path) -> list[TiffPage]:
    """Return the pages of a TIFF file, without thumbnails and transparency masks."""
    with tifffile.TiffFile(path) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        full_pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        if not full_pages:
            raise ValueError("it has no pages")
        return [TiffPage(p.index, p.offset, p.imagelength * p.imagewidth) for p in full_pages]


def decode_tiff(path: Path, location: TiffPage) -> Array:
    """Return one page of a TIFF file as upright [height, width, 1 or 3] values."""
    with tifffile.TiffFile(path) as tiff:
        tiff.filehandle.seek(location.offset)
        page = tifffile.TiffPage(tiff, location.index)
        is_direct = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        bit_depth = np.min(page.bitspersample)
        if bit_depth < 8 or (bit_depth == 8 and not is_direct):
            # Pillow converts palette, CMYK, YCbCr and bilevel pages, and applies the orientation.
            with Image.open(path) as image:
                image.seek(location.index)
                image.load()
                return np.atleast_3d(_convert_mode(image))
        is_supported = is_direct or page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        if not is_supported or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise ValueError(
                f"it is not grey or RGB: photometric={page.photometric!r}, shape={page.shape}"
            )
        pixels = page.asarray(maxworkers=1)
        if "S" in page.axes:
            pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
        if pixels.dtype.kind == "f":
            pixels = pixels.astype(np.float32)
        elif pixels.dtype not in (np.uint8, np.uint16):
            pixels = pixels.astype(np.int64 if pixels.itemsize > 2 else np.int32)
        return _orient_pixels(pixels, page.tags.valueof("Orientation", 1))


def decode_image(path: Path, image: ImageFile.ImageFile) -> Array:
    """Return `image`, opened from `path` and not yet loaded, as upright [height, width, 1 or 3]."""
    decoder_arguments = image.tile[0].args if image.tile else None
    match image.format, decoder_arguments:
        case "PNG", str(raw_mode) if ";16" in raw_mode:
            pixels = imagecodecs.png_decode(path.read_bytes())
        case "AVIF", _:
            pixels = imagecodecs.avif_decode(path.read_bytes(), index=0, numthreads=1)
        case "JPEG2000", _:
            pixels = imagecodecs.jpeg2k_decode(path.read_bytes())
        case "PPM", (_, int(max_value)) if max_value > 255:
            pixels = _decode_netpbm(path, image)
        case _:
            pixels = _convert_mode(image)
    return _orient_pixels(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))


def _decode_netpbm(path: Path, image: ImageFile.ImageFile) -> Array:
    """Decode a PGM or PPM file with maxval above 255, without rescaling to that maxval."""
    (tile,) = image.tile
    raster = path.read_bytes()[tile.offset :]
    shape = image.height, image.width, len(image.getbands())
    value_count = int(np.prod(shape))
    if tile.codec_name == "ppm_plain":
        values = np.array(list(map(int, re.sub(rb"#.*", b"", raster).split()[:value_count])))
        return values.astype(np.uint16, casting="same_value").reshape(shape)
    return np.frombuffer(raster, ">u2", value_count).astype(np.uint16).reshape(shape)


def _convert_mode(image: Image.Image) -> Array:
    if image.mode.startswith("I"):
        is_16_bit = ";16" in image.mode or image.format == "PPM"
        return np.asarray(image).astype(np.uint16 if is_16_bit else np.int32)
    if image.mode not in ("F", "L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return np.asarray(image)


def _orient_pixels(pixels: Array, orientation: int) -> Array:
    """Drop the alpha channel, and apply an EXIF `orientation` from 1 to 8."""
    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_stride = -1 if orientation in (3, 4, 7, 8) else 1
    column_stride = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_stride, ::column_stride])
