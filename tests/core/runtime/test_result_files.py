import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder
from helpers.sample_data import PIXELS, SAMPLES, read_samples, write_file
from isp2npu import InputError


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    builder = GraphBuilder((1, 3, 8, 8))
    source = builder.model(builder.conv(builder.x, 3, 2))
    return isp2npu.compile(source, calib=SAMPLES, std=255, effort="fast", threads=1).model


def list_results(directory="out"):
    return sorted(path.name.split(".")[0] for path in Path(directory).glob("*.npy"))


def test_results_are_named_after_their_inputs(model):
    inputs = {"a.npy": SAMPLES[:1], "b.npy": SAMPLES[1:2], "c.npy": SAMPLES[2:]}
    for name in [*inputs, "a.npy"]:
        isp2npu.run(model, write_file(name, inputs[name]), "out", threads=1)
    isp2npu.run(model, [write_file(f"{name}/0.png", PIXELS[0]) for name in "de"], "out", threads=1)
    assert list_results() == ["a", "b", "c_0", "c_1", "d_0", "e_0"]
    expected = [
        next(iter(result.outputs.values())) for result in isp2npu.run(model, SAMPLES, threads=1)
    ]
    assert np.array_equal([np.load(path) for path in sorted(Path("out").glob("[abc]*"))], expected)


@pytest.mark.parametrize("argument", ["output", "vectors"])
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_result_with_different_content_is_backed_up(model, argument, is_in_memory):
    first, second = (
        PIXELS[index] if is_in_memory else write_file(f"{index}/0.png", PIXELS[index])
        for index in range(2)
    )
    options = {"threads": 1, argument: "out"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(2):
            isp2npu.run(model, first, **options)
    first_contents = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert all(name.endswith(".npy") for name in first_contents)
    for data in (second, first):
        with pytest.warns(UserWarning, match=r"renamed to .*\.npy\.bak") as records:
            isp2npu.run(model, data, **options)
        assert len(records) == 1
    assert len(list(Path("out").iterdir())) == 3 * len(first_contents)
    for name, content in first_contents.items():
        assert Path("out", name).read_bytes() == Path("out", f"{name}.bak").read_bytes() == content
        assert Path("out", f"{name}.bak1").read_bytes() != content


def test_run_does_not_overwrite_its_input(model):
    path = write_file("out/input0.npy", SAMPLES)
    with pytest.raises(InputError, match="over the input"):
        isp2npu.run(model, path, vectors="out")
    assert np.array_equal(np.load(path), SAMPLES)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_many_npy_files_need_few_descriptors_and_stat_calls(model, monkeypatch):
    paths = [write_file(f"set/{index}.npy", SAMPLES[0]) for index in range(100)]
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    samples = read_samples(paths)
    assert len(list(Path("/dev/fd").iterdir())) <= descriptor_count and len(samples) == 100
    isp2npu.run(model, paths, "out", threads=1)
    stat_calls, stat = [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **options: stat_calls.append(path) or stat(path, **options)
    )
    isp2npu.run(model, paths, "out", threads=1)
    assert 0 < stat_calls.count(paths[0]) < 10
