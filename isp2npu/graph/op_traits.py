"""The traits of every operator, in one table, and the sets of operators derived from it.

Code elsewhere tests membership in a derived set, so a new row in `OP_TRAITS` reaches all of it.
"""

from enum import Flag, auto
from types import MappingProxyType

TABLE = "Table"
"""An internal operator: a lookup table for one function of one tensor. No file contains it."""
RECURRENCE = "Recurrence"
"""An internal operator: a first-order IIR filter along the rows. A file stores it as a Scan."""


class Trait(Flag):
    """A property of an operator type that compiler stages depend on."""

    ACCELERATOR = auto()
    """It has an integer lowering, so a profile may list it in `operators`."""
    OPT_IN = auto()
    """A profile supports it only by listing it; it is not in the default `operators`."""
    ALL_INPUTS_ARE_DATA = auto()
    """Every input is quantized like an activation. Without this trait, only the first is."""
    SHARED_SCALE = auto()
    """Its data inputs and its output have the same scale and zero point."""
    INDEX_OUTPUT = auto()
    """Its output holds integer indices, which have no scale and leave the accelerator."""
    FUSES_ACTIVATION = auto()
    """A Relu or Clip that is its only consumer becomes the saturation bounds of its output."""
    ELEMENTWISE = auto()
    """Each output element depends on one element of each input."""
    CHANNELS_FIRST = auto()
    """Its first input and its output have their channels on axis 1."""
    KEEPS_AXIS_ORDER = auto()
    """An output of the same rank as an input has its channels on the same axis."""
    MAC = auto()
    """It sums products: a convolution or a matrix multiplication."""
    WEIGHTED = auto()
    """Its second and third inputs are constant weights and a bias."""
    ARITHMETIC = auto()
    """It adds, subtracts or multiplies two tensors, with broadcasting."""
    MIN_MAX = auto()
    """It takes the elementwise minimum or maximum of any number of tensors."""
    CLAMP = auto()
    """It limits its input to a constant interval."""
    UNARY_FUNCTION = auto()
    """It applies one real function to each element of one tensor."""
    LOGIC = auto()
    """It produces or consumes booleans."""
    POOL = auto()
    """It reduces a sliding window."""
    SUM_REDUCTION = auto()
    """It sums or averages entire axes."""
    MAX_REDUCTION = auto()
    """It takes the maximum over entire axes."""
    DATA_MOVEMENT = auto()
    """Each output element is a copy of an input element or of a constant."""
    REARRANGEMENT = auto()
    """Each output element is a copy of an element of the first input."""
    RESHAPE = auto()
    """It keeps all elements in their row-major order."""


# The traits that all operators of a family have.
_ELEMENTWISE = Trait.ELEMENTWISE | Trait.KEEPS_AXIS_ORDER
_UNARY_FUNCTION = _ELEMENTWISE | Trait.UNARY_FUNCTION
_RESCALING = Trait.ACCELERATOR | Trait.FUSES_ACTIVATION
_SCALE_PRESERVING = Trait.ACCELERATOR | Trait.SHARED_SCALE
_WEIGHTED = _RESCALING | Trait.MAC | Trait.WEIGHTED | Trait.CHANNELS_FIRST
_ARITHMETIC = _RESCALING | _ELEMENTWISE | Trait.ARITHMETIC | Trait.ALL_INPUTS_ARE_DATA
_MIN_MAX = _SCALE_PRESERVING | _ELEMENTWISE | Trait.MIN_MAX | Trait.ALL_INPUTS_ARE_DATA
_CLAMP = Trait.ACCELERATOR | _UNARY_FUNCTION | Trait.CLAMP
_POOL = _SCALE_PRESERVING | Trait.POOL | Trait.CHANNELS_FIRST
_SUM_REDUCTION = _RESCALING | Trait.SUM_REDUCTION | Trait.KEEPS_AXIS_ORDER
_MAX_REDUCTION = _SCALE_PRESERVING | Trait.MAX_REDUCTION | Trait.KEEPS_AXIS_ORDER
_DATA_MOVEMENT = _SCALE_PRESERVING | Trait.DATA_MOVEMENT
_REARRANGEMENT = _DATA_MOVEMENT | Trait.REARRANGEMENT
_RESHAPE = _REARRANGEMENT | Trait.RESHAPE

OP_TRAITS = MappingProxyType({
    "Conv": _WEIGHTED,
    "ConvTranspose": _WEIGHTED,
    "Gemm": _WEIGHTED,
    "MatMul": _RESCALING | Trait.MAC | Trait.ALL_INPUTS_ARE_DATA,
    "Add": _ARITHMETIC,
    "Sub": _ARITHMETIC,
    "Mul": _ARITHMETIC,
    "Max": _MIN_MAX,
    "Min": _MIN_MAX,
    "Clip": _CLAMP,
    "Relu": _CLAMP,
    "PRelu": Trait.ACCELERATOR | _ELEMENTWISE | Trait.ALL_INPUTS_ARE_DATA,
    TABLE: Trait.ACCELERATOR | _ELEMENTWISE,
    "AveragePool": _POOL,
    "MaxPool": _POOL,
    "GlobalAveragePool": _SUM_REDUCTION | Trait.CHANNELS_FIRST,
    "ReduceMean": _SUM_REDUCTION,
    "ReduceSum": _SUM_REDUCTION,
    "GlobalMaxPool": _MAX_REDUCTION | Trait.CHANNELS_FIRST,
    "ReduceMax": _MAX_REDUCTION,
    "ArgMax": Trait.ACCELERATOR | Trait.OPT_IN | Trait.INDEX_OUTPUT,
    "Softmax": Trait.ACCELERATOR | Trait.KEEPS_AXIS_ORDER,
    "Resize": _SCALE_PRESERVING | Trait.KEEPS_AXIS_ORDER,
    RECURRENCE: Trait.ACCELERATOR | Trait.OPT_IN | Trait.CHANNELS_FIRST,
    "Concat": _DATA_MOVEMENT | Trait.ALL_INPUTS_ARE_DATA | Trait.KEEPS_AXIS_ORDER,
    "Pad": _DATA_MOVEMENT | Trait.KEEPS_AXIS_ORDER,
    "DepthToSpace": _REARRANGEMENT,
    "Expand": _REARRANGEMENT,
    "Gather": _REARRANGEMENT | Trait.KEEPS_AXIS_ORDER,
    "Slice": _REARRANGEMENT | Trait.KEEPS_AXIS_ORDER,
    "SpaceToDepth": _REARRANGEMENT,
    "Tile": _REARRANGEMENT,
    "Transpose": _REARRANGEMENT,
    "Flatten": _RESHAPE,
    "Identity": _RESHAPE | Trait.KEEPS_AXIS_ORDER,
    "Reshape": _RESHAPE,
    "Squeeze": _RESHAPE,
    "Unsqueeze": _RESHAPE,
    # The elementwise operators below reach the accelerator only as part of a lookup table.
    **dict.fromkeys((
        "Abs", "Acos", "Asin", "Atan", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor",
        "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Mish", "Neg", "Reciprocal",
        "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish",
        "Tan", "Tanh", "ThresholdedRelu",
    ), _UNARY_FUNCTION),
    **dict.fromkeys((
        "And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where",
    ), _ELEMENTWISE | Trait.LOGIC),
    "Cast": _ELEMENTWISE,
    "Div": _ELEMENTWISE,
    "Pow": _ELEMENTWISE,
    "DequantizeLinear": Trait.KEEPS_AXIS_ORDER,
    "QuantizeLinear": Trait.KEEPS_AXIS_ORDER,
})  # fmt: skip
"""The traits by operator type. An operator that is not listed has none, and runs on the host."""


def select_ops(traits: Trait) -> frozenset[str]:
    """Return the operator types that have all of `traits`."""
    return frozenset(op for op, op_traits in OP_TRAITS.items() if traits in op_traits)


ACCELERATOR_OPS = select_ops(Trait.ACCELERATOR)
DEFAULT_PROFILE_OPS = ACCELERATOR_OPS - select_ops(Trait.OPT_IN)
MULTI_INPUT_OPS = select_ops(Trait.ALL_INPUTS_ARE_DATA)
SHARED_SCALE_OPS = select_ops(Trait.SHARED_SCALE)
INDEX_OUTPUT_OPS = select_ops(Trait.INDEX_OUTPUT)
FUSED_ACTIVATION_OPS = select_ops(Trait.FUSES_ACTIVATION)
ELEMENTWISE_OPS = select_ops(Trait.ELEMENTWISE)
CHANNELS_FIRST_OPS = select_ops(Trait.CHANNELS_FIRST)
AXIS_PRESERVING_OPS = select_ops(Trait.KEEPS_AXIS_ORDER)
MAC_OPS = select_ops(Trait.MAC)
WEIGHTED_OPS = select_ops(Trait.WEIGHTED)
ARITHMETIC_OPS = select_ops(Trait.ARITHMETIC)
MIN_MAX_OPS = select_ops(Trait.MIN_MAX)
CLAMP_OPS = select_ops(Trait.CLAMP)
UNARY_FUNCTION_OPS = select_ops(Trait.UNARY_FUNCTION)
LOGIC_OPS = select_ops(Trait.LOGIC)
POOL_OPS = select_ops(Trait.POOL)
SUM_REDUCTION_OPS = select_ops(Trait.SUM_REDUCTION)
MAX_REDUCTION_OPS = select_ops(Trait.MAX_REDUCTION)
DATA_MOVEMENT_OPS = select_ops(Trait.DATA_MOVEMENT)
REARRANGEMENT_OPS = select_ops(Trait.REARRANGEMENT)
RESHAPE_OPS = select_ops(Trait.RESHAPE)
