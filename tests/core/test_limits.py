"""Oversized and unsafe inputs are refused before they are processed."""

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import isp2npu
from helpers.graph_builder import GraphBuilder, build_classifier, compile_model
from isp2npu.data import images


def test_oversized_tensor_is_refused_before_execution():
    builder = GraphBuilder((1, 3, 4, 4))
    model = builder.model(builder.Expand(builder.x, [1 << 20, 1 << 10, 3, 4, 4]))
    with pytest.raises(isp2npu.InputError, match="limit"):
        compile_model(model)
    with pytest.raises(isp2npu.InputError, match="limit"):
        isp2npu.compile(build_classifier((1, 3, "h", "w")), std=1, size=(90_000, 90_000))


def test_deeply_nested_subgraphs_are_refused():
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    node = helper.make_node("Identity", ["x"], ["y"])
    else_branch = helper.make_graph([node], "flat", [], [result])
    for _ in range(18):
        body = helper.make_graph([node], "body", [], [result])
        node = helper.make_node("If", ["c"], ["y"], then_branch=body, else_branch=else_branch)
    model = build_classifier()
    model.graph.node.append(node)
    with pytest.raises(isp2npu.InputError, match="16 deep"):
        isp2npu.inspect(model)


def test_oversized_image_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 99)
    Image.new("L", (10, 10)).save(tmp_path / "a.png")
    with pytest.raises(isp2npu.InputError, match="more than 99 pixels"):
        images.read_image(tmp_path / "a.png")


def test_pickled_array_is_refused(shell):
    np.save("objects.npy", np.array([{"a": 1}], object))
    assert "numbers" in shell("compile model.onnx --calib objects.npy", 2).stderr


def test_model_or_profile_cannot_load_pass_from_file(tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = build_classifier()
    helper.set_model_props(model, {"isp2npu.needs_pass": f"{tmp_path / 'code.py'}:X"})
    target = isp2npu.Target(name="chip", passes=(f"{tmp_path / 'code.py'}:X",))
    for arguments in ((model,), (build_classifier(), target)):
        with pytest.raises(isp2npu.InputError, match="Unknown pass"):
            compile_model(*arguments)
    assert not (tmp_path / "ran").exists()
