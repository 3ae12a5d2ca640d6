"""Determinism of the emulator, and its rejection of invalid files."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import isp2npu
from helpers.graph_builder import (
    build_classifier,
    compile_model,
    generate_feeds,
)
from isp2npu.support import threads
from isp2npu.support.errors import ConstraintViolationsError


def test_outputs_are_independent_of_threads_batching_and_cpu(tmp_path):
    model = build_classifier((1, 3, 200, 200))
    result, samples = (
        compile_model(model, calib=generate_feeds(model, 4)),
        generate_feeds(model, 5, seed=3),
    )
    result.save(tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.concatenate([feed["x"] for feed in samples]))
    compiled = isp2npu.CompiledModel(result.model)
    runs = []
    for thread_count in (1, 3):
        with threads.limit_threads(thread_count):
            runs += [list(map(compiled, samples)), list(compiled.run_samples(samples))]
    expected, *other_outputs = (
        np.concatenate([y for outputs in run for y in outputs.values()]) for run in runs
    )
    assert all(np.array_equal(expected, actual) for actual in other_outputs)

    generic_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "isp2npu", "run", "m.onnx", "x.npy", "-o", "out"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | generic_cpu, check=True, capture_output=True
    )
    assert np.array_equal(
        expected, np.concatenate([np.load(p) for p in sorted((tmp_path / "out").glob("*.npy"))])
    )


def test_wrong_bias_scale_is_rejected():
    model = compile_model(build_classifier(), "int8-pow2").model
    scale = next(t for t in model.graph.initializer if t.name == "x/scale")
    scale.CopyFrom(numpy_helper.from_array(np.float32(0.013), scale.name))
    with pytest.raises(ConstraintViolationsError, match="bias scale must be the input scale"):
        isp2npu.run(model, generate_feeds(build_classifier(), 1))


def test_unquantized_operator_is_rejected():
    model = compile_model(build_classifier()).model
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.CopyFrom(onnx.helper.make_node("Tanh", relu.input, relu.output, "unquantized"))
    with pytest.raises(ConstraintViolationsError) as raised:
        isp2npu.run(model, generate_feeds(build_classifier(), 1))
    assert raised.value.lines[0] == "Conv 'Conv0': its output is not quantized"
    assert "'unquantized'" in raised.value.lines[1]
