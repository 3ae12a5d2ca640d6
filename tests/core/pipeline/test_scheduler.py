"""Pass ordering, error attribution and graph dumps."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import isp2npu
from helpers.graph_builder import (
    build_classifier,
    compile_model,
    compute_snr,
    count_operators,
    generate_feeds,
)
from isp2npu.graph import edit
from isp2npu.graph.session import Session
from isp2npu.graph.source import read_model
from isp2npu.pipeline import base, scheduler

ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class NoOp(isp2npu.Pass):
    def run(self, graph, context):
        pass


class Provider(NoOp):
    ensures = frozenset({"custom"})
    disturbs = frozenset()


class Dependent(NoOp):
    requires = frozenset({"custom"})


class AfterQuantization(NoOp):
    requires = frozenset({base.QUANTIZED})


def schedule_names(*passes):
    return [entry.name for entry in scheduler.schedule_passes(passes)]


def test_passes_are_ordered_by_preconditions():
    assert schedule_names(AfterQuantization(), Dependent(), Provider()) == [
        *("canonicalize", "Provider", "Dependent", "canonicalize"),
        *("fold-luts", "legalize", "place", "quantize", "AfterQuantization"),
    ]


def test_unsatisfiable_precondition_is_reported():
    with pytest.raises(isp2npu.InputError, match="'Dependent' requires 'custom'"):
        schedule_names(Dependent())


def test_precondition_cycle_is_reported():
    class Cyclic(NoOp):
        requires, ensures = frozenset({"custom"}), frozenset({base.CANONICAL})

    with pytest.raises(isp2npu.InputError, match="form a cycle"):
        schedule_names(Provider(), Cyclic())


@pytest.mark.parametrize(
    ("corrupt_graph", "message"),
    [
        (lambda graph: 1 / 0, "failed: ZeroDivisionError"),
        (
            lambda graph: edit.set_input(graph.nodes[0], 0, gs.Variable("undefined")),
            "'undefined'.*produce",
        ),
        (
            lambda graph: edit.set_input(graph.nodes[-1], 1, np.ones((10, 3))),
            "left an invalid graph",
        ),
        (lambda graph: edit.set_input(graph.nodes[0], 0, graph.nodes[1].outputs[0]), "cycle"),
        (lambda graph: setattr(graph.nodes[1], "op", "UnknownOp"), "UnknownOp"),
    ],
)
def test_pass_error_names_the_pass(corrupt_graph, message):
    class Faulty(isp2npu.Pass):
        def run(self, graph, context):
            corrupt_graph(graph)

    with pytest.raises(isp2npu.PassError, match=f"Pass 'Faulty'.*{message}"):
        compile_model(build_classifier(), passes=[Faulty()])


def test_pass_from_file_takes_options_and_is_dumped(shell):
    example = (ROOT / "examples/white_balance/white_balance.py").as_posix()
    spec = f"{example}:WhiteBalance:red=2,blue=0.5"
    command_line = f"compile model.onnx --calib x.npy --min-snr -9 --dump dumps --pass {spec}"
    assert "red x 2, blue x 0.5" in shell(command_line).stdout
    dumps = sorted(Path("dumps").iterdir())
    assert [path.stem[3:] for path in dumps[-4:]] == ["fold-luts", "legalize", "place", "quantize"]
    model, float_model = build_classifier(), Session(build_classifier())
    gains = np.float32([2, 1, 0.5]).reshape(3, 1, 1)
    for path in dumps[1:]:
        dumped = read_model(path)
        assert (
            compute_snr(
                lambda feed: float_model({"x": feed["x"] * gains}), dumped, generate_feeds(model, 4)
            )
            > 25
        )
    assert "Mul" not in count_operators(dumped)
