"""Channel dependency analysis: which channels a transform must change together.

Structured pruning needs the same analysis, as in DepGraph (Fang et al., 2023). Here it is done by
label propagation. Each element of a tensor gets an integer label, and a layer that can absorb the
transform gives its output channels new ones. Labels pass through data movement as the data does, so
concatenations, slices and shuffles need no special rules. An operator that combines elements, such
as Add, unifies their labels. The connected components of unified labels are the equivalence
classes.

A label array has size 1 on each axis along which it is constant, so it is usually one vector.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import override

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from isp2npu.graph import data_movement, op_traits
from isp2npu.support.typing import Array, Shape
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_targets.operators.data_movement import DataMovement
from isp2npu_targets.operators.lowering import get_fill_value

FIXED_CLASS = 0
"""The label and the class of the channels that cannot change."""

_SIGNATURE_RANGE = 1 << 40
"""The range of a signature's random terms: collisions are negligible, and sums fit in 64 bits."""
_PER_CHANNEL_OPS = (
    op_traits.POOL_OPS
    | op_traits.SUM_REDUCTION_OPS
    | op_traits.MAX_REDUCTION_OPS
    | op_traits.MIN_MAX_OPS
    | {"Flatten", "Pad"}
)


@dataclass(frozen=True)
class ChannelEquivalenceClasses:
    """A partition of all channels into classes that must change together.

    Each array holds class indices, from `FIXED_CLASS` to `count` - 1.

    Attributes:
        count: The number of classes.
        by_tensor: The class of each channel of each tensor that has statistics.
        by_layer_input: The class of each input channel of each weighted layer, by layer name.
        by_boundary: The class of each channel of the tensors that the host scales.
        by_constant: For each constant that is scaled with its layer's other input, classes that
            broadcast against it.
    """

    count: int
    by_tensor: dict[str, Array]
    by_layer_input: dict[str, Array]
    by_boundary: dict[str, Array]
    by_constant: dict[str, Array]

    @cached_property
    def signatures(self) -> Array:
        """A hash, equal for classes that occur equally often in every tensor and layer input."""
        signatures, generator = np.zeros(self.count, np.int64), np.random.default_rng(0)
        for channel_classes in (*self.by_tensor.values(), *self.by_layer_input.values()):
            np.add.at(signatures, channel_classes, generator.integers(1, _SIGNATURE_RANGE))
        return signatures

    def group_by_signature(self) -> list[Array]:
        """Return all classes but `FIXED_CLASS`, in sets that span the same tensors and layers."""
        first_free = FIXED_CLASS + 1
        ordered = first_free + np.argsort(self.signatures[first_free:], kind="stable")
        groups = np.split(ordered, np.flatnonzero(np.diff(self.signatures[ordered])) + 1)
        return [group for group in groups if group.size]


def find_equalization_classes(
    float_graph: FloatGraph, boundary_tensors: set[str]
) -> ChannelEquivalenceClasses:
    """Return the classes of channels that must share one equalization scale.

    Weights absorb a scale for each channel, and a table absorbs one scale for its entire output.

    Args:
        float_graph: The calibrated layers.
        boundary_tensors: The tensors to or from the host whose channels the host may scale.
    """
    return _EqualizationTracer(float_graph, boundary_tensors).trace_classes()


def find_permutation_classes(float_graph: FloatGraph) -> ChannelEquivalenceClasses:
    """Return the classes of channels that must move together when channels are reordered."""
    return _PermutationTracer(float_graph, set()).trace_classes()


def find_duplication_classes(float_graph: FloatGraph) -> ChannelEquivalenceClasses:
    """Return the classes of channels that must all be duplicated if one of them is."""
    return _DuplicationTracer(float_graph, set()).trace_classes()


class _LabelTracer(ABC):
    """Propagates labels in execution order. A subclass has the rules of one transform."""

    def __init__(self, float_graph: FloatGraph, boundary_tensors: set[str]):
        self._float_graph = float_graph
        self._boundary_tensors = sorted(boundary_tensors & float_graph.shapes.keys())
        self._label_count = FIXED_CLASS + 1
        self._unified_pairs: list[Array] = [np.full((2, 1), FIXED_CLASS)]
        self._tensor_labels: dict[str, Array] = {}
        self._layer_input_labels: dict[str, Array] = {}
        self._constant_labels: dict[str, Array] = {}

    def trace_classes(self) -> ChannelEquivalenceClasses:
        """Label every tensor, and return the connected components of the unified labels."""
        float_graph = self._float_graph
        for name in float_graph.list_accelerator_inputs():
            if name in self._boundary_tensors:
                shape, axis = float_graph.shapes[name], float_graph.channel_axes[name]
                label_shape = [size if index == axis else 1 for index, size in enumerate(shape)]
                self._tensor_labels[name] = self._create_labels(shape[axis], 2).reshape(label_shape)
        for layer in float_graph.layers:
            self._trace_layer(layer)

        tensor_labels = {
            name: self._reduce_to_channels(
                self._get_labels(name), statistics.axis, len(statistics.channels)
            )
            for name, statistics in float_graph.statistics.items()
        }
        boundary_labels = {}
        for name in self._boundary_tensors:
            axis = float_graph.channel_axes[name]
            boundary_labels[name] = self._reduce_to_channels(
                self._get_labels(name), axis, float_graph.shapes[name][axis]
            )
        first, second = np.concatenate(self._unified_pairs, axis=1)
        adjacency = coo_array(
            (np.ones(first.size, bool), (first, second)), shape=(self._label_count,) * 2
        )
        class_count, class_by_label = connected_components(adjacency, directed=False)

        def map_to_classes(labels_by_name: dict[str, Array]) -> dict[str, Array]:
            return {name: class_by_label[labels] for name, labels in labels_by_name.items()}

        return ChannelEquivalenceClasses(
            count=class_count,
            by_tensor=map_to_classes(tensor_labels),
            by_layer_input=map_to_classes(self._layer_input_labels),
            by_boundary=map_to_classes(boundary_labels),
            by_constant=map_to_classes(self._constant_labels),
        )

    def _trace_layer(self, layer: FloatLayer) -> None:
        float_graph, inputs = self._float_graph, self._get_input_labels(layer)
        if layer.is_weighted:
            in_channels = float_graph.shapes[layer.inputs[0]][1]
            self._layer_input_labels[layer.name] = self._reduce_to_channels(
                inputs[0], 1, in_channels
            )
        if layer.op in op_traits.SHARED_SCALE_OPS | op_traits.SUM_REDUCTION_OPS:
            labels = self._propagate_data_movement(layer, inputs)
        else:
            labels = self._propagate_computation(layer, inputs)
        if labels is None:
            self._fix_labels(*inputs)
            return
        if layer.output in float_graph.fixed_params or (
            layer.output in float_graph.preserved_tensors
            and layer.output not in self._boundary_tensors
        ):
            self._fix_labels(labels)
        missing_axis_count = len(float_graph.shapes[layer.output]) - labels.ndim
        self._tensor_labels[layer.output] = labels.reshape((1,) * missing_axis_count + labels.shape)

    @abstractmethod
    def _propagate_computation(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        """Return the output's labels, or None if neither the output nor the inputs may change."""

    def _propagate_data_movement(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        """Do as `_propagate_computation`, for data movement, pooling and reductions."""
        op, labels = layer.op, inputs[0]
        input_shape = self._get_shape(layer.inputs[0], layer)
        output_shape = self._float_graph.shapes[layer.output]
        operands = [operand for operand in layer.operands if not isinstance(operand, str)]
        if op in op_traits.MIN_MAX_OPS:
            return self._unify_labels(*inputs)
        if op in op_traits.POOL_OPS:
            return self._unify_along_axes(labels, [2, 3])
        if op in ("Pad", "Resize"):
            resized_axes = [
                axis for axis, size in enumerate(output_shape) if input_shape[axis] != size
            ]
            return None if get_fill_value(layer) else self._unify_along_axes(labels, resized_axes)
        if op in op_traits.SUM_REDUCTION_OPS | op_traits.MAX_REDUCTION_OPS:
            axes, keep_dims = data_movement.get_reduced_axes(
                op, layer.attrs, operands[0] if operands else None, len(input_shape)
            )
            reduced = self._unify_along_axes(labels, list(axes))
            return self._propagate_clamp(layer, reduced if keep_dims else reduced.squeeze(axes))
        if op == "Concat":
            return self._concatenate_labels(layer, inputs)
        if labels.size == 1:
            return labels.reshape((1,) * len(output_shape))
        expanded = np.broadcast_to(labels.astype(np.int32), input_shape)
        if op in op_traits.RESHAPE_OPS:
            return _collapse_constant_axes(expanded.reshape(output_shape))
        if len(operands) < len(layer.operands):
            # An operand is computed at run time.
            return None
        return _collapse_constant_axes(
            DataMovement(op, layer.attrs, FIXED_CLASS)(expanded, *operands)
        )

    def _propagate_clamp(self, layer: FloatLayer, labels: Array) -> Array:
        """Return `labels` after the fused activation of `layer`."""
        return labels

    def _concatenate_labels(self, layer: FloatLayer, inputs: list[Array]) -> Array:
        axis = layer.attrs["axis"] % len(self._float_graph.shapes[layer.output])
        common_shape = np.max([labels.shape for labels in inputs], axis=0).tolist()
        sizes = [self._get_shape(name, layer)[axis] for name in layer.inputs]
        parts = [
            np.broadcast_to(labels, [*common_shape[:axis], size, *common_shape[axis + 1 :]])
            for labels, size in zip(inputs, sizes, strict=True)
        ]
        return _collapse_constant_axes(np.concatenate(parts, axis))

    def _get_input_labels(self, layer: FloatLayer) -> list[Array]:
        return [self._get_labels(name, layer) for name in layer.inputs]

    def _get_labels(self, name: str, layer: FloatLayer | None = None) -> Array:
        """Return the labels of a tensor, or of a constant of `layer`. Unlabelled ones are fixed."""
        if name in self._tensor_labels:
            return self._tensor_labels[name]
        return np.full((1,) * len(self._get_shape(name, layer)), FIXED_CLASS)

    def _get_shape(self, name: str, layer: FloatLayer | None) -> Shape:
        if layer and name in layer.constants:
            return layer.constants[name].shape
        return self._float_graph.shapes[name]

    def _create_labels(self, count: int, rank: int) -> Array:
        """Return `count` new labels that broadcast along axis 1 of a tensor of `rank` axes."""
        start = self._label_count
        self._label_count += count
        return np.arange(start, self._label_count).reshape(-1, *[1] * (rank - 2))

    def _unify_labels(self, *label_arrays: Array) -> Array:
        """Put the labels at equal indices into one class, and return the first array, broadcast."""
        first, *others = np.broadcast_arrays(*label_arrays)
        self._unified_pairs += [
            np.stack([first.reshape(-1), other.reshape(-1)]) for other in others
        ]
        return first

    def _fix_labels(self, *label_arrays: Array) -> None:
        """Put all the labels into `FIXED_CLASS`."""
        for labels in label_arrays:
            self._unify_labels(labels, np.array(FIXED_CLASS))

    def _unify_along_axes(self, labels: Array, axes: list[int]) -> Array:
        """Unify the labels along `axes`, and return them with size 1 on those axes."""
        reduced = labels[tuple(slice(1 if axis in axes else None) for axis in range(labels.ndim))]
        if reduced.size < labels.size:
            self._unify_labels(labels, reduced)
        return reduced

    def _reduce_to_channels(self, labels: Array, axis: int, channel_count: int) -> Array:
        """Unify the labels along every axis but `axis`, and return one for each channel."""
        other_axes = [other for other in range(labels.ndim) if other != axis]
        labels = self._unify_along_axes(labels, other_axes)
        if labels.size not in (1, channel_count):
            labels = self._unify_along_axes(labels, [axis])
        return np.broadcast_to(labels.reshape(-1) if labels.size else FIXED_CLASS, channel_count)


class _EqualizationTracer(_LabelTracer):
    """A scale passes through each operator for which f(x / s) = f(x) / s when s > 0."""

    @override
    def _get_input_labels(self, layer: FloatLayer) -> list[Array]:
        """Label an added or concatenated constant like the layer's variable input."""
        inputs = super()._get_input_labels(layer)
        if layer.op not in ("Add", "Sub", "Concat") or not layer.constants:
            return inputs
        variable_labels = inputs[[name in layer.constants for name in layer.inputs].index(False)]
        if layer.op == "Concat" and variable_labels.shape[layer.attrs["axis"]] > 1:
            return inputs
        self._constant_labels |= dict.fromkeys(layer.constants, variable_labels)
        return [
            self._constant_labels.get(name, labels)
            for name, labels in zip(layer.inputs, inputs, strict=True)
        ]

    @override
    def _propagate_computation(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        rank = len(self._float_graph.shapes[layer.output])
        if layer.is_weighted:
            return self._propagate_clamp(layer, self._create_labels(len(layer.filters), rank))
        if layer.elementwise_function is not None:
            if layer.is_homogeneous:
                return inputs[0]
            # All channels share the table, so its output can have only one scale.
            self._fix_labels(inputs[0])
            return self._create_labels(1, 0).reshape(())
        if layer.op == op_traits.RECURRENCE:
            return inputs[0]
        if layer.op in ("Add", "Sub"):
            return self._propagate_clamp(layer, self._unify_labels(*inputs))
        if layer.op in ("Mul", "PRelu", "Clip"):
            # The scale follows the largest variable input. A gate, slope or constant is fixed.
            sizes = [
                0 if name in layer.constants else prod(self._get_shape(name, layer))
                for name in layer.inputs
            ]
            data_labels = inputs.pop(sizes.index(max(sizes)))
            self._fix_labels(*inputs)
            return self._propagate_clamp(layer, data_labels)
        return None

    @override
    def _propagate_clamp(self, layer: FloatLayer, labels: Array) -> Array:
        """Fix the labels unless the lower bound is 0. Equalization handles a Relu6's upper one."""
        if layer.clamp[0] != 0 and layer.clamp != (-inf, inf):
            self._fix_labels(labels)
        return labels


class _PermutationTracer(_LabelTracer):
    """A permutation passes through per-channel operators, and a dense layer absorbs it."""

    @override
    def _propagate_computation(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        if layer.is_depthwise or layer.op in (op_traits.TABLE, "Clip"):
            return inputs[0]
        if layer.is_weighted and layer.groups == 1:
            return self._create_labels(
                len(layer.filters), len(self._float_graph.shapes[layer.output])
            )
        return self._unify_labels(*inputs) if layer.op in op_traits.ARITHMETIC_OPS else None


class _DuplicationTracer(_PermutationTracer):
    """As for a permutation, but channels must stay on axis 1, and nothing may use their count."""

    @cached_property
    def _fixed_shape_tensors(self) -> set[str]:
        """The tensors that the host consumes, or whose channels are not on axis 1."""
        return self._float_graph.get_host_inputs() | {
            name
            for name, statistics in self._float_graph.statistics.items()
            if statistics.axis != 1
        }

    @override
    def _propagate_computation(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        if layer.op in op_traits.ARITHMETIC_OPS and not self._preserves_channels(layer):
            return None
        return self._enforce_fixed_shape(layer, super()._propagate_computation(layer, inputs))

    @override
    def _propagate_data_movement(self, layer: FloatLayer, inputs: list[Array]) -> Array | None:
        if layer.op == "Concat":
            is_supported = layer.attrs["axis"] % len(self._float_graph.shapes[layer.output]) == 1
        else:
            # A Resize with a third operand, `sizes`, specifies the channel count.
            is_resize_by_scales = layer.op == "Resize" and len(layer.operands) < 3
            is_supported = self._preserves_channels(layer) and (
                is_resize_by_scales or layer.op in _PER_CHANNEL_OPS
            )
        labels = super()._propagate_data_movement(layer, inputs) if is_supported else None
        if labels is not None and labels.size < inputs[0].size:
            return None
        return self._enforce_fixed_shape(layer, labels)

    def _preserves_channels(self, layer: FloatLayer) -> bool:
        """Return whether all inputs have one rank, and the output's batch and channel sizes."""
        shapes = [self._get_shape(name, layer) for name in (*layer.inputs, layer.output)]
        return len({shape[:2] for shape in shapes}) == len(set(map(len, shapes[:-1]))) == 1

    def _enforce_fixed_shape(self, layer: FloatLayer, labels: Array | None) -> Array | None:
        """Return `labels`, after fixing them if the output of `layer` must keep its shape."""
        if labels is not None and layer.output in self._fixed_shape_tensors:
            self._fix_labels(labels)
        return labels


def _collapse_constant_axes(labels: Array) -> Array:
    """Return `labels` with size 1 on each axis along which they are constant."""
    for axis in reversed(range(labels.ndim)):
        first = labels[(*[slice(None)] * axis, slice(1))]
        if labels.strides[axis] == 0 or (labels == first).all():
            labels = first
    return labels
