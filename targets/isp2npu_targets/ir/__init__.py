"""The quantized intermediate representation that the quantizer, emulator and emitters share."""

from isp2npu_targets.ir.errors import ConstraintError
from isp2npu_targets.ir.graph import Conversion, QuantizedGraph
from isp2npu_targets.ir.layers import (
    UNCLAMPED,
    Layer,
    QuantizedLayer,
    QuantizedWeights,
    QuantParamsMap,
)

__all__ = [
    "UNCLAMPED",
    "ConstraintError",
    "Conversion",
    "Layer",
    "QuantParamsMap",
    "QuantizedGraph",
    "QuantizedLayer",
    "QuantizedWeights",
]
