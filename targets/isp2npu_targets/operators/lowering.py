"""Lowering a quantized layer to an integer operator, and running it.

The quantizer, the emulator and the emitters all use this one lowering, so their results agree.
"""

from collections.abc import Callable

from isp2npu.config.profile import ArithmeticRules
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed
from isp2npu_targets.ir import ConstraintError, Layer, QuantizedLayer, QuantParamsMap
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext, get_max_magnitude
from isp2npu_targets.operators.data_movement import get_fill_value
from isp2npu_targets.operators.registry import get_operator_class

__all__ = [
    "Operator",
    "collect_operands",
    "get_fill_value",
    "get_max_magnitude",
    "list_variable_inputs",
    "lower_layer",
    "run_layer",
]

type Operator = Callable[..., Array]
"""Computes a layer's quantized output from its data inputs, followed by its operands."""


def lower_layer(
    layer: QuantizedLayer, quant_params: QuantParamsMap, arithmetic: ArithmeticRules
) -> IntegerOperator:
    """Create the integer operator for `layer`.

    Raises:
        ConstraintError: The layer's type has no integer operator, its accumulator can overflow,
            or `arithmetic` cannot express its rescale.
    """
    return get_operator_class(layer.op).lower(LoweringContext(layer, quant_params, arithmetic))


def run_layer(layer: Layer, operator: Operator, values: Feed) -> Array:
    """Run the `operator` of `layer` on its inputs, which `values` holds by name.

    Raises:
        InputError: The input shapes are invalid, or a sum whose length depends on them can
            overflow.
    """
    try:
        inputs = [
            layer.constants[name] if name in layer.constants else values[name]
            for name in layer.inputs
        ]
        return operator(*inputs, *collect_operands(layer, values))
    except (ConstraintError, ValueError, IndexError) as error:
        shapes = " and ".join(str(list(values[name].shape)) for name in list_variable_inputs(layer))
        raise InputError(f"{layer.op} '{layer.name}' cannot run on {shapes}: {error}") from error


def collect_operands(layer: Layer, values: Feed) -> list[Array | None]:
    """Return the operands of `layer`, taking the computed ones from `values`."""
    return [values[operand] if isinstance(operand, str) else operand for operand in layer.operands]


def list_variable_inputs(layer: Layer) -> list[str]:
    """Return the names of the data inputs and operands of `layer` that are not constant."""
    names = [*layer.inputs, *(operand for operand in layer.operands if isinstance(operand, str))]
    return [name for name in names if name not in layer.constants]
