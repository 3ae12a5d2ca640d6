"""Torch implementations of ONNX operators, and the table that selects one for a node.

Each takes the node's attributes, followed by its inputs. `elementwise` has the elementwise ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.nn import functional

from isp2npu.executor.elementwise import ELEMENTWISE_OPERATORS
from isp2npu.graph import data_movement, edit, op_traits, resize
from isp2npu.graph.window import WindowAxis, compute_window_axes, is_dense_2d_pool
from isp2npu.support.typing import Array

type Operator = Callable[..., Tensor | list[Tensor]]
"""A function of a node's attributes and inputs. An absent optional input is None."""

POINTWISE_DILATION = [2, 2]
"""A dilation for 1 x 1 convolutions, on whose results it has no effect. Without it, single-threaded
torch bypasses oneDNN for a kernel that can be half as fast."""

_MIN_DECAY = 1e-6
"""Magnitude below which a power of a recurrence's pole is flushed to zero. A smaller value is more
exact, but its square leads to denormal numbers, which are slow."""

_INTEGER_OPS = (
    op_traits.DATA_MOVEMENT_OPS
    | op_traits.ARITHMETIC_OPS
    | op_traits.MIN_MAX_OPS
    | op_traits.LOGIC_OPS
    | op_traits.CLAMP_OPS
    | op_traits.MAX_REDUCTION_OPS
) | {"Abs", "Div", "Neg", "Sign", op_traits.RECURRENCE}
"""Operators whose torch implementation has ONNX's semantics for integer inputs too."""


def get_torch_operator(node: gs.Node) -> Operator | None:
    """Return the torch implementation of `node`, or None if its form or type is unsupported."""
    op, attrs = edit.get_op_type(node), node.attrs
    if sum(not tensor.is_empty() for tensor in node.outputs) > 1:
        return None
    if not _supports_types(node):
        return None
    if op in op_traits.POOL_OPS and not is_dense_2d_pool(node):
        return None
    if op in ("Conv", "ConvTranspose") and len(node.inputs[1].shape or ()) != 4:
        return None
    if op == "Resize" and not resize.has_axis_sampling(attrs):
        return None
    return _OPERATORS.get(op)


def _supports_types(node: gs.Node) -> bool:
    """Return whether torch matches ONNX for the element type of the data input of `node`."""
    dtype = node.inputs[node.op == "Where"].dtype if node.inputs else None
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iu":
        return True
    if node.op in ("Cast", "Concat", "Gather", "Shape", *op_traits.RESHAPE_OPS):
        return True
    # torch has almost no kernels for the wider unsigned types.
    return dtype not in (np.uint16, np.uint32, np.uint64) and node.op in _INTEGER_OPS


def _to_arrays(operands: Sequence[Tensor | None]) -> list[Array | None]:
    return [None if operand is None else operand.detach().cpu().numpy() for operand in operands]


def _pad_input(x: Tensor, axes: Sequence[WindowAxis], value: float) -> tuple[Tensor, list[int]]:
    """Return `x` and the symmetric padding to pass to torch's kernel.

    If symmetric padding cannot express `axes`, `x` is padded with `value` instead.
    """
    if all(
        0 <= 2 * axis.pad_before <= axis.kernel
        and (axis.size + 2 * axis.pad_before - axis.span) // axis.stride + 1 == axis.output_size
        for axis in axes
    ):
        return x, [axis.pad_before for axis in axes]
    widths = [width for axis in reversed(axes) for width in (axis.pad_before, axis.pad_after)]
    return functional.pad(x, widths, value=value), [0, 0]


def _run_conv(attrs: Any, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = compute_window_axes("Conv", attrs, x.shape[2:], weights.shape[2:])
    x, padding = _pad_input(x.contiguous(memory_format=torch.channels_last), axes, 0)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if weights.shape[2:] == (1, 1) and x.shape[2:] != (1, 1):
        dilations = POINTWISE_DILATION
    return functional.conv2d(x, weights, bias, strides, padding, dilations, attrs.get("group", 1))


def _run_conv_transpose(
    attrs: Any, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    axes = compute_window_axes("ConvTranspose", attrs, x.shape[2:], weights.shape[2:])
    strides, dilations = [axis.spacing for axis in axes], [axis.dilation for axis in axes]
    uncropped = functional.conv_transpose2d(
        x, weights, None, strides, groups=attrs.get("group", 1), dilation=dilations
    )
    adjustments = [
        pad + 1 - axis.span for axis in reversed(axes) for pad in (axis.pad_before, axis.pad_after)
    ]
    output = functional.pad(uncropped, adjustments)
    return output if bias is None else output + bias[:, None, None]


def _run_pool(op: str, attrs: Any, x: Tensor) -> Tensor:
    axes = compute_window_axes(op, attrs, x.shape[2:])
    kernel, strides = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    x, padding = _pad_input(x, axes, -inf if op == "MaxPool" else 0)
    if op == "MaxPool":
        return functional.max_pool2d(x, kernel, strides, padding)
    rows, columns = (axis.count_pool_elements(attrs.get("count_include_pad", 0)) for axis in axes)
    sums = functional.avg_pool2d(x, kernel, strides, padding, divisor_override=1)
    return sums / torch.from_numpy(np.outer(rows, columns)).to(sums)


def _run_gemm(attrs: Any, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (a.mT if attrs.get("transA") else a) @ (b.mT if attrs.get("transB") else b)
    product = attrs.get("alpha", 1.0) * product
    return product if bias is None else product + attrs.get("beta", 1.0) * bias


def _run_reduction(op: str, attrs: Any, x: Tensor, axes_input: Tensor | None = None) -> Tensor:
    axes, keep_dims = data_movement.get_reduced_axes(op, attrs, _to_arrays([axes_input])[0], x.ndim)
    if not axes:
        return x
    if op in op_traits.MAX_REDUCTION_OPS:
        return x.amax(axes, keep_dims)
    return x.sum(axes, keep_dims) if op == "ReduceSum" else x.mean(axes, keep_dims)


def _select_indices(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Select by advanced indexing, which preserves channels-last format, unlike `index_select`."""
    index: list[Any] = [*[slice(None)] * axis, indices]
    return x[tuple(index)]


def _run_data_movement(op: str, attrs: Any, x: Tensor, *operands: Tensor | None) -> Tensor:
    operand_values = _to_arrays(operands)
    for step in data_movement.plan_data_movement(op, attrs, operand_values, tuple(x.shape)):
        match step:
            case data_movement.Reshape(shape):
                x = x.reshape(shape)
            case data_movement.Permute(axes):
                x = x.permute(axes)
            case data_movement.Take(axis, indices) if not isinstance(indices, range):
                x = _select_indices(x, axis, torch.from_numpy(indices))
            case data_movement.Take():
                x = x[step.as_slice()]
            case data_movement.Fill(widths):
                value = (
                    0
                    if len(operand_values) < 2 or operand_values[1] is None
                    else operand_values[1].item()
                )
                x = functional.pad(
                    x, [width for pair in reversed(widths) for width in pair], value=value
                )
    return x


def _run_resize(attrs: Any, x: Tensor, *operands: Tensor | None) -> Tensor:
    if not resize.is_linear(attrs):
        return _run_data_movement("Resize", attrs, x, *operands)
    for axis, sampling in resize.compute_axis_samplings(
        attrs, _to_arrays(operands), x.shape
    ).items():
        low, high, weight = (torch.from_numpy(part) for part in sampling.get_neighbours())
        fraction = (weight / sampling.unit).to(x).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = torch.lerp(_select_indices(x, axis, low), _select_indices(x, axis, high), fraction)
    return x


def apply_recurrence(x: Tensor, a: Tensor, b0: Tensor, b1: Tensor) -> Tensor:
    """Compute the IIR filter `h[y] = a h[y-1] + b0 x[y] + b1 x[y-1]` along the height of `x`.

    This is a parallel prefix scan by recursive doubling (the Hillis-Steele scan), which takes
    log2(height) iterations rather than one for each row.

    Args:
        x: NCHW data.
        a: The pole of each channel, with the shape [channels, 1].
        b0: The weight of the current row, with the same shape.
        b1: The weight of the previous row, with the same shape.
    """

    def shift_rows(values: Tensor, rows: int) -> Tensor:
        return functional.pad(values, (0, 0, rows, -rows))

    h, decay = b0[..., None] * x + b1[..., None] * shift_rows(x, 1), a[..., None]
    for power in range((x.shape[-2] - 1).bit_length()):
        h = torch.addcmul(h, decay, shift_rows(h, 1 << power))
        decay = decay.square() * (decay.abs() > _MIN_DECAY)
    return h


def _run_layer_norm(attrs: Any, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = x.shape[attrs.get("axis", -1) :]
    scaled = functional.layer_norm(x, shape, eps=attrs.get("epsilon", 1e-5)) * gain
    return scaled if bias is None else scaled + bias


def _run_instance_norm(attrs: Any, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return torch.group_norm(x, x.shape[1], gain, bias, attrs.get("epsilon", 1e-5))


def _get_shape(attrs: Any, x: Tensor) -> Tensor:
    sizes = x.shape[attrs.get("start", 0) : attrs.get("end")]
    return torch.tensor(sizes, dtype=torch.int64, device=x.device)


_OPERATORS: dict[str, Operator] = {
    **ELEMENTWISE_OPERATORS,
    **{op: partial(_run_data_movement, op) for op in op_traits.REARRANGEMENT_OPS | {"Pad"}},
    **{op: partial(_run_pool, op) for op in op_traits.POOL_OPS},
    **{
        op: partial(_run_reduction, op)
        for op in op_traits.SUM_REDUCTION_OPS | op_traits.MAX_REDUCTION_OPS
    },
    "Concat": lambda attrs, *parts: torch.cat(parts, attrs["axis"]),
    "Conv": _run_conv,
    "ConvTranspose": _run_conv_transpose,
    "Gemm": _run_gemm,
    "InstanceNormalization": _run_instance_norm,
    "LayerNormalization": _run_layer_norm,
    "MatMul": lambda _, a, b: a @ b,
    op_traits.RECURRENCE: lambda _, *inputs: apply_recurrence(*inputs),
    "Resize": _run_resize,
    "Shape": _get_shape,
    "Softmax": lambda attrs, x: x.softmax(attrs.get("axis", -1)),
}
