"""COCO JSON annotations, and the mapping from their categories to a model's classes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isp2npu.support.errors import InputError
from isp2npu.support.files import read_text

_CATEGORY_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_CLASS_NAMES = """
    person bicycle car motorcycle airplane bus train truck boat trafficlight firehydrant stopsign
    parkingmeter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella
    handbag tie suitcase frisbee skis snowboard sportsball kite baseballbat baseballglove
    skateboard surfboard tennisracket bottle wineglass cup fork knife spoon bowl banana apple
    sandwich orange broccoli carrot hotdog pizza donut cake chair couch pottedplant bed diningtable
    toilet tv laptop mouse remote keyboard cellphone microwave oven toaster sink refrigerator book
    clock vase scissors teddybear hairdrier toothbrush
""".split()  # noqa: SIM905
_CLASS_INDICES = {name: index for index, name in enumerate(_CLASS_NAMES)}
_CLASS_INDICES |= {"motorbike": 3, "aeroplane": 4, "sofa": 57, "tvmonitor": 62, "hairdryer": 78}
"""The index of each class name, including the spellings of Pascal VOC and Darknet."""


def read_coco(path: Path, class_count: int) -> dict[str, list[list[float]]]:
    """Return the rows of class, left, top, right, bottom and iscrowd for each `file_name`."""
    text = read_text(path)
    try:
        content = json.loads(text)
        used_ids = {int(entry["category_id"]) for entry in content["annotations"]}
        names = {int(entry["id"]): str(entry.get("name") or "") for entry in content["categories"]}
        if undefined_ids := used_ids - names.keys():
            raise InputError(f"{path}: category_id {min(undefined_ids)} is not in 'categories'.")
        classes = _map_categories(path, names, used_ids, class_count)
        file_names = {_format_id(image["id"]): image["file_name"] for image in content["images"]}
        rows: dict[str, list[list[float]]] = {str(name): [] for name in file_names.values()}
        if len(file_names) < len(content["images"]):
            raise InputError(f"{path}: several entries of 'images' have the same id.")
        for index, entry in enumerate(content["annotations"]):
            location = f"{path}, annotations[{index}]"
            if (image_id := _format_id(entry["image_id"])) not in file_names:
                raise InputError(f"{location}: image_id {image_id} is not in 'images'.")
            x, y, width, height = box = list(map(float, entry["bbox"]))
            if not np.isfinite(box).all() or min(width, height) < 0:
                raise InputError(f"{location}: bbox {box} is not finite or has a negative size.")
            is_crowd = float(entry.get("iscrowd") or 0)
            rows[str(file_names[image_id])].append(
                [classes[int(entry["category_id"])], x, y, x + width, y + height, is_crowd]
            )
    except InputError:
        raise
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{path} is not COCO JSON ({type(error).__name__}: {error}). "
            "For YOLO or KITTI labels, pass their directory."
        ) from error
    return rows


def _format_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _map_categories(
    path: Path, names: Mapping[int, str], used_ids: set[int], class_count: int
) -> dict[int, int]:
    """Return the model's class for each category id: by COCO's names, or else by ascending id."""
    is_coco_model = class_count == len(_CLASS_NAMES)
    classes = {
        category_id: _CLASS_INDICES[key]
        for category_id, name in names.items()
        if (key := re.sub(r"[\s_-]", "", name.casefold())) in _CLASS_INDICES
    }
    if is_coco_model and classes.keys() == names.keys():
        return classes
    if len(names) == class_count:
        return {category_id: index for index, category_id in enumerate(sorted(names))}
    message = f"{path} has {len(names)} categories, and the model {class_count} classes."
    if not is_coco_model:
        raise InputError(message)
    if not any(names.values()):
        classes = {category_id: index for index, category_id in enumerate(_CATEGORY_IDS)}
    if unknown_ids := used_ids - classes.keys():
        category_id = min(unknown_ids)
        raise InputError(
            f"{message} Category {category_id}, {names[category_id]!r}, is not one of COCO's. "
            "Rename it, or list one category for each class, in the model's order."
        )
    return classes
