import json

import pytest

from isp2npu import InputError
from isp2npu.data.box_labels import read_annotations


def read_coco_rows(directory, categories, class_count=80, **overrides):
    content = {
        "images": [{"id": 1, "file_name": "test/1.jpg"}, {"id": 2, "file_name": "val/1.jpg"}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories, 1)],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]} | overrides],
    }
    (directory / "coco.json").write_text(json.dumps(content))
    return read_annotations(directory / "coco.json", ["/test/1.jpg"], class_count)[0].rows.tolist()


@pytest.mark.parametrize(
    ("categories", "class_count", "expected"),
    [(["car"], 80, 2), (["Teddy_Bear", "car"], 80, 77), (["car", "person"], 2, 0)],
)
def test_coco_categories_map_to_classes(tmp_path, categories, class_count, expected):
    assert read_coco_rows(tmp_path, categories, class_count) == [[expected, 1, 2, 4, 6, 0]]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("forklift", {}, "'forklift', is not one of COCO's"),
        ("car", {"image_id": 9}, r"annotations\[0\]: image_id 9"),
        ("car", {"category_id": 9}, "category_id 9"),
        ("car", {"bbox": [1, 2, -3, 4]}, "negative size"),
    ],
)
def test_inconsistent_coco_files_are_refused(tmp_path, name, overrides, message):
    with pytest.raises(InputError, match=message):
        read_coco_rows(tmp_path, [name], **overrides)
