import pytest

from isp2npu import InputError
from isp2npu.data.box_labels import read_annotations
from isp2npu.data.class_labels import read_class_labels
from isp2npu.data.samples import Samples


def parse_labels(directory, text, sample_names):
    (directory / "labels.csv").write_text(text, encoding="utf-8")
    return read_class_labels(directory / "labels.csv", Samples(sample_names, dict), 300).tolist()


def test_box_labels_come_from_the_images_split(tmp_path):
    for class_index, split in enumerate(("test", "val")):
        (tmp_path / "labels" / split).mkdir(parents=True)
        (tmp_path / "labels" / split / "1.txt").write_text(f"{class_index} 0.5 0.5 1 1")
    (tmp_path / "labels/val/2.txt").write_text("1 0.5 0.5 1 1")
    names = ["/images/test/1.jpg", "/images/val/1.jpg", "/images/test/2.jpg"]
    for root in (tmp_path, tmp_path / "labels"):
        classes = [entry.rows[:, 0].tolist() for entry in read_annotations(root, names, 2)]
        assert classes == [[0], [1], []]
    with pytest.raises(InputError, match=r"2\.txt is in a directory of another name"):
        read_annotations(tmp_path / "labels", names[2:], 2)
    with pytest.raises(InputError, match="labels of both"):
        read_annotations(tmp_path / "labels/val", names, 2)


def test_names_match_in_any_unicode_normal_form(tmp_path):
    (tmp_path / "b\xe4r.txt").write_text("1 0.5 0.5 1 1")
    assert read_annotations(tmp_path, ["ba\u0308r.jpg"], 2)[0].rows[:, 0].tolist() == [1]
    assert parse_labels(tmp_path, "b\xe4r.jpg,7", ["ba\u0308r.jpg"]) == [7]


def test_kitti_neighbouring_classes_are_ignored(tmp_path):
    names = ("Car", "Van", "Person_sitting", "Tram")
    (tmp_path / "1.txt").write_text("\n".join(f"{name} 0 0 0 1 2 3 4" for name in names))
    (annotation,) = read_annotations(tmp_path, ["1.png"], 3)
    assert annotation.rows[:, [0, 5]].tolist() == [[0, 0], [0, 1], [1, 1]]
    (tmp_path / "1.txt").write_text("Forklift 0 0 0 1 2 3 4")
    with pytest.raises(InputError, match="line 1: 'Forklift' is not a KITTI class"):
        read_annotations(tmp_path, ["1.png"], 3)
