"""The commands, their output and their exit codes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers.graph_builder import GraphBuilder, build_classifier, compile_model

COMPILE = "compile model.onnx -o out.onnx"


def test_compile_verify_run_and_inspect(shell):
    compiled = shell("compile model.onnx --calib images --mean 127.5 --std 127.5 --manifest m.json")
    assert "Wrote model.int8-npu.onnx" in compiled.stdout and "calibration" in compiled.stderr
    assert "Passed." in shell("verify model.onnx model.int8-npu.onnx --data images").stdout
    assert "built-in photographs" in shell("verify model.onnx model.int8-npu.onnx").stderr
    assert (
        "top classes"
        in shell("run model.int8-npu.onnx images/00.png images/01.png -o y --vectors v").stdout
    )
    assert (
        "Everything runs on the accelerator" in shell("inspect model.onnx --target int8-npu").stdout
    )
    assert "127.5" in shell("inspect model.int8-npu.onnx").stdout

    manifest = json.loads(Path("m.json").read_text())
    ((input_port,), (output_port,)) = manifest["segments"][0].values()
    assert (manifest["format"], input_port["name"], input_port["layout"]) == (1, "x", "NHWC")
    quantized = np.load("v/input0.npy")
    assert (quantized.dtype, quantized.shape) == (np.int8, (2, 16, 16, 3))
    dequantized = (
        np.load("v/output0.npy").astype(np.float32) - output_port["zero_point"]
    ) * np.float32(output_port["scale"])
    assert np.array_equal(
        dequantized, np.concatenate([np.load(path) for path in sorted(Path("y").glob("*.npy"))])
    )


def test_json_flag_prints_only_json_on_stdout(shell):
    compiled = json.loads(shell(f"{COMPILE} --calib x.npy --json").stdout)
    assert compiled["passed"] and compiled["files"] == ["out.onnx"]
    assert compiled["calibration_samples"] + compiled["check"]["samples"] == 48
    verified = json.loads(shell("verify model.onnx out.onnx --data x.npy --json").stdout)
    assert verified["outputs"][0]["snr"] > 25 and verified["worst_layers"]
    assert len(json.loads(shell("targets --json").stdout)) == 8
    assert "quantize" in [entry["name"] for entry in json.loads(shell("passes --json").stdout)]
    assert "assumed" in shell("targets ethos-u55").stdout


def test_violated_bound_exits_1_and_writes_model(shell):
    failed = shell(f"{COMPILE} --calib x.npy --min-snr 90", code=1)
    assert "FAILED" in failed.stderr and "Layers that add the most noise" in failed.stdout
    for bound in ("", "--min-snr 3 --max-kl 0"):
        shell(f"verify model.onnx out.onnx --data x.npy {bound}", code=1)
    shell("verify model.onnx out.onnx --data x.npy --min-snr 3 --min-agreement 50")


def test_recipe_file_is_equivalent_to_flags(shell):
    shell(
        f"{COMPILE} --calib images --mean 1,2,3 --std 99 --bgr --effort fast "
        "--pass quantize:groups=2"
    )
    Path("sub").mkdir()
    lines = [
        "calib = '..\\images'",
        "mean = [1, 2, 3]",
        "std = 5",
        "bgr = true",
        'effort = "fast"',
    ]
    Path("sub/r.toml").write_bytes(
        "\r\n".join([*lines, 'passes = ["quantize:groups=2"]']).encode("utf-8-sig")
    )
    shell("compile model.onnx -o other.onnx --recipe sub/r.toml --std 99")
    assert Path("out.onnx").read_bytes() == Path("other.onnx").read_bytes()


def test_compiled_model_contains_no_directory_names(shell):
    shell(f"{COMPILE} --calib {Path('x.npy').absolute().as_posix()}")
    assert Path.cwd().name.encode() not in Path("out.onnx").read_bytes()


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def write_invalid_inputs():
    model_bytes = Path("model.onnx").read_bytes()
    Path("partial.onnx").write_bytes(model_bytes[: len(model_bytes) // 2])
    Path("03-legalize.onnx").write_bytes(model_bytes)
    Path("blank.toml").touch()
    Path("empty.onnx").write_bytes(b"")
    Path("text.onnx").write_text("not a model")
    compile_model(build_classifier()).save("compiled.onnx")
    Path("empty").mkdir()
    Path("corrupt").mkdir()
    Path("corrupt/a.png").write_bytes(Path("images/00.png").read_bytes()[:200])
    np.save("nhwc.npy", np.ones((4, 16, 16, 3), np.float32))
    np.save("zeros.npy", np.zeros((4, 3, 16, 16), np.float32))
    np.save("nan.npy", np.full((4, 3, 16, 16), np.nan, np.float32))
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    Path("typo.toml").write_text("[weights]\nbitz = 4")
    Path("newer.toml").write_text("format = 9")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("compile missing.onnx", "Cannot read missing.onnx"),
        ("compile partial.onnx", "truncated"),
        ("compile empty.onnx", "not an ONNX model"),
        ("compile text.onnx", "not an ONNX model"),
        ("compile images", "Cannot read images"),
        ("compile compiled.onnx", "already quantized"),
        ("compile model.onnx -o model.onnx --calib x.npy", "over the input"),
        ("compile model.onnx -o x.npy --calib x.npy", "over the input"),
        ("compile 03-legalize.onnx --dump . --calib x.npy", "over the input"),
        ("compile model.onnx -o x.npy --calib x=x.npy", "over the input"),
        (f"{COMPILE} --target blank.toml", "is empty"),
        ("compile model.onnx -o images --calib x.npy", "is a directory"),
        (f"{COMPILE} --manifest out.onnx --calib x.npy", "both be written"),
        (f"{COMPILE} --calib empty", "no images"),
        (f"{COMPILE} --calib absent", "no such file"),
        (f"{COMPILE} --calib corrupt --std 255", "a.png"),
        (f"{COMPILE} --calib nhwc.npy", "[4, 16, 16, 3]"),
        (f"{COMPILE} --calib zeros.npy", "constant"),
        (f"{COMPILE} --calib nan.npy", "NaN"),
        (f"{COMPILE} --calib pickled.npy", "arrays of numbers"),
        (f"{COMPILE} --calib y=x.npy", "Unknown input 'y'"),
        (f"{COMPILE} --calib images", "--mean and --std"),
        (COMPILE, "--mean and --std"),
        (f"{COMPILE} --std 0", "std"),
        (f"{COMPILE} --mean 1,2", "--mean has 2 values"),
        (f"{COMPILE} --std 1 --size 20,20", "does not fit"),
        (f"{COMPILE} --target int8-np", "Did you mean 'int8-npu'?"),
        (f"{COMPILE} --target typo.toml", "Did you mean 'bits'?"),
        (f"{COMPILE} --target newer.toml", "Upgrade"),
        (f"{COMPILE} --recipe typo.toml", "Unknown key 'weights'"),
        (f"{COMPILE} --calib x.npy --pass fold-lut", "Did you mean 'fold-luts'?"),
        (f"{COMPILE} --calib x.npy --pass quantize:group=2", "Did you mean 'groups'?"),
        (f"{COMPILE} --calib x.npy --pass quantize:groups=0", "greater than or equal to 1"),
        (f"{COMPILE} --calib x.npy --device nowhere", "Cannot use the device"),
        ("verify model.onnx model.onnx --data x.npy", "not compiled by isp2npu"),
        ("verify model.onnx compiled.onnx", "--data"),
        ("verify model.onnx compiled.onnx --data x.npy --max-top1-drop 1", "--labels"),
        ("run compiled.onnx images", "--mean and --std"),
    ],
)
def test_invalid_input_prints_one_error_and_exits_2(shell, command_line, message):
    write_invalid_inputs()
    expected_files = read_files()
    result = shell(command_line, code=2)
    assert message in result.stderr and result.stderr.count("Error") == 1 and not result.stdout
    assert read_files() == expected_files


def test_full_disk_preserves_existing_output(shell, monkeypatch):
    Path("out.onnx").write_text("earlier")
    expected_paths = set(Path().iterdir())

    def write_until_disk_is_full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    assert "No space" in shell(f"{COMPILE} --calib x.npy", code=2).stderr
    assert Path("out.onnx").read_text() == "earlier" and set(Path().iterdir()) == expected_paths


def test_node_names_are_sanitized(shell):
    builder = GraphBuilder()
    model = builder.model(builder.conv(builder.LRN(builder.x, size=3), 3, 2))
    model.graph.node[0].name = "[bold]a\x1b[2J"
    onnx.save(model, "escapes.onnx")
    assert "[bold]a?[2J" in shell("inspect escapes.onnx -t int8-npu").stdout


def test_help_imports_no_numerical_libraries():
    script = (
        "import sys\n"
        "from isp2npu.cli.commands import main\n"
        "main(['--help'], standalone_mode=False)\n"
        "print({'numpy', 'onnx', 'torch', 'pydantic'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Usage:" in stdout and stdout.splitlines()[-1] == "set()"
