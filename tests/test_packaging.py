"""The wheel, and the installation of a plugin package."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import isp2npu

ROOT = Path(__file__).parents[1]


def install_package(project, directory):
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*command, "--target", directory, project], check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(directory)}


def test_installed_example_pass_is_discovered(shell, tmp_path):
    environment = install_package(ROOT / "examples/white_balance", tmp_path / "site")
    command_line = "compile model.onnx --calib x.npy --pass white-balance:red=1.01 --json"
    output = subprocess.check_output(
        [sys.executable, "-m", "isp2npu", *command_line.split()], env=environment
    )
    assert json.loads(output)["passes"][:3] == ["canonicalize", "white-balance", "canonicalize"]


def test_wheel_contains_all_packages_and_profiles(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    packages = {name.split("/")[0] for name in names if name.endswith("__init__.py")}
    assert packages == {"isp2npu", "isp2npu_models", "isp2npu_passes", "isp2npu_targets"}
    assert all(
        f"isp2npu_targets/profiles/{target.name}.toml" in names for target in isp2npu.targets()
    )
