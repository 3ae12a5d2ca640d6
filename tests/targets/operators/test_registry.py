"""Every accelerator operator is fully implemented, and nothing else can be lowered."""

import subprocess
import sys
from dataclasses import astuple

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from isp2npu.config.profile import ArithmeticRules
from isp2npu.executor import is_differentiable
from isp2npu.graph import op_traits
from isp2npu.metadata import Code
from isp2npu.support.errors import InputError
from isp2npu_targets.ir import ConstraintError, QuantizedLayer, QuantizedWeights
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.lowering import collect_operands, lower_layer, run_layer
from isp2npu_targets.operators.recurrence import Recurrence
from isp2npu_targets.operators.registry import get_operator_class, register_operator
from isp2npu_targets.operators.softmax import Softmax
from isp2npu_targets.operators.tosa_graph.builder import TosaBuilder
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor

PARAMS = Code(scale=1 / 64, zero_point=0)
QUANT_PARAMS = dict.fromkeys(("x", "y"), PARAMS)
INPUT_SHAPE = (1, 4, 4, 4)
WINDOW = {"kernel_shape": [2, 2]}
FILTER = Recurrence.from_coefficients(*np.full((3, 4, 1), 0.3, np.float32), PARAMS, PARAMS)

# The attributes and operands of those operators that cannot run without any.
EXAMPLE_ARGUMENTS = {
    "AveragePool": (WINDOW, []),
    "Concat": ({"axis": 1}, []),
    "DepthToSpace": ({"blocksize": 2}, []),
    "Expand": ({}, [[2, 4, 4, 4]]),
    "Gather": ({"axis": 1}, [[2, 0]]),
    "MaxPool": (WINDOW, []),
    "Pad": ({}, [[0, 0, 1, 1] * 2]),
    "Reshape": ({}, [[1, 64]]),
    "Resize": ({"mode": "linear"}, [None, [1.0, 1.0, 2.0, 2.0]]),
    "Slice": ({}, [[1], [3], [1]]),
    "SpaceToDepth": ({"blocksize": 2}, []),
    "Squeeze": ({}, [[0]]),
    "Tile": ({}, [[1, 2, 1, 1]]),
    "Unsqueeze": ({}, [[0]]),
    op_traits.RECURRENCE: ({}, astuple(FILTER)),
}
OPS_WITHOUT_TOSA_FORM = {op_traits.RECURRENCE}

for_each_operator = pytest.mark.parametrize("op_type", sorted(op_traits.ACCELERATOR_OPS))


def build_example_layer(op_type):
    attrs, operands = EXAMPLE_ARGUMENTS.get(op_type, ({}, []))
    inputs = ["x"] * (2 if op_type in op_traits.MULTI_INPUT_OPS else 1)
    operands = [None if operand is None else np.array(operand) for operand in operands]
    layer = QuantizedLayer("layer", op_type, attrs, inputs, "y", operands)
    if op_type in op_traits.WEIGHTED_OPS:
        filters = np.arange(-8, 8, dtype=np.int8).reshape(4, 4, 1, 1)
        layer.weights = QuantizedWeights(filters, np.float32([0.05]), 8, np.zeros(4, np.int32))
    if op_type == op_traits.TABLE:
        layer.table = np.arange(256).astype(np.int8)[::-1]
    return layer


def generate_input(op_type):
    shape = (2, 4) if op_type == "Gemm" else INPUT_SHAPE
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


# No gradient flows through an index, so the executor's onnxruntime fallback suffices for it.
@pytest.mark.parametrize("op_type", sorted(op_traits.ACCELERATOR_OPS - op_traits.INDEX_OUTPUT_OPS))
def test_operator_has_torch_form(op_type):
    inputs = [gs.Variable(name, np.float32, INPUT_SHAPE) for name in ("a", "b")]
    attrs, _ = EXAMPLE_ARGUMENTS.get(op_type, ({}, []))
    assert is_differentiable(gs.Node(op_type, "layer", attrs, inputs, [gs.Variable("y")]))


@for_each_operator
def test_operator_has_lowering(op_type):
    layer = build_example_layer(op_type)
    operator = lower_layer(layer, QUANT_PARAMS, ArithmeticRules())
    output = run_layer(layer, operator, {"x": generate_input(op_type)})
    assert output.dtype.kind == "i" and output.size


@for_each_operator
def test_operator_has_accumulator_bound(op_type):
    context = LoweringContext(build_example_layer(op_type), QUANT_PARAMS, ArithmeticRules())
    bound = np.max(get_operator_class(op_type).compute_accumulator_bound(context, 4))
    assert 0 <= bound < 2**31
    if op_type in op_traits.FUSED_ACTIVATION_OPS:
        assert bound >= 4 * 128


@for_each_operator
def test_operator_has_tosa_form_that_matches_the_emulator(op_type):
    reference = pytest.importorskip("tosa_tools.tosa_reference_model")
    layer, x, builder = build_example_layer(op_type), generate_input(op_type), TosaBuilder()
    operator = lower_layer(layer, QUANT_PARAMS, ArithmeticRules())
    expected = run_layer(layer, operator, {"x": x})
    inputs = [PermutedTensor.wrap(builder.add_input("x", x.shape))] * len(layer.inputs)
    context = TosaContext(builder, inputs, collect_operands(layer, {}), expected.shape)
    if op_type in OPS_WITHOUT_TOSA_FORM:
        with pytest.raises(InputError, match="TOSA has no"):
            operator.emit_tosa(context)
        return
    output = operator.emit_tosa(context)
    builder.add_output("y", output.transpose_to(builder, sorted(output.order)))
    (actual,), status = reference.run(builder.serialize(), [x], tosa_level="EIGHTK")
    assert status == reference.GraphStatus.TOSA_VALID
    if op_type in op_traits.INDEX_OUTPUT_OPS:
        assert expected.dtype == np.int64
        expected = expected.astype(np.int32)
    assert actual.tobytes() == expected.tobytes()


def test_average_pool_sum_is_checked_against_accumulator_bits():
    layer, arithmetic = build_example_layer("AveragePool"), ArithmeticRules(accumulator_bits=18)
    layer.attrs = {"kernel_shape": [31, 33]}
    lower_layer(layer, QUANT_PARAMS, arithmetic)
    layer.attrs = {"kernel_shape": [32, 32]}
    with pytest.raises(ConstraintError, match="overflow the 18-bit accumulator"):
        lower_layer(layer, QUANT_PARAMS, arithmetic)


def test_softmax_sum_is_checked_against_accumulator_bits():
    arithmetic = ArithmeticRules(accumulator_bits=18)
    operator = lower_layer(build_example_layer("Softmax"), QUANT_PARAMS, arithmetic)
    operator(np.zeros((1, 4), np.int8))
    with pytest.raises(ConstraintError, match="overflow the 18-bit accumulator"):
        operator(np.zeros((1, 5), np.int8))


def test_unregistered_operator_is_rejected():
    with pytest.raises(ConstraintError, match="no integer operator is registered for LRN"):
        lower_layer(build_example_layer("LRN"), QUANT_PARAMS, ArithmeticRules())


def test_invalid_registrations_are_rejected():
    class Incomplete(IntegerOperator):
        pass

    with pytest.raises(TypeError, match="compute_accumulator_bound, emit_tosa, lower"):
        register_operator("Softmax")(Incomplete)
    with pytest.raises(ValueError, match="already implemented by Softmax"):
        register_operator("Softmax")(Softmax)
    with pytest.raises(ValueError, match=r"LRN needs Trait\.ACCELERATOR"):
        register_operator("LRN")(Softmax)


def test_loading_the_operators_imports_neither_tosa_tools_nor_torch():
    script = (
        "import sys; from isp2npu_targets.operators.registry import get_operator_class; "
        "get_operator_class('Conv'); assert not {'tosa_tools', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
