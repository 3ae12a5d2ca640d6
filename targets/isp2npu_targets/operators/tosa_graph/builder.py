"""A builder of TOSA graphs on top of the tosa-tools serializer.

tosa-tools is optional, and the operator modules import this one. It is therefore imported only
when a builder is created.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from isp2npu.support.typing import Array, Shape
from isp2npu_targets.operators.rescale import Rescale

_MAX_TENSOR_LIST_SIZE = 64
"""The maximum number of inputs of a CONCAT at level 8K."""
_ROUNDING_MODES = {"half-up": "SINGLE_ROUND", "double": "DOUBLE_ROUND"}


@dataclass(frozen=True)
class Tensor:
    """A signed integer tensor of the TOSA graph."""

    name: str
    shape: Shape
    bits: int = 8


Operand = Tensor | Array | list[int]
"""An input of a TOSA operator. An array becomes a constant, and a list a constant shape."""


def make_scalar(value: Array | int, bits: int = 8) -> Array:
    """Return `value` as a tensor of one element, the form in which TOSA takes zero points."""
    return np.array([value], f"int{bits}")


class TosaBuilder:
    """Builds one TOSA 1.0 graph. Methods that would not change a tensor add no operator.

    Attributes:
        propagate_nan: The `nan_mode` attribute that operators need even for integer inputs.
        int32_type: The `acc_type` attribute for 32-bit accumulators.
    """

    def __init__(self) -> None:
        """Start an empty graph."""
        from tosa_tools import tosa_serializer

        self._tosa = tosa_serializer
        self._serializer = tosa_serializer.TosaSerializer(
            "", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
        )
        self._block = self._serializer.currRegion.currBasicBlock
        self._name_counter = count()
        self.propagate_nan = tosa_serializer.NanPropagationMode.PROPAGATE
        self.int32_type = self._get_dtype(32)

    def add_input(self, name: str, shape: Shape) -> Tensor:
        """Add an int8 input to the graph."""
        tensor = self._add_tensor(shape, 8, name)
        self._block.addInput(tensor.name)
        return tensor

    def add_output(self, name: str, source: Tensor) -> None:
        """Make `source` an output of the graph, called `name`."""
        # An IDENTITY gives the output its name, and a separate tensor even if it is also an input.
        output = self._add_tensor(source.shape, source.bits, name)
        self._serialize_operator("IDENTITY", [source.name], output.name)
        self._block.addOutput(name)

    def add_constant(self, values: Array) -> Tensor:
        """Add a constant with the integer type of `values`."""
        tensor = Tensor(f"c{next(self._name_counter)}", values.shape, 8 * values.itemsize)
        self._serializer.addConst(
            values.shape, self._get_dtype(tensor.bits), np.ascontiguousarray(values), tensor.name
        )
        return tensor

    def add_operator(
        self, op: str, inputs: Sequence[Operand], shape: Sequence[int], bits: int, *attrs: Any
    ) -> Tensor:
        """Add any TOSA operator that has one output.

        Args:
            op: Its name in the specification, such as "CONV2D".
            inputs: Its inputs, in the specification's order.
            shape: The shape of the output.
            bits: The bit width of the output.
            *attrs: Its attributes, in the specification's order.

        Returns:
            The output.
        """
        input_names = [self._materialize_operand(operand) for operand in inputs]
        output = self._add_tensor(shape, bits)
        self._serialize_operator(op, input_names, output.name, *attrs)
        return output

    def serialize(self) -> bytes:
        """Return the graph as a TOSA flatbuffer."""
        return bytes(self._serializer.serialize())

    def get_resize_mode(self, linear: bool) -> Any:
        """Return the `mode` attribute of a bilinear or a nearest RESIZE."""
        return self._tosa.ResizeMode.BILINEAR if linear else self._tosa.ResizeMode.NEAREST

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Reshape `x` to `shape`."""
        if x.shape == tuple(shape):
            return x
        return self.add_operator("RESHAPE", [x, list(shape)], shape, x.bits)

    def slice(self, x: Tensor, axis: int, start: int, length: int) -> Tensor:
        """Take `length` elements of `x` along `axis`, from `start`."""
        if length == x.shape[axis]:
            return x
        starts, shape = [0] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, length
        return self.add_operator("SLICE", [x, starts, shape], shape, x.bits)

    def split(self, x: Tensor, axis: int, length: int) -> list[Tensor]:
        """Slice `x` along `axis` into parts of `length` elements. The last may be shorter."""
        size = x.shape[axis]
        return [self.slice(x, axis, i, min(length, size - i)) for i in range(0, size, length)]

    def pad(self, x: Tensor, widths: Sequence[Sequence[int]], fill_value: int) -> Tensor:
        """Pad the int8 tensor `x` by the (before, after) pair in `widths` for each axis."""
        flat_widths = [width for pair in widths for width in pair]
        if not any(flat_widths):
            return x
        shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
        return self.add_operator("PAD", [x, flat_widths, make_scalar(fill_value)], shape, x.bits)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Concatenate any number of `parts` along `axis`."""
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _MAX_TENSOR_LIST_SIZE:
            starts = range(0, len(parts), _MAX_TENSOR_LIST_SIZE)
            groups = [parts[start : start + _MAX_TENSOR_LIST_SIZE] for start in starts]
            return self.concat([self.concat(group, axis) for group in groups], axis)
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.add_operator("CONCAT", parts, shape, parts[0].bits, axis)

    def apply_binary(self, op: str, a: Tensor, b: Tensor | int) -> Tensor:
        """Apply the elementwise operator `op` to inputs of equal rank, with broadcasting."""
        if isinstance(b, int):
            b = self.add_constant(np.full([1] * len(a.shape), b, f"int{a.bits}"))
        shape = np.broadcast_shapes(a.shape, b.shape)
        if op == "MUL":
            return self.add_operator(op, [a, b, make_scalar(0)], shape, 32)
        attrs = [self.propagate_nan] if op in ("MAXIMUM", "MINIMUM") else []
        return self.add_operator(op, [a, b], shape, a.bits, *attrs)

    def apply_table(self, x: Tensor, entries: Array) -> Tensor:
        """Look up the int8 tensor `x` in `entries`, whose first entry is for the input -128."""
        return self.add_operator("TABLE", [x, entries.astype(np.int8)], x.shape, 8)

    def reduce(self, op: str, x: Tensor, axis: int) -> Tensor:
        """Apply the reduction `op` along `axis`, which the result keeps with size 1."""
        shape = [1 if index == axis else size for index, size in enumerate(x.shape)]
        attrs = [axis, self.propagate_nan] if op == "REDUCE_MAX" else [axis]
        return self.add_operator(op, [x], shape, x.bits, *attrs)

    def convolve(
        self, op: str, inputs: Sequence[Operand], shape: Shape, *window_attrs: list[int]
    ) -> Tensor:
        """Add the convolution `op` with int32 output. `window_attrs` are pad, stride, dilation."""
        local_bound = False
        return self.add_operator(op, inputs, shape, 32, *window_attrs, local_bound, self.int32_type)

    def widen(self, x: Tensor, zero_point: int, gain: int = 1, bits: int = 32) -> Tensor:
        """Compute `(x - zero_point) * gain` exactly, from int8 to an integer of `bits` bits."""
        shift = 31 - max(gain.bit_length(), 1)
        inputs: list[Operand] = [
            x,
            make_scalar(gain << shift, 32),
            make_scalar(shift),
            make_scalar(zero_point),
            make_scalar(0, bits),
        ]
        return self._add_rescale(inputs, x.shape, bits, "half-up", per_channel=False)

    def narrow(self, x: Tensor, offset: int = 0) -> Tensor:
        """Compute `x + offset` from int32 to int8, with saturation."""
        multiplier, shift = make_scalar(1 << 30, 32), make_scalar(30, 32)
        identity = Rescale(multiplier, shift, "half-up", offset, -128, 127, np.dtype(np.int8))
        return self.rescale(x, identity)

    def rescale(self, sums: Tensor, rescale: Rescale) -> Tensor:
        """Requantize the int32 tensor `sums` to int8, and apply the fused activation."""
        inputs: list[Operand] = [
            sums,
            rescale.multiplier,
            rescale.shift.astype(np.int8),
            make_scalar(0, 32),
            make_scalar(rescale.zero_point),
        ]
        per_channel = rescale.multiplier.size > 1
        output = self._add_rescale(inputs, sums.shape, 8, rescale.rounding, per_channel)
        return self.clamp(output, rescale.output_min, rescale.output_max)

    def clamp(self, x: Tensor, minimum: int, maximum: int) -> Tensor:
        """Limit the int8 tensor `x` to `minimum` and `maximum`, inclusive."""
        if (minimum, maximum) == (-128, 127):
            return x
        bounds_as_bytes = [minimum & 255], [maximum & 255]
        return self.add_operator("CLAMP", [x], x.shape, 8, *bounds_as_bytes, self.propagate_nan)

    def _add_rescale(
        self, inputs: Sequence[Operand], shape: Shape, bits: int, rounding: str, per_channel: bool
    ) -> Tensor:
        rounding_mode = getattr(self._tosa.RoundingMode, _ROUNDING_MODES[rounding])
        scale32, input_unsigned, output_unsigned = True, False, False
        attrs = scale32, rounding_mode, per_channel, input_unsigned, output_unsigned
        return self.add_operator("RESCALE", inputs, shape, bits, *attrs)

    def _add_tensor(self, shape: Sequence[int], bits: int, name: str | None = None) -> Tensor:
        tensor = Tensor(name or f"t{next(self._name_counter)}", tuple(map(int, shape)), bits)
        self._block.addTensor(tensor.name, tensor.shape, self._get_dtype(bits))
        return tensor

    def _materialize_operand(self, operand: Operand) -> str:
        """Return the name of `operand` in the graph, adding it first if it is a constant."""
        if isinstance(operand, list):
            name, values = f"s{next(self._name_counter)}", [int(value) for value in operand]
            self._serializer.addConst([len(values)], self._tosa.DType.SHAPE, values, name)
            return name
        return (operand if isinstance(operand, Tensor) else self.add_constant(operand)).name

    def _serialize_operator(self, op: str, inputs: list[str], output: str, *attrs: Any) -> None:
        opcode, attribute = getattr(self._tosa.Op, op), self._tosa.TosaSerializerAttribute()
        attribute.setAttribute(opcode, *attrs)
        self._serializer.addOperator(opcode, inputs, [output], attribute)

    def _get_dtype(self, bits: int) -> Any:
        return getattr(self._tosa.DType, f"INT{bits}")
