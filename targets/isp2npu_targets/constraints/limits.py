"""Hardware limits on operator geometry: strides, window sizes, resize ratios and ranks.

Each limit is one `Limit` in `LIMITS`. Its text is used in both diagnostics and the manual.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, prod
from typing import Any

import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit, op_traits, resize
from isp2npu.graph.window import WindowAxis, compute_window_axes
from isp2npu.support.typing import Shape

Shapes = Mapping[str, Shape]
"""Concrete tensor shapes by name."""

type LimitCheck = Callable[[gs.Node, Shapes, Any], object]
"""Given a node, the shapes and the profile's bound, returns the offending value or None."""


@dataclass(frozen=True)
class Limit:
    """One hardware limit.

    Attributes:
        field: The key in the profile's `limits` table that holds the bound.
        operators: The operator types that the limit applies to.
        text: A description of the limit, with `{}` for the bound.
        check: Returns the value by which a node violates the limit, or None.
    """

    field: str
    operators: frozenset[str]
    text: str
    check: LimitCheck

    def describe(self, target: Target) -> str | None:
        """Return the limit as text, or None if `target` does not set it."""
        bound = getattr(target.limits, self.field)
        formatted_bound = " or ".join(map(str, bound)) if isinstance(bound, tuple) else bound
        return None if bound is None else self.text.format(formatted_bound)


def find_exceeded_limits(node: gs.Node, shapes: Shapes, target: Target) -> dict[str, str]:
    """Return a message for each limit that `node` exceeds, keyed by `Limit.field`.

    A node with a tensor that is missing from `shapes` is not checked.
    """
    messages = {}
    if all(tensor.name in shapes for tensor in (*edit.get_variable_inputs(node), *node.outputs)):
        for limit in LIMITS:
            bound = getattr(target.limits, limit.field)
            applies = bound is not None and node.op in limit.operators
            if applies and (actual := limit.check(node, shapes, bound)) is not None:
                messages[limit.field] = f"{limit.describe(target)}, not {actual}"
    return messages


def check_boundary_channels(input_channels: int, output_channels: int, target: Target) -> list[str]:
    """Return a message for each channel count of a segment above `limits.boundary_channels`."""
    max_channels = target.limits.boundary_channels
    return [
        f"at most {max_channels} channels {direction} the accelerator, not {count}"
        for direction, count in (("enter", input_channels), ("leave", output_channels))
        if max_channels is not None and count > max_channels
    ]


def compute_window(node: gs.Node, shapes: Shapes) -> tuple[WindowAxis, ...]:
    """Return the sliding-window geometry of each spatial axis of a convolution or a pool."""
    kernel = None if node.op in op_traits.POOL_OPS else shapes[node.inputs[1].name][2:]
    return compute_window_axes(node.op, node.attrs, shapes[node.inputs[0].name][2:], kernel)


def get_resize_samplings(node: gs.Node, shapes: Shapes) -> dict[int, resize.AxisSampling]:
    """Return the sampling of each axis that the Resize `node` changes, keyed by axis."""
    operands = [edit.get_constant_input(node, index) for index in (1, 2, 3)]
    if not any(operand is not None and operand.size for operand in operands[1:]):
        operands[2] = resize.get_sizes_operand(node.attrs, shapes[node.outputs[0].name])
    return resize.compute_axis_samplings(node.attrs, operands, shapes[node.inputs[0].name])


def _make_max_check(measure: Callable[[gs.Node, Shapes], int]) -> LimitCheck:
    """Return a check that fails where `measure` exceeds the bound."""
    return lambda node, shapes, bound: value if (value := measure(node, shapes)) > bound else None


def _get_max_stride(node: gs.Node, shapes: Shapes) -> int:
    return max(axis.stride if axis.output_size > 1 else 1 for axis in compute_window(node, shapes))


def _get_window_height(node: gs.Node, shapes: Shapes) -> int:
    return compute_window(node, shapes)[0].span


def _get_window_area(node: gs.Node, shapes: Shapes) -> int:
    return prod(axis.span for axis in compute_window(node, shapes))


def _get_partial_window_size(node: gs.Node, shapes: Shapes) -> int:
    """Return the largest kernel size of an AveragePool whose divisor excludes padding, else 0."""
    axes = compute_window(node, shapes)
    count_include_pad = node.attrs.get("count_include_pad", 0)
    has_partial_window = any(
        (axis.count_pool_elements(count_include_pad) < axis.kernel).any() for axis in axes
    )
    return max(axis.kernel for axis in axes) if has_partial_window else 0


def _get_max_channels(node: gs.Node, shapes: Shapes) -> int:
    return max(shapes[tensor.name][1] for tensor in (node.inputs[0], node.outputs[0]))


def _get_max_rank(node: gs.Node, shapes: Shapes) -> int:
    return max(
        len(shapes[tensor.name]) for tensor in (*edit.get_variable_inputs(node), *node.outputs)
    )


def _check_transposed_strides(node: gs.Node, shapes: Shapes, allowed: tuple[int, ...]) -> object:
    strides = [axis.spacing for axis in compute_window(node, shapes)]
    return (
        None if len(set(strides)) == 1 and strides[0] in allowed else " x ".join(map(str, strides))
    )


def _check_resize_factors(node: gs.Node, shapes: Shapes, allowed: tuple[int, ...]) -> object:
    input_shape, output_shape = shapes[node.inputs[0].name], shapes[node.outputs[0].name]
    ratios = [new / old for new, old in zip(output_shape, input_shape, strict=True) if new != old]
    if len(ratios) != 2 or ratios[0] != ratios[1] or ratios[0] not in allowed:
        return " x ".join(f"{ratio:.4g}" for ratio in ratios) or None
    axes = get_resize_samplings(node, shapes).values()
    if all(
        axis.is_centred if resize.is_linear(node.attrs) else axis.is_repetition for axis in axes
    ):
        return None
    return node.attrs.get("coordinate_transformation_mode", "half_pixel") + " sampling"


def _check_resize_mode(node: gs.Node, _shapes: Shapes, allowed: tuple[str, ...]) -> object:
    return None if (mode := node.attrs.get("mode", "nearest")) in allowed else mode


def _get_linear_samplings(node: gs.Node, shapes: Shapes) -> list[resize.AxisSampling]:
    is_linear = resize.has_axis_sampling(node.attrs) and resize.is_linear(node.attrs)
    return list(get_resize_samplings(node, shapes).values()) if is_linear else []


def _get_resize_denominator(node: gs.Node, shapes: Shapes) -> int:
    return max((sampling.unit for sampling in _get_linear_samplings(node, shapes)), default=0)


def _get_resize_size(node: gs.Node, shapes: Shapes) -> int:
    if not _get_linear_samplings(node, shapes):
        return 0
    return max(max(shapes[tensor.name]) for tensor in (node.inputs[0], node.outputs[0]))


def _check_downscale(node: gs.Node, shapes: Shapes, bound: int) -> object:
    ratios = [sampling.step / sampling.unit for sampling in _get_linear_samplings(node, shapes)]
    return f"{max(ratios):.4g}" if max(ratios, default=0) >= bound else None


def _check_upscale(node: gs.Node, shapes: Shapes, bound: int) -> object:
    # With align_corners, an axis of size 1 has a step of 0.
    ratios = [
        sampling.unit / sampling.step if sampling.step else inf
        for sampling in _get_linear_samplings(node, shapes)
    ]
    return f"{max(ratios):.4g}" if max(ratios, default=0) > bound else None


def _check_separable(node: gs.Node, shapes: Shapes, _bound: bool) -> object:
    kernel_sizes = [axis.kernel for axis in compute_window(node, shapes) if axis.kernel > 1]
    return " x ".join(map(str, kernel_sizes)) if len(kernel_sizes) > 1 else None


_CONVOLUTION_OPS = frozenset({"Conv", "ConvTranspose"})

RESIZE_RANGE_LIMITS = tuple(
    Limit(field, frozenset({"Resize"}), f"in linear mode, {text}", check)
    for field, text, check in (
        ("resize_downscale", "the downscale factor is less than {}", _check_downscale),
        ("resize_upscale", "the upscale factor is at most {}", _check_upscale),
        (
            "resize_denominator",
            "input coordinates have a denominator of at most {}",
            _make_max_check(_get_resize_denominator),
        ),
        ("resize_size", "an axis has at most {} elements", _make_max_check(_get_resize_size)),
    )
)
"""The limits of TOSA's RESIZE. Legalization rewrites a Resize that exceeds one as Gathers."""

LIMITS = (
    Limit(
        "stride",
        op_traits.POOL_OPS | {"Conv"},
        "the stride is at most {}",
        _make_max_check(_get_max_stride),
    ),
    Limit(
        "kernel_height",
        _CONVOLUTION_OPS,
        "a dilated kernel is at most {} rows tall",
        _make_max_check(_get_window_height),
    ),
    Limit(
        "kernel_area",
        _CONVOLUTION_OPS,
        "a dilated kernel's area is at most {}",
        _make_max_check(_get_window_area),
    ),
    Limit(
        "transposed_strides",
        frozenset({"ConvTranspose"}),
        "the stride is {} on both axes",
        _check_transposed_strides,
    ),
    Limit(
        "pool_height",
        op_traits.POOL_OPS,
        "a window is at most {} rows tall",
        _make_max_check(_get_window_height),
    ),
    Limit(
        "pool_area",
        op_traits.POOL_OPS,
        "a window's area is at most {}",
        _make_max_check(_get_window_area),
    ),
    Limit(
        "padded_average",
        frozenset({"AveragePool"}),
        "a window whose average excludes padding has sides of at most {}",
        _make_max_check(_get_partial_window_size),
    ),
    Limit(
        "resize_factors",
        frozenset({"Resize"}),
        "it upsamples both axes by {}, with half-pixel centres",
        _check_resize_factors,
    ),
    Limit("resize_modes", frozenset({"Resize"}), "the mode is {}", _check_resize_mode),
    *RESIZE_RANGE_LIMITS,
    Limit("separable", _CONVOLUTION_OPS, "a kernel is one row or one column", _check_separable),
    Limit(
        "channels",
        op_traits.WEIGHTED_OPS,
        "there are at most {} channels",
        _make_max_check(_get_max_channels),
    ),
    Limit(
        "rank",
        op_traits.ACCELERATOR_OPS,
        "a tensor has at most {} axes",
        _make_max_check(_get_max_rank),
    ),
)
