"""The bound on the difference between onnxruntime and the emulator."""

import isp2npu
from helpers.evaluation_models import compile_fast, list_violated_bounds
from helpers.graph_builder import GraphBuilder, generate_feeds
from isp2npu.runtime.compiled_model import CompiledModel


def test_disagreement_with_onnxruntime_fails(monkeypatch):
    builder = GraphBuilder((1, 3, 8, 8))
    model = builder.model(builder.conv(builder.x, 3, 4))
    samples = generate_feeds(model)
    assert compile_fast(model, samples).passed
    run_samples = CompiledModel.run_samples

    def run_with_gain(self, feeds, engine="emulator", extra_outputs=()):
        gain = 1.05 if engine == "onnxruntime" else 1
        results = run_samples(self, feeds, engine, extra_outputs)
        return ({name: gain * value for name, value in outputs.items()} for outputs in results)

    monkeypatch.setattr(CompiledModel, "run_samples", run_with_gain)
    result = compile_fast(model, samples)
    for check in (result.check, isp2npu.verify(model, result.model, samples)):
        assert [flag for flag, _ in list_violated_bounds(check)] == ["--max-runtime-noise"]
