from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from helpers.graph_builder import build_classifier, compile_model, generate_feeds
from helpers.sample_data import PIXELS, SAMPLES, read_samples, read_values, write_file
from isp2npu import InputError


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_iterator_is_consumed_only_up_to_sample_limit():
    model, read_calls = build_classifier(), []

    def generate_endless_feeds():
        while True:
            read_calls.append(None)
            yield generate_feeds(model, 1, seed=len(read_calls))[0]

    compile_model(model, calib=generate_endless_feeds(), samples=20)
    assert len(read_calls) == 20


def test_every_page_of_a_tiff_stack_is_a_sample():
    frames = PIXELS[:, 0].astype(np.uint16) * 9
    tifffile.imwrite("stack.tif", frames, photometric="minisblack")
    assert np.array_equal(read_values("stack.tif", (1, 1, 8, 8), std=1)[:, 0], frames)
    assert read_samples("stack.tif", std=1).names[3] == "stack#3.tif"


def test_directories_and_lists_of_npy_files():
    for index, values in enumerate((SAMPLES[0], SAMPLES[1:2], SAMPLES[2:])):
        write_file(f"set/{index}.npy", values)
    Path("list.txt").write_text("set/0.npy\nset/1.npy\nset/2.npy")
    for data in ("set", "list.txt"):
        assert np.array_equal(read_values(data, std=255), SAMPLES)
    write_file("set/preview.png", PIXELS[0])
    with pytest.raises(InputError, match=r"3 \.npy files and 1 images"):
        read_values("set", std=255)


def test_directory_of_npy_depth_frames():
    write_file("set/0.npy", np.full((4, 4), 1.5, np.float32))
    assert (read_values("set", (1, 1, 8, 8), std=10, depth_scale=1000) == 150).all()


@pytest.mark.parametrize("targets", [torch.arange(4), torch.zeros(4, 3, 8, 8)])
def test_datasets_and_data_loaders_drop_their_targets(targets):
    dataset = torch.utils.data.TensorDataset(torch.tensor(SAMPLES, requires_grad=True), targets)
    for data in (dataset, torch.utils.data.DataLoader(dataset, 3)):
        assert np.array_equal(read_values(data), SAMPLES)
        assert np.array_equal(read_values({"x": data}), SAMPLES)


@pytest.mark.parametrize(
    ("data", "message"),
    [(5, "type int"), ([[[1], [1, 2]]], "not an array"), ([{"x": SAMPLES}, {}], "keys")],
)
def test_unsupported_data_types_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        read_values(data)


def test_files_lists_everything_that_is_read():
    image, array = write_file("set/image/a.png", PIXELS[0]), write_file("a.npy", SAMPLES[:1])
    depth = write_file("set/depth/a.png", PIXELS[0, 0].astype(np.uint16))
    Path("list.txt").write_text(str(image))
    np.savez("all.npz", x=SAMPLES)
    samples = read_samples({"x": "list.txt", "y": array}, names="xy", std=1)
    assert set(samples.select([0]).files) == {Path("list.txt"), image, array}
    assert set(read_samples("set", (1, 4, 8, 8), std=1).files) == {image, depth}
    assert read_samples("all.npz").files == (Path("all.npz"),)
