"""Comparison of emitted TOSA with the emulator, in Arm's TOSA reference model."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    compile_model,
    generate_feeds,
)


def load_target_without_vela(target_name, **changes):
    """Load a built-in profile with TOSA output but no Vela run, and apply `changes`."""
    return isp2npu.Target.parse(
        isp2npu.Target.load(target_name).model_dump() | {"emit": {"tosa": {}}} | changes,
        target_name,
    )


def run_reference_model(flatbuffer, inputs):
    """Run a TOSA graph in the reference model, and return the bytes of each output."""
    reference = pytest.importorskip("tosa_tools.tosa_reference_model")
    outputs, status = reference.run(
        flatbuffer, [np.ascontiguousarray(x) for x in inputs], tosa_level="EIGHTK"
    )
    assert status == reference.GraphStatus.TOSA_VALID
    return [output.tobytes() for output in outputs]


def assert_matches_reference_model(model, target, **settings):
    """Compile `model`, assert that TOSA and the emulator agree exactly, and return the result."""
    result = compile_model(model, target, **settings)
    emulator = isp2npu.CompiledModel(result.model).emulator
    assert len(emulator.segments) == len(result.artifacts) > 0
    # Inputs far outside the calibration range drive every layer into saturation.
    samples = [
        *generate_feeds(model, 2, seed=7),
        {"x": 9 * generate_feeds(model, 1, seed=8)[0]["x"]},
    ]
    for segment, flatbuffer in zip(emulator.segments, result.artifacts.values(), strict=True):
        for feed in samples:
            values = emulator.run(feed, [port.tensor for port in segment.inputs + segment.outputs])
            outputs = run_reference_model(flatbuffer, [port.of(values) for port in segment.inputs])
            assert outputs == [port.of(values).tobytes() for port in segment.outputs]
    return result
