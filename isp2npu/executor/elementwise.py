"""Torch implementations of ONNX's elementwise operators.

Each takes the node's attributes, followed by its inputs.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

NAMED_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "hard-swish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "mish": functional.mish,
}
"""Activations that exporters decompose in many ways, and that have a fused torch kernel."""

_ATTRIBUTE_FREE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Add": torch.add,
    "And": torch.logical_and,
    "Asin": torch.asin,
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "Where": torch.where,
}


def _ignore_attributes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _attrs, *inputs: function(*inputs)


def _run_clip(
    _attrs: Any, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    if low is None and high is None:
        return x
    return x.clamp(*(None if bound is None else bound.item() for bound in (low, high)))


def _run_cast(attrs: Any, x: Tensor) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(attrs["to"])
    return x.to(torch.from_numpy(np.zeros(0, dtype)).dtype)


def _run_hard_sigmoid(attrs: Any, x: Tensor) -> Tensor:
    return (x * attrs.get("alpha", 0.2) + attrs.get("beta", 0.5)).clamp(0, 1)


def _run_selu(attrs: Any, x: Tensor) -> Tensor:
    alpha = attrs.get("alpha", 1.67326319217681884765625)
    return attrs.get("gamma", 1.05070102214813232421875) * functional.elu(x, alpha)


ELEMENTWISE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: _ignore_attributes(function) for name, function in _ATTRIBUTE_FREE_OPERATORS.items()},
    "Cast": _run_cast,
    "Celu": lambda attrs, x: functional.celu(x, attrs.get("alpha", 1.0)),
    "Clip": _run_clip,
    "Div": lambda _, a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Elu": lambda attrs, x: functional.elu(x, attrs.get("alpha", 1.0)),
    "Gelu": lambda attrs, x: functional.gelu(x, approximate=attrs.get("approximate", "none")),
    "HardSigmoid": _run_hard_sigmoid,
    "LeakyRelu": lambda attrs, x: functional.leaky_relu(x, attrs.get("alpha", 0.01)),
    "Max": lambda _, *inputs: reduce(torch.maximum, inputs),
    "Min": lambda _, *inputs: reduce(torch.minimum, inputs),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Pow": lambda _, x, exponent: x.pow(exponent).to(x.dtype),
    "Selu": _run_selu,
    "Swish": lambda attrs, x: x * torch.sigmoid(attrs.get("alpha", 1.0) * x),
    "ThresholdedRelu": lambda attrs, x: torch.where(x > attrs.get("alpha", 1.0), x, 0),
}
