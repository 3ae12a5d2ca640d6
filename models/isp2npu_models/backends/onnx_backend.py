"""The ONNX backend, which writes a block's arithmetic as standard nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.graph import edit
from isp2npu.graph.op_traits import RECURRENCE
from isp2npu.support.typing import Array

_SLICE_END = np.iinfo(np.int32).max


def _to_array(value: Any, dtype: Any) -> Array:
    return np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value, dtype)


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """A tensor of the graph being built. Each operation on it appends a node."""

    backend: OnnxBackend
    tensor: gs.Variable

    def apply(self, op: str, *operands: Any, dtype: Any = None, **attrs: Any) -> OnnxTensor:
        """Append the operator `op` with this tensor as its first input, and return its output."""
        return self.backend.add_node(op, [self, *operands], dtype or self.tensor.dtype, **attrs)

    def cast(self, dtype: Any) -> OnnxTensor:
        """Convert to `dtype`, with a Cast node only if the type differs."""
        if self.tensor.dtype == dtype:
            return self
        onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.apply("Cast", dtype=dtype, to=onnx_type)

    def _to_operand(self, other: Any) -> Any:
        return (
            other if isinstance(other, OnnxTensor | None) else _to_array(other, self.tensor.dtype)
        )

    def __add__(self, other: Any) -> OnnxTensor:
        """Append an Add, unless `other` is 0."""
        return self if _is_number_equal(other, 0) else self.apply("Add", self._to_operand(other))

    def __sub__(self, other: Any) -> OnnxTensor:
        """Append a Sub, unless `other` is 0."""
        return self if _is_number_equal(other, 0) else self.apply("Sub", self._to_operand(other))

    def __mul__(self, other: Any) -> OnnxTensor:
        """Append a Mul, unless `other` is 1."""
        return self if _is_number_equal(other, 1) else self.apply("Mul", self._to_operand(other))

    def __truediv__(self, other: Any) -> OnnxTensor:
        """Append a Div, unless `other` is 1."""
        return self if _is_number_equal(other, 1) else self.apply("Div", self._to_operand(other))

    def __pow__(self, other: Any) -> OnnxTensor:
        """Append a Pow."""
        return self.apply("Pow", self._to_operand(other))

    def __abs__(self) -> OnnxTensor:
        """Append an Abs."""
        return self.apply("Abs")

    __radd__ = __add__

    def __getitem__(self, parts: tuple[slice, ...]) -> OnnxTensor:
        """Append a Slice, unless `parts` select everything."""
        axes = [axis for axis, part in enumerate(parts) if part != slice(None)]
        starts = [parts[axis].start or 0 for axis in axes]
        ends = [_SLICE_END if parts[axis].stop is None else parts[axis].stop for axis in axes]
        return self.apply("Slice", starts, ends, axes) if axes else self

    def clamp(self, low: float | None = None, high: float | None = None) -> OnnxTensor:
        """Append a Clip."""
        return self.apply("Clip", self._to_operand(low), self._to_operand(high))

    def relu(self) -> OnnxTensor:
        """Append a Relu."""
        return self.apply("Relu")

    def sigmoid(self) -> OnnxTensor:
        """Append a Sigmoid."""
        return self.apply("Sigmoid")

    def log(self) -> OnnxTensor:
        """Append a Log."""
        return self.apply("Log")

    def exp(self) -> OnnxTensor:
        """Append an Exp."""
        return self.apply("Exp")


def _is_number_equal(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


class OnnxBackend:
    """Appends a block's arithmetic to a graph. Its methods match those of `TorchBackend`."""

    def __init__(self, graph: gs.Graph):
        """Append to `graph`, with names that differ from all that it has."""
        self.graph = graph
        self._scope: list[str] = []
        used_names = (name for n in graph.nodes for name in (n.name, *(t.name for t in n.outputs)))
        self._names = edit.UniqueNames([*used_names, *(tensor.name for tensor in graph.inputs)])

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Return a context that prefixes `name` to new node names, as the manifest shows them."""
        self._scope.append(name)
        try:
            yield
        finally:
            self._scope.pop()

    def add_node(self, op: str, inputs: Sequence[Any], dtype: Any, **attrs: Any) -> OnnxTensor:
        """Append a node whose output has the type `dtype`, and return that output."""
        result = gs.Variable(
            self._names.make_unique_name("/".join([*self._scope, op])), np.dtype(dtype)
        )
        tensors = [value.tensor if isinstance(value, OnnxTensor) else value for value in inputs]
        return OnnxTensor(self, edit.add(self.graph, op, tensors, result, **attrs))

    def make_constant(self, values: Array, _like: Any) -> Any:
        """Return `values` as an operand for arithmetic with the signal `like`."""
        return values

    def to_float(self, x: Any) -> Any:
        """Convert the integer signal `x` to float."""
        return x.cast(np.float32)

    def to_integer(self, x: Any) -> Any:
        """Round the float signal `x` to the nearest integer."""
        return x.apply("Round").cast(np.int32)

    def compute_percentile(self, x: Any, one_in: int) -> tuple[Any, Any]:
        """Return a high percentile and the maximum of each 16-bit frame in `x`, both at least 1.

        The percentile is the lowest value that only one in `one_in` of the nonzero samples exceeds.
        It is read from a histogram, as in the statistics block of an ISP.
        """
        flat = x.apply("Flatten")
        empty = (flat[:, :1] * 0).apply("Expand", [1, 1 << 16])
        counts = empty.apply("ScatterElements", flat, flat.clamp(0, 1), axis=1, reduction="add")
        counts_above = counts.apply("CumSum", np.int64(1), reverse=1, exclusive=1)

        def find_lowest_value(max_count: Any) -> Any:
            value = (counts_above - max_count).clamp(0, 1).apply("ReduceSum", [1]).clamp(1)
            return value.apply("Reshape", [-1, 1, 1, 1])

        return find_lowest_value(counts_above[:, :1] / one_in), find_lowest_value(0)

    def divide(self, x: Any, divisor: Any) -> Any:
        """Divide integers, rounding towards zero. A power of two shifts the magnitude."""
        return x / divisor

    def apply_table(self, x: Any, max_index: int, function: Callable[[Any], Any]) -> Any:
        """Apply a lookup table of the rounded, non-negative `function` on 0..`max_index`.

        The function is written in float between two casts, which `fold-luts` turns into the table.
        """
        with torch.no_grad():
            max_value = round(float(function(torch.arange(max_index + 1.0)).max())) + 1
        index = x.clamp(0, max_index).cast(np.uint8 if max_index < 256 else np.uint16)
        values = function(index.cast(np.float32)).apply("Round")
        return values.cast(np.uint16 if max_value < 1 << 16 else np.int32).cast(np.int32)

    def convolve_integer(
        self, x: Any, weights: Tensor, zero_point: int, strides: Sequence[int], groups: int
    ) -> Any:
        """Convolve the bytes `x` less `zero_point` with integers in +-127, without padding."""
        # With signed weights, onnxruntime's products saturate on processors without VNNI.
        operands = _to_array(weights + 128, np.uint8), np.uint8(zero_point), np.uint8(128)
        return x.cast(np.uint8).apply(
            "ConvInteger", *operands, dtype=np.int32, strides=list(strides), group=groups
        )

    def convolve(
        self,
        x: Any,
        weights: Tensor,
        bias: Tensor | None,
        strides: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        groups: int = 1,
    ) -> Any:
        """Apply a float convolution. `padding` is for both ends of each spatial axis."""
        biases = np.zeros(len(weights)) if bias is None else bias
        parameters = _to_array(weights, np.float32), _to_array(biases, np.float32)
        return x.apply(
            "Conv", *parameters, strides=list(strides), pads=[*padding] * 2, group=groups
        )

    def pad_edge(self, x: Any, top: int, bottom: int, left: int, right: int) -> Any:
        """Pad `x` by repeating its edge samples."""
        pads = [0, 0, top, left, 0, 0, bottom, right]
        return x.apply("Pad", pads, mode="edge") if any(pads) else x

    def take(self, x: Any, axis: int, indices: Array) -> Any:
        """Gather `indices` along `axis`."""
        return x.apply("Gather", indices, axis=axis)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Concatenate `parts` along the channel axis."""
        return parts[0].apply("Concat", *parts[1:], axis=1) if len(parts) > 1 else parts[0]

    def depth_to_space(self, x: Any, block: int) -> Any:
        """Rearrange each `block` squared adjacent channels into one block of pixels."""
        if block == 1:
            return x
        # uint8 is the only integer type that onnxruntime's DepthToSpace takes.
        converted = x if edit.is_float(x.tensor) else x.cast(np.uint8)
        return converted.apply("DepthToSpace", blocksize=block, mode="CRD").cast(x.tensor.dtype)

    def interpolate(self, x: Any, size: Sequence[int]) -> Any:
        """Resize `x` bilinearly to the height and width `size`."""
        return x.apply("Resize", None, None, list(size), axes=[2, 3], mode="linear")

    def apply_recurrence(self, x: Any, a: Tensor, b0: Tensor, b1: Tensor) -> Any:
        """Filter down the rows with `h[y] = a h[y-1] + b0 x[y] + b1 x[y-1]`."""
        return x.apply(RECURRENCE, *(_to_array(part, np.float32) for part in (a, b0, b1)))

    def max_pool(self, x: Any, factor: int) -> Any:
        """Take the maximum of each `factor` x `factor` block. The last blocks may be partial."""
        return x.apply("MaxPool", kernel_shape=[factor] * 2, strides=[factor] * 2, ceil_mode=1)

    def upsample(self, x: Any, factor: int, like: Any) -> Any:
        """Enlarge `x` bilinearly by `factor`, and crop it to the size of `like`."""
        enlarged = x.apply(
            "Resize", None, np.asarray([1, 1, factor, factor], np.float32), mode="linear"
        )
        return enlarged.apply("Slice", [0, 0], like.apply("Shape", dtype=np.int64, start=2), [2, 3])
