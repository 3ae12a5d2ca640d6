"""Resolution of the user's data argument to the files or arrays of each input, without decoding."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from isp2npu.config.preprocessing import Preprocessing, Role
from isp2npu.data.arrays import convert_to_array, load_numpy
from isp2npu.data.depth_dataset import (
    DepthDataset,
    convert_to_depth,
    find_frames,
    infer_channel_roles,
    read_depth,
)
from isp2npu.data.image_input import ImageInput, convert_channels, get_channel_axis, resize_image
from isp2npu.data.images import SUFFIXES, find_images, list_pages, read_image
from isp2npu.data.samples import build_sample_names
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu.support.typing import Array, StrPath

type Data = StrPath | Array | Mapping[str, Any] | Iterable[Any]
"""A directory, image, list file, .npy or .npz; an array; an iterable of arrays, paths, feeds or
(input, target) pairs; or a mapping from input name to any of these."""

_MODALITIES_BY_ROLE: dict[Role, str] = {
    "rgb": "image",
    "grey": "image",
    "confidence": "confidence",
    "depth": "depth",
    "valid": "depth",
}
"""The key of `DepthDataset.directories` that each role is read from."""


@dataclass(frozen=True)
class ImageSource:
    """A sequence of images.

    Attributes:
        names: The name of each sample.
        read: Returns the [height, width, channels] images whose channels form one sample.
        files: Every file that belongs to the source.
    """

    names: list[str]
    read: Callable[[int], list[Array]]
    files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ArraySource:
    """An array of one or more samples.

    Attributes:
        load: Returns the array. A file is mapped on each call, so that no descriptor stays open.
        label: The source's name in error messages.
        files: The file that holds the array, if any, and then the list file that names it.
    """

    load: Callable[[], Array]
    label: str
    files: tuple[Path, ...] = ()


type Source = ImageSource | ArraySource
type Sources = dict[str, list[Source]]
"""The sources of each input, by name. Unlike an iterator of data, these can be read repeatedly."""


@dataclass(frozen=True)
class SourceFinder:
    """Resolves `Data` to `Sources`.

    Attributes:
        specs: The model's inputs.
        preprocessing: The settings, of which `channels` and `depth_scale` affect the sources.
        max_samples: The maximum number of items to take from an iterable.
    """

    specs: Sequence[InputSpec]
    preprocessing: Preprocessing
    max_samples: int | None

    def find_sources(self, data: Data) -> Sources:
        """Return the sources of every input.

        Raises:
            InputError: `data` is empty, ambiguous or of an unsupported type, or its names are not
                the model's inputs.
        """
        self._check_input_names(self.preprocessing.inputs)
        if isinstance(data, str | os.PathLike):
            if Path(data).suffix.lower() == ".npz":
                return self._read_archive(Path(data))
            if dataset := self._find_depth_dataset(Path(data), self.specs):
                return self._create_depth_sources(dataset)
        elif not isinstance(data, Mapping) and not hasattr(data, "shape"):
            items = self._take_items(data)
            data = _transpose_feeds(items) if isinstance(items[0], Mapping) else items
        return {
            spec.name: self._find_input_sources(spec, input_data)
            for spec, input_data in self._pair_with_inputs(data)
        }

    def _check_input_names(self, names: Iterable[str]) -> None:
        input_names = [spec.name for spec in self.specs]
        for name in names:
            if name not in input_names:
                raise make_unknown_name_error("input", name, input_names)

    def _read_archive(self, path: Path) -> Sources:
        return {
            spec.name: [ArraySource(partial(np.asarray, values), str(path), (path,))]
            for spec, values in self._pair_with_inputs(load_numpy(path))
        }

    def _take_items(self, data: Any) -> list[Any]:
        """Return the first items of an iterable or a torch Dataset, without their targets."""
        try:
            iterator = iter(data)
        except TypeError as error:
            raise InputError(
                f"The data is of type {type(data).__name__}. Pass a path, an array, a dict by "
                "input name, or an iterable of these."
            ) from error
        items = [_drop_targets(item) for item in islice(iterator, self.max_samples)]
        if not items:
            raise InputError("There are no samples in the data.")
        return items

    def _pair_with_inputs(self, data: Any) -> list[tuple[InputSpec, Any]]:
        """Return each input with its data. Data without names belongs to the only input."""
        names = [spec.name for spec in self.specs]
        if not isinstance(data, Mapping):
            data = {names[0]: data}
        if len(names) == 1 and list(data) == ["arr_0"]:  # The default key of `numpy.savez`.
            data = {names[0]: data["arr_0"]}
        self._check_input_names(data)
        if len(data) < len(names):
            raise InputError(
                f"The model has the inputs {', '.join(names)}. Give samples for each, as "
                "NAME=PATH once per input or as a .npz file or dicts with those names."
            )
        return [(spec, data[spec.name]) for spec in self.specs]

    def _find_input_sources(self, spec: InputSpec, data: Any) -> list[Source]:
        if hasattr(data, "shape"):
            return [ArraySource(cache(partial(convert_to_array, data)), "the array")]
        items = [data] if isinstance(data, str | os.PathLike) else self._take_items(data)
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return [ArraySource(partial(convert_to_array, item), "the data") for item in items]
        return [source for item in items for source in self._find_path_sources(spec, Path(item))]

    def _find_path_sources(self, spec: InputSpec, path: Path) -> Sequence[Source]:
        if not path.exists():
            raise InputError(f"Cannot read {path}: there is no such file or directory.")
        if _is_npy(path):
            return [_create_npy_source(path)]
        depth_scale = self.preprocessing.depth_scale
        if dataset := self._find_depth_dataset(path, [spec]):
            return [_create_depth_source(dataset, self._get_roles(spec), depth_scale)]
        settings = self.preprocessing.get_input_settings(spec.name)
        files = _select_sample_files(path) if path.is_dir() else find_images(path)
        listing_files = () if path.is_dir() else (path,)
        if roles := settings.channels:
            dataset = DepthDataset({"depth": path}, files)
            source = _create_depth_source(dataset, roles, depth_scale, is_flat=True)
        elif all(map(_is_npy, files)) and not _holds_raw_frame(files[0], spec, depth_scale):
            return [_create_npy_source(file, *listing_files) for file in files]
        else:
            source = _create_image_source(files, depth_scale)
        return [replace(source, files=(*source.files, *listing_files))]

    def _find_depth_dataset(self, path: Path, specs: Sequence[InputSpec]) -> DepthDataset | None:
        """Return the depth dataset at `path`, if it is one for the inputs `specs`.

        For RGB-only inputs, `depth` is an ordinary subdirectory unless an image one is beside it.
        """
        dataset = DepthDataset.from_directory(path)
        if dataset is None:
            return None
        is_rgb_only = all(self._get_roles(spec) == ("rgb",) for spec in specs)
        return None if is_rgb_only and "image" not in dataset.directories else dataset

    def _get_roles(self, spec: InputSpec) -> tuple[Role, ...]:
        channel_count = ImageInput.from_spec(spec, composite=True).channels
        stated_roles = self.preprocessing.get_input_settings(spec.name).channels
        return stated_roles or infer_channel_roles(spec, channel_count)

    def _create_depth_sources(self, dataset: DepthDataset) -> Sources:
        roles_by_input = {spec.name: self._get_roles(spec) for spec in self.specs}
        depth_inputs = [name for name, roles in roles_by_input.items() if "depth" in roles]
        if len(depth_inputs) > 1:
            raise InputError(
                f"It is not clear which of {', '.join(depth_inputs)} takes depth. "
                f"Specify the channels of the others, such as --channels {depth_inputs[1]}=grey."
            )
        return {
            name: [_create_depth_source(dataset, roles, self.preprocessing.depth_scale)]
            for name, roles in roles_by_input.items()
        }


def _create_npy_source(path: Path, *listing_files: Path) -> ArraySource:
    return ArraySource(partial(load_numpy, path), str(path), (path, *listing_files))


def _create_image_source(files: Sequence[Path], depth_scale: float) -> ImageSource:
    """Return a source with one sample per image file, or per page of a TIFF stack."""
    file_pages = [(file, list_pages(file)) for file in files]
    names = [name for file, pages in file_pages for name in build_sample_names(file, len(pages))]
    locations = [(file, page) for file, pages in file_pages for page in pages]

    def read_sample(index: int) -> list[Array]:
        pixels = read_image(*locations[index])
        if depth_scale != 1 and pixels.dtype != np.uint8:
            pixels = convert_to_depth(pixels, names[index], depth_scale)
        return [pixels]

    return ImageSource(names, read_sample, tuple(files))


def _create_depth_source(
    dataset: DepthDataset, roles: Sequence[Role], depth_scale: float, is_flat: bool = False
) -> ImageSource:
    """Return a source with one image per role, each at the size of its depth frame.

    Args:
        dataset: The files.
        roles: The content of the input's channels, in order.
        depth_scale: See `Preprocessing.depth_scale`.
        is_flat: Whether `dataset.frames` is a plain list of files, of any one modality.
    """
    reads_frames = is_flat and len({_MODALITIES_BY_ROLE[role] for role in roles}) == 1
    files_by_role = {
        role: dataset.frames if reads_frames else dataset.list_files(_MODALITIES_BY_ROLE[role])
        for role in roles
    }

    def read_role(role: Role, index: int) -> Array:
        path = files_by_role[role][index]
        if role in ("depth", "valid"):
            depth = read_depth(path, depth_scale)
            return depth if role == "depth" else np.uint8(255) * ((depth > 0) & (depth < 65535))
        pixels = convert_channels(read_image(path), 3 if role == "rgb" else 1)
        if reads_frames:
            return pixels
        return resize_image(pixels, *read_image(dataset.frames[index]).shape[:2])

    return ImageSource(
        list(map(str, dataset.frames)),
        lambda index: [read_role(role, index) for role in roles],
        tuple(file for path in dataset.directories.values() for file in find_frames(path)),
    )


def _transpose_feeds(feeds: list[Any]) -> dict[str, list[Any]]:
    """Convert a list of dicts to a dict of lists."""
    names = feeds[0].keys()
    if any(not isinstance(feed, Mapping) or feed.keys() != names for feed in feeds):
        raise InputError(f"Every sample must be a dict with the keys {list(names)}.")
    return {name: [feed[name] for feed in feeds] for name in names}


def _drop_targets(item: Any) -> Any:
    """Return `x` of a Dataset's `(x, y, ...)` or a DataLoader's `[x, y, ...]`, or else `item`."""
    if not isinstance(item, tuple | list) or not item:
        return item
    first = item[0]
    if isinstance(first, Mapping | str | os.PathLike | Image.Image):
        return first
    if not getattr(first, "ndim", 0):
        return item
    is_stack = len(item) > 2 and all(getattr(part, "shape", None) == first.shape for part in item)
    return item if is_stack else first


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _select_sample_files(directory: Path) -> list[Path]:
    """Return the images in `directory`, or its .npy files if it has no images."""
    files = find_images(directory, SUFFIXES | {".npy"})
    images = [file for file in files if not _is_npy(file)]
    # An array named after an image is its target, or a result of `run`.
    prefixes = {image.name.partition(".")[0] for image in images}
    arrays = [
        file for file in files if _is_npy(file) and file.name.partition(".")[0] not in prefixes
    ]
    if len(arrays) > len(images) > 0:
        raise InputError(
            f"{directory} has {len(arrays)} .npy files and {len(images)} images, so it is unclear "
            "which are the samples. Separate them, or pass a .txt file that lists the samples."
        )
    return images or arrays


def _holds_raw_frame(path: Path, spec: InputSpec, depth_scale: float) -> bool:
    """Return whether a .npy file is an image in [height, width] or integer HWC layout."""
    if get_channel_axis(spec) is None:
        return False
    values = load_numpy(path)
    is_integer_hwc = values.dtype.kind in "iu" and values.shape[2:] in ((1,), (3,))
    return values.ndim == 2 or is_integer_hwc or depth_scale != 1
