"""Precedence of default, recorded and command-line bounds."""

import json
from pathlib import Path

from isp2npu.config.bounds import Bounds
from isp2npu.runtime.compiled_model import CompiledModel

FORMAT_1 = Path(__file__).parents[2] / "formats/1"


def test_bounds_of_compile_are_shown_and_inherited_by_verify(shell):
    Path("recipe.toml").write_text("max-kl = 0\nmax_top1_drop = 1\n")
    failed = shell("compile model.onnx --calib x.npy --recipe recipe.toml -o out.onnx", 1)
    assert "--max-kl 0 " in failed.stdout and "MISSED" in failed.stdout
    verify = "verify model.onnx out.onnx --data x.npy --json"
    bounds = json.loads(shell(verify, 1).stdout)["bounds"]
    assert {(check["flag"], check["bound"], check["passed"]) for check in bounds} == {
        ("--max-kl", 0, False),
        ("--min-snr", 6, True),
        ("--max-runtime-noise", 6, True),
    }
    shell(f"{verify} --max-kl 0.1")
    assert "needs a detector" in shell(f"{verify} --max-kl 1 --max-detection-loss 5", 2).stderr


def test_format_1_file_uses_the_default_bounds():
    compiled = CompiledModel(FORMAT_1 / "compiled.onnx")
    assert compiled.metadata.recipe.min_snr == 3 and compiled.bounds == Bounds()
