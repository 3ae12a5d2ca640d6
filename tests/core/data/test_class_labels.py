from pathlib import Path

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import build_classifier, compile_model, generate_feeds
from isp2npu.data.class_labels import read_class_labels
from isp2npu.data.samples import Samples
from isp2npu.graph.session import Session

NAMED_SAMPLES = Samples(
    ["set/cats/a 1.JPG", "set/dogs/b.png", "set/dogs/c.png"], dict, are_images=True
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b.png 3\nc.png 1", "1-based"),
        ("z.png 1", "match no sample"),
        ("b.png 1\nc.png dog", "line 2"),
        ("b.png,n/a\nc.png,1", "line 1"),
        ("b.png,1,2\nc.png,1,0", "heading 'label'"),
        ("b.png 1\nb.png 2", "two different labels"),
        ("0\n1", "each of 3 samples"),
    ],
)
def test_invalid_labels_are_refused(tmp_path, text, message):
    (tmp_path / "l.txt").write_text(text)
    with pytest.raises(isp2npu.InputError, match=message):
        read_class_labels(tmp_path / "l.txt", NAMED_SAMPLES, 3)


def test_class_directories_are_indexed_in_sorted_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cats", "dogs"):
        Path("set", name).mkdir(parents=True)
    assert read_class_labels("set", NAMED_SAMPLES, 2).tolist() == [0, 1, 1]
    with pytest.raises(isp2npu.InputError, match="2 class directories and the model 1000"):
        read_class_labels("set", NAMED_SAMPLES, 1000)


def test_verify_computes_top1_from_labels():
    model = build_classifier()
    samples = generate_feeds(model, 20, seed=4)
    labels = np.array([next(iter(Session(model)(feed).values())).argmax() for feed in samples])
    labels[:5] = (labels[:5] + 3) % 10
    (score,) = isp2npu.verify(model, compile_model(model).model, samples, labels).outputs
    assert score.float_top1 == 75 and score.top1 >= 60
