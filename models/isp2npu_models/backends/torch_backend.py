"""The torch backend. Every rounding uses the straight-through estimator."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isp2npu.executor import apply_recurrence
from isp2npu.support.typing import Array


def round_ste(values: Tensor, rounding: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """Apply `rounding` with the straight-through estimator, whose gradient is 1."""
    if not values.requires_grad:
        return rounding(values)
    return rounding(values.detach()) + (values - values.detach())


class TorchBackend:
    """Computes a block's arithmetic on torch tensors, with gradients."""

    def name_scope(self, _name: str) -> AbstractContextManager[None]:
        """Return an empty context. Only ONNX nodes have names."""
        return nullcontext()

    def make_constant(self, values: Array, like: Any) -> Any:
        """Return `values` as an operand for arithmetic with the signal `like`."""
        return torch.from_numpy(values).to(like.dtype).to(like.device)

    def to_float(self, x: Any) -> Any:
        """Convert the integer signal `x` to float."""
        return x

    def to_integer(self, x: Any) -> Any:
        """Round the float signal `x` to the nearest integer."""
        return round_ste(x)

    def compute_percentile(self, x: Any, one_in: int) -> tuple[Any, Any]:
        """Return a high percentile and the maximum of each 16-bit frame in `x`, both at least 1.

        The percentile is the lowest value that only one in `one_in` of the nonzero samples exceeds.
        """
        descending = x.flatten(1).sort(descending=True).values.clamp(min=1)
        rank = (x > 0).sum((1, 2, 3))[:, None] // one_in
        return descending.gather(1, rank)[..., None, None], descending[:, :1, None, None]

    def divide(self, x: Any, divisor: Any) -> Any:
        """Divide integers, rounding towards zero. A power of two shifts the magnitude."""
        return round_ste(x / divisor, torch.trunc)

    def apply_table(self, x: Any, _max_index: int, function: Callable[[Any], Any]) -> Any:
        """Apply a lookup table of the rounded, non-negative `function` on 0..`max_index`."""
        return round_ste(function(x))

    def convolve_integer(
        self, x: Any, weights: Tensor, zero_point: int, strides: Sequence[int], groups: int
    ) -> Any:
        """Convolve the bytes `x` less `zero_point` with integers in +-127, without padding."""
        return self.convolve(
            x - zero_point if zero_point else x, weights, None, strides, (0, 0), groups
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
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(x, weights, bias, tuple(strides), tuple(padding), 1, groups)

    def pad_edge(self, x: Any, top: int, bottom: int, left: int, right: int) -> Any:
        """Pad `x` by repeating its edge samples."""
        return functional.pad(x, (left, right, top, bottom), mode="replicate")

    def take(self, x: Any, axis: int, indices: Array) -> Any:
        """Gather `indices` along `axis`."""
        return x.index_select(axis, torch.from_numpy(indices).to(x.device))

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Concatenate `parts` along the channel axis."""
        return torch.cat(list(parts), 1)

    def depth_to_space(self, x: Any, block: int) -> Any:
        """Rearrange each `block` squared adjacent channels into one block of pixels."""
        return functional.pixel_shuffle(x, block) if block > 1 else x

    def interpolate(self, x: Any, size: Sequence[int]) -> Any:
        """Resize `x` bilinearly to the height and width `size`."""
        return functional.interpolate(x, tuple(size), mode="bilinear")

    def apply_recurrence(self, x: Any, a: Tensor, b0: Tensor, b1: Tensor) -> Any:
        """Filter down the rows with `h[y] = a h[y-1] + b0 x[y] + b1 x[y-1]`."""
        return apply_recurrence(x, a, b0, b1)

    def max_pool(self, x: Any, factor: int) -> Any:
        """Take the maximum of each `factor` x `factor` block. The last blocks may be partial."""
        return functional.max_pool2d(x, factor, ceil_mode=True)

    def upsample(self, x: Any, factor: int, like: Any) -> Any:
        """Enlarge `x` bilinearly by `factor`, and crop it to the size of `like`."""
        enlarged = functional.interpolate(x, scale_factor=factor, mode="bilinear")
        return enlarged[:, :, : like.shape[2], : like.shape[3]]


TORCH_BACKEND = TorchBackend()
