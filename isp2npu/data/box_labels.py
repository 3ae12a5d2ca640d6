"""Box labels from COCO JSON, YOLO text or KITTI files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath

import numpy as np

from isp2npu.data.coco import read_coco
from isp2npu.data.samples import normalize_name
from isp2npu.support.errors import InputError
from isp2npu.support.files import read_text
from isp2npu.support.typing import Array

_KITTI_NAMES = ("car", "van", "truck", "pedestrian", "person_sitting", "cyclist", "tram", "misc")
_KITTI_CLASS_INDICES = {
    80: {"car": 2, "van": 2, "pedestrian": 0, "person_sitting": 0, "cyclist": 0},
    8: {name: index for index, name in enumerate(_KITTI_NAMES)},
    3: {"car": 0, "pedestrian": 1, "cyclist": 2},
}
"""The model's class for each KITTI name, by the model's class count."""
_KITTI_NEIGHBOURS = {"van": "car", "person_sitting": "pedestrian"}
"""The KITTI benchmark counts a detection of these as neither true nor false."""
_LABEL_DIRECTORY_PREFIXES = ("label", "annotation")
_MAX_YOLO_COORDINATE = 1.5
"""Normalized boxes may overhang the image slightly. Larger coordinates are probably pixels."""


@dataclass(frozen=True)
class Annotation:
    """The ground-truth boxes of one image.

    Attributes:
        rows: One row per box: class, left, top, right, bottom, and 1 for an ignore region.
        is_normalized: Whether coordinates are fractions of the image's sides rather than pixels.
    """

    rows: Array
    is_normalized: bool = False


def read_annotations(path: Path, names: Sequence[str], class_count: int) -> list[Annotation]:
    """Return the annotation of each image. An image without labels has no objects.

    Args:
        path: A COCO JSON file, or a directory of YOLO or KITTI text files.
        names: The paths of the images, which are matched to labels by stem.
        class_count: The number of classes that the model has.

    Raises:
        InputError: The labels are invalid or ambiguous, or match no image.
    """
    annotations: dict[PurePath, Annotation] = {}
    if path.is_dir():
        keys: list[PurePath] = [
            file.relative_to(path) for file in sorted(path.rglob("*.txt", case_sensitive=False))
        ]
    else:
        annotations = {
            PureWindowsPath(file_name): Annotation(np.reshape(rows, (-1, 6)))
            for file_name, rows in read_coco(path, class_count).items()
        }
        keys = list(annotations)
    matches = _match_images(path, keys, names)
    if path.is_dir():
        annotations = {
            key: _read_text_annotation(path / key, class_count) for key in matches.values()
        }
    empty = Annotation(np.zeros((0, 6)))
    return [annotations[matches[name]] if name in matches else empty for name in names]


def _match_images(
    path: Path, keys: Sequence[PurePath], image_names: Sequence[str]
) -> dict[str, PurePath]:
    """Return, for each labelled image, its label file in `path` or its COCO `file_name`."""
    keys_by_stem: dict[str, list[PurePath]] = defaultdict(list)
    images_by_key: dict[PurePath, str] = {}
    for key in keys:
        keys_by_stem[normalize_name(key.stem)].append(key)
    for name in image_names:
        candidates = keys_by_stem.get(normalize_name(Path(name).stem), [])
        # A COCO file_name often has the directories of the machine that wrote it.
        if path.is_dir() or len(candidates) > 1:
            candidates = _select_by_directory(candidates, Path(name).absolute())
        if len(candidates) > 1:
            raise InputError(
                f"In {path}, both {candidates[0]} and {candidates[1]} could label {name}."
            )
        for key in candidates:
            if images_by_key.setdefault(key, name) != name:
                raise InputError(
                    f"In {path}, {key} could be the labels of both {images_by_key[key]} and {name}."
                )
    if not images_by_key:
        rejected_keys = [
            key
            for name in image_names
            for key in keys_by_stem.get(normalize_name(Path(name).stem), [])
        ]
        hint = f" {rejected_keys[0]} is in a directory of another name." if rejected_keys else ""
        if rejected_keys and path.is_dir():
            hint += f" If that one is right, pass --labels {path / rejected_keys[0].parent}."
        raise InputError(
            f"The labels in {path} match no image; the first is called {image_names[0]}.{hint}"
        )
    return {name: key for key, name in images_by_key.items()}


def _select_by_directory(keys: Sequence[PurePath], image: Path) -> list[PurePath]:
    """Return the most specific of `keys` whose directories, such as a split, `image` is in too."""
    image_directories = {normalize_name(part) for part in image.parent.parts}
    depths = {}
    for key in keys:
        parts = {normalize_name(part) for part in key.parent.parts}
        if all(part.startswith(_LABEL_DIRECTORY_PREFIXES) for part in parts - image_directories):
            depths[key] = len(parts & image_directories)
    return [key for key, depth in depths.items() if depth == max(depths.values())]


def _read_text_annotation(path: Path, class_count: int) -> Annotation:
    rows, relative = [], False
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        cells = line.split()
        try:
            if cells and cells[0][0].isalpha() and len(cells) >= 8:
                rows += _parse_kitti_rows(cells, class_count)
            elif cells and cells[0][0] != "#":
                rows.append(_parse_yolo_row(_parse_coordinates(cells), class_count))
                relative = True
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from error
    return Annotation(np.reshape(rows, (-1, 6)), relative)


def _parse_coordinates(cells: Sequence[str | float]) -> list[float]:
    values = list(map(float, cells))
    if not np.isfinite(values).all():
        raise ValueError(f"the box {values} is not finite")
    return values


def _parse_yolo_row(values: list[float], class_count: int) -> list[float]:
    if len(values) != 5 or max(values[1:]) > _MAX_YOLO_COORDINATE:
        raise ValueError("expected `class cx cy w h`, as fractions of the image, or a KITTI line")
    label, x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError(f"the width {width:g} or the height {height:g} is negative")
    if label not in range(class_count):
        hint = " They look 1-based." if label == class_count else ""
        raise ValueError(f"the model's classes are 0 to {class_count - 1}, not {label:g}.{hint}")
    return [label, x - width / 2, y - height / 2, x + width / 2, y + height / 2, 0]


def _parse_kitti_rows(cells: list[str], class_count: int) -> list[list[float]]:
    if class_count not in _KITTI_CLASS_INDICES:
        raise ValueError(
            f"KITTI labels need a model of 3, 8 or COCO's 80 classes, not {class_count}"
        )
    class_indices, name, box = (
        _KITTI_CLASS_INDICES[class_count],
        cells[0].lower(),
        _parse_coordinates(cells[4:8]),
    )
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"columns 5 to 8, {box}, are not left, top, right and bottom")
    if name == "dontcare":
        return [[label, *box, 1] for label in set(class_indices.values())]
    if name not in _KITTI_NAMES:
        raise ValueError(f"'{cells[0]}' is not a KITTI class: {', '.join(_KITTI_NAMES)}, dontcare")
    if name in class_indices:
        return [[class_indices[name], *box, 0]]
    return [[class_indices[_KITTI_NEIGHBOURS[name]], *box, 1]] if name in _KITTI_NEIGHBOURS else []
