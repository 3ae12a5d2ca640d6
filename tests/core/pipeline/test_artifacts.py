"""Replacement of the artifacts beside a compiled model."""

from pathlib import Path

import onnx

from isp2npu.pipeline.artifacts import record_artifacts, replace_outputs

COMPILE = "compile model.onnx --mean 120 --std 60 --samples 12 --effort fast --threads 1"


def write_model(path, artifacts, sources=()):
    model = onnx.ModelProto()
    record_artifacts(model, artifacts)
    contents = {path.with_suffix(suffix): content for suffix, content in artifacts.items()}
    return replace_outputs(path, artifacts, {path: model.SerializeToString(), **contents}, sources)


def read_other_files(path):
    return {other.name: other.read_bytes() for other in path.parent.iterdir() if other != path}


def test_recompilation_removes_split_files(shell):
    shell(f"{COMPILE} --calib images -o out.onnx --pass visionisp --split")
    assert len(list(Path().glob("out.*"))) == 3
    Path("out.tosa").write_text("unrelated")
    shell(f"{COMPILE} --calib images -o out.onnx")
    assert sorted(map(str, Path().glob("out.*"))) == ["out.onnx", "out.tosa"]


def test_artifacts_follow_segment_count(tmp_path):
    path = tmp_path / "out.onnx"
    write_model(path, {".0.tosa": b"a", ".1.tosa": b"b"})
    assert write_model(path, {".tosa": b"c"}) == []
    assert write_model(path, {".tosa": b"d"}) == []
    assert read_other_files(path) == {"out.tosa": b"d"}


def test_edited_and_unrelated_files_are_backed_up(tmp_path):
    path = tmp_path / "out.onnx"
    write_model(path, {".0.tosa": b"a"})
    for name in ("out.0.tosa", "out.tosa", "out.tosa.bak"):
        (tmp_path / name).write_text(name)
    assert len(write_model(path, {".tosa": b"new"})) == 2
    assert read_other_files(path) == {
        "out.0.tosa.bak": b"out.0.tosa",
        "out.tosa": b"new",
        "out.tosa.bak": b"out.tosa.bak",
        "out.tosa.bak1": b"out.tosa",
    }


def test_old_artifact_that_is_now_an_input_is_kept(tmp_path):
    path = tmp_path / "out.onnx"
    write_model(path, {".isp.onnx": b"a"})
    write_model(path, {}, [tmp_path / "out.isp.onnx"])
    assert read_other_files(path) == {"out.isp.onnx": b"a"}


def test_artifacts_of_model_without_digests_are_backed_up(tmp_path):
    path, model = tmp_path / "out.onnx", onnx.ModelProto()
    settings = {"isp2npu.recipe": '{"split": true}', "isp2npu.profile": '{"emit": {"tosa": {}}}'}
    onnx.helper.set_model_props(model, settings)
    onnx.save(model, path)
    for name in ("out.isp.onnx", "out.1.tosa", "out.custom.tosa"):
        (tmp_path / name).touch()
    write_model(path, {})
    assert set(read_other_files(path)) == {"out.isp.onnx.bak", "out.1.tosa.bak", "out.custom.tosa"}
