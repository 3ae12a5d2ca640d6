"""Fixtures that all test directories share."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from helpers.graph_builder import build_classifier, generate_feeds
from isp2npu.cli.commands import main
from isp2npu.data.photos import generate_photo


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Return a function that runs a command line and asserts its exit code.

    The working directory is temporary, and contains model.onnx, x.npy and images/.
    """
    monkeypatch.chdir(tmp_path)
    model = build_classifier()
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in generate_feeds(model, 48)]))
    Path("images").mkdir()
    for index in range(24):
        Image.fromarray(generate_photo(index, 5, 20, 24)).save(f"images/{index:02}.png")

    def run_command(command_line, code=0):
        result = CliRunner().invoke(main, command_line, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run_command


@pytest.fixture
def real_data():
    """Return the directory of real models and datasets, or skip the test."""
    if "ISP2NPU_DATA" not in os.environ:
        pytest.skip("ISP2NPU_DATA is not set")
    return Path(os.environ["ISP2NPU_DATA"])
