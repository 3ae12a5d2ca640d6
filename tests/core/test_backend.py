"""A third-party emitter, the one in docs/extending.md, receives the quantized graph."""

import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model, make_profile
from isp2npu.executor import evaluate_function
from isp2npu_targets.ir import QuantizedGraph

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "extending.md"


def read_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE_PATH.read_text(encoding="utf-8"), re.S)


@pytest.fixture
def emitter_target(tmp_path, monkeypatch):
    """Install the guide's emitter as a package, and return a profile that selects it."""
    project, profile_section = map(tomllib.loads, read_code_blocks("toml"))
    ((name, location),) = project["project"]["entry-points"]["isp2npu.emitters"].items()
    (tmp_path / "layer_list.py").write_text(read_code_blocks("python")[-1])
    distribution = tmp_path / "layer_list-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: layer-list\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text(f"[isp2npu.emitters]\n{name} = {location}\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield make_profile(**profile_section)
    sys.modules.pop("layer_list", None)


def build_silu_model():
    builder = GraphBuilder()
    features = builder.conv(builder.x, 3, 4)
    return builder.model(builder.conv(builder.Mul(features, builder.Sigmoid(features)), 4, 2))


def test_documented_emitter_writes_its_artifact(emitter_target, tmp_path):
    result = compile_model(build_silu_model(), emitter_target, output=tmp_path / "out.onnx")
    layers = json.loads((tmp_path / "out.layers.json").read_text())
    assert {layer["function"] for layer in layers if layer["op"] == "Table"} == {"silu"}
    assert result.vendor == {"Layer list": {"layers": result.accelerator_layers}}


def test_emitter_receives_function_that_reproduces_silu_table(emitter_target, monkeypatch):
    import layer_list

    graphs, emit = [], layer_list.LayerListEmitter.emit

    def record_graph(self, emulator, example):
        graphs.append(emulator.quantized_graph)
        return emit(self, emulator, example)

    monkeypatch.setattr(layer_list.LayerListEmitter, "emit", record_graph)
    result = compile_model(build_silu_model(), emitter_target)
    (graph,) = graphs
    assert isinstance(graph, QuantizedGraph)
    tables = [layer for layer in graph.layers if layer.table is not None]
    assert tables
    for layer in tables:
        table_function = layer.table_function
        assert table_function.function.name == "silu"
        assert table_function.output_params == graph.quant_params[layer.output]
        x = table_function.input_params.dequantize(np.arange(256).astype(np.int8))
        y = table_function.gain * evaluate_function(table_function.function, x)
        assert np.array_equal(layer.table, table_function.output_params.quantize(y))
    # The functions are not stored in the file.
    assert not isp2npu.CompiledModel(result.model).emulator.quantized_graph.map_table_functions()
