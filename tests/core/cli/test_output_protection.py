"""Commands never overwrite inputs, pipes or unrelated files."""

import os
from pathlib import Path

import pytest

import isp2npu
from isp2npu.support.files import write_files

COMPILE = "compile model.onnx --mean 120 --std 60 --samples 12 --effort fast --threads 1"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--calib x=list.txt -o", "list.txt"),
        ("--calib list.txt -o", "images/23.png"),
        ("--calib images -o out.onnx --manifest", "images/03.png"),
        ("--calib images --pass custom.py:Custom -o", "custom.py"),
    ],
)
def test_output_never_replaces_input(shell, flags, name):
    Path("list.txt").write_text("\n".join(map(str, Path("images").iterdir())))
    Path("custom.py").write_text("import isp2npu\nclass Custom(isp2npu.Pass): ...")
    expected = Path(name).read_bytes()
    assert "over the input" in shell(f"{COMPILE} {flags} {name}", 2).stderr
    assert Path(name).read_bytes() == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs os.mkfifo")
def test_output_never_replaces_fifo(shell):
    os.mkfifo("out.onnx")
    assert "pipe" in shell(f"{COMPILE} -o out.onnx", 2).stderr
    with pytest.raises(isp2npu.InputError, match="pipe"):
        write_files({Path("out.onnx"): b""})
    assert Path("out.onnx").is_fifo()


def test_train_depth_does_not_overwrite_unrelated_files(shell):
    command, expected = "train depth --generated 2 --steps 0 -o", Path("model.onnx").read_bytes()
    assert "did not write" in shell(f"{command} model.safetensors", 2).stderr
    assert Path("model.onnx").read_bytes() == expected
    Path("other.safetensors").write_text("unrelated")
    assert "did not write" in shell(f"{command} other.onnx", 2).stderr
    for name in ("net.safetensors", "net.safetensors", "net.onnx"):
        shell(f"{command} {name}")
