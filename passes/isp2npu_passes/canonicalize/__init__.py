"""The `canonicalize` pass, which rewrites every exporter's graph to one canonical form.

All rewrites preserve the float model's results, up to floating-point rounding.
"""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from isp2npu.graph import edit, shapes
from isp2npu.pipeline.base import CANONICAL, Context, Pass
from isp2npu_passes.canonicalize import (
    affine,
    convolution,
    gemm,
    layouts,
    padding,
    resize,
    scatter,
    simplification,
)
from isp2npu_passes.canonicalize.constants import fold_constants
from isp2npu_passes.canonicalize.squeeze import set_squeeze_axes

_RULES: tuple[edit.Rule, ...] = (
    simplification.remove_identity,
    simplification.expand_variadic_sum,
    simplification.expand_split,
    simplification.make_reshape_batch_dynamic,
    padding.expand_pad_axes,
    resize.resolve_aspect_ratio_policy,
    resize.expand_resize_axes,
    resize.convert_sizes_to_scales,
    gemm.convert_matmul_to_gemm,
    gemm.normalize_gemm,
    convolution.add_zero_bias,
    convolution.convert_1d_to_2d,
    padding.fold_pad_into_conv,
    padding.separate_average_pool_padding,
    scatter.expand_slice_assignment,
    affine.fold_into_producer,
    affine.fold_into_consumer,
    layouts.merge_transposes,
    layouts.sink_transpose,
    layouts.merge_reshapes,
    layouts.sink_reshape,
)
"""Rules that are applied until none matches. For each node, the first matching rule wins."""

_SINGLE_PASS_RULES = (padding.crop_same_padding, resize.isolate_aspect_ratio_resize)
"""Rules that insert nodes upstream of the matched node, which would therefore match again."""


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Fold constants, BatchNorm, Pad and layout changes, and give each operator one form."""

    requires = frozenset()
    ensures = frozenset({CANONICAL})
    disturbs = frozenset()

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Rewrite `graph` in place until it is canonical."""
        set_squeeze_axes(graph, context)
        _apply_until_stable(graph, context)
        if edit.apply(graph, _SINGLE_PASS_RULES):
            shapes.infer_shapes(graph, context.samples[0])
            _apply_until_stable(graph, context)


def _apply_until_stable(graph: gs.Graph, context: Context) -> None:
    # New tensors get their shapes between iterations, which lets further rules match.
    while fold_constants(graph) | edit.apply(graph, _RULES):
        shapes.infer_shapes(graph, context.samples[0])
