"""The quantizer's input: the accelerator's float layers, with their calibration statistics."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx
import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.executor import evaluate_function
from isp2npu.graph import edit, op_traits
from isp2npu.graph.elementwise_function import ElementwiseFunction
from isp2npu.graph.layout import infer_channel_axes
from isp2npu.graph.window import to_filters
from isp2npu.metadata import EQUALIZATION_STEPS_PER_OCTAVE, Origin
from isp2npu.support.typing import Array, Shape
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics
from isp2npu_targets.ir.layers import (
    Layer,
    QuantParamsMap,
    find_fused_activation,
    get_clamp_range,
    get_data_inputs,
    get_operands,
)

_EMPTY = np.zeros(0, np.float32)
_HOMOGENEITY_PROBES = np.geomspace(1e-4, 1e5, 19)
"""The magnitudes at which a function is tested for homogeneity. A narrower range could miss a
breakpoint or a saturation of the function."""
_HOMOGENEITY_TOLERANCE = 1e-9
"""The relative difference of slopes that is float64 rounding. A larger one would let equalization
change the float results."""


@dataclass
class FloatLayer(Layer):
    """One accelerator operator before quantization. Its `constants` and `operands` are float."""

    pre_activation: str = ""
    """The name, in the original graph, of its result before the fused activation."""
    filters: Array = field(default_factory=_EMPTY.copy)
    """A weighted layer's weights, as [output, input per group, height, width]."""
    bias: Array = field(default_factory=_EMPTY.copy)
    elementwise_function: ElementwiseFunction | None = None
    """The function of a lookup table layer, and None for any other layer."""
    gain: float = 1.0
    """The multiplier of that function's values, into which equalization is folded."""
    input_std: Array = field(default_factory=_EMPTY.copy)
    """The standard deviation of each input channel of a weighted layer."""

    @classmethod
    def from_node(cls, node: gs.Node, activation: gs.Node | None) -> FloatLayer:
        """Build the layer of `node`, with the Relu or Clip `activation` fused into it."""
        attrs = dict(node.attrs)
        function = attrs.pop("curve", None)
        layer = cls(
            name=node.name,
            op="Clip" if node.op in op_traits.CLAMP_OPS else node.op,
            attrs=attrs,
            inputs=[],
            output=(activation or node).outputs[0].name,
            operands=get_operands(node),
            pre_activation=node.outputs[0].name,
            elementwise_function=function,
        )
        if activation or layer.op == "Clip":
            layer.clamp = get_clamp_range(activation or node)
        for index, tensor in enumerate(get_data_inputs(node)):
            name = tensor.name
            if isinstance(tensor, gs.Constant):
                # Layers that share a constant may need different quantization parameters for it.
                name = f"{node.name}/constant{index}"
                layer.constants[name] = tensor.values
            layer.inputs.append(name)
        if layer.is_weighted:
            layer.filters = to_filters(layer.op, node.inputs[1].values, layer.groups)
            layer.bias = node.inputs[2].values
        return layer

    @property
    def is_weighted(self) -> bool:
        """Whether this is a Conv, ConvTranspose or Gemm, which have `filters` and a `bias`."""
        return self.op in op_traits.WEIGHTED_OPS

    @property
    def is_depthwise(self) -> bool:
        """Whether this has several groups, each with one input and one output channel."""
        return self.is_weighted and self.groups > 1 and self.filters.shape[:2] == (self.groups, 1)

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether the table's function has f(s * x) = s * f(x) for s > 0, as LeakyRelu does."""
        slopes = self.evaluate_table(np.outer([-1, 1], _HOMOGENEITY_PROBES)) / _HOMOGENEITY_PROBES
        return bool(np.allclose(slopes, slopes[:, :1], rtol=_HOMOGENEITY_TOLERANCE, atol=0))

    def evaluate_table(self, values: Array) -> Array:
        """Return the table's function of the real `values`, multiplied by `gain`."""
        assert self.elementwise_function is not None
        return evaluate_function(self.elementwise_function, values) * self.gain

    def evaluate_table_finite(self, values: Array) -> Array:
        """Return `evaluate_table(values)`, with 0 wherever that is NaN or infinite."""
        return np.nan_to_num(self.evaluate_table(values), posinf=0, neginf=0)


@dataclass
class FloatGraph:
    """A partitioned model whose accelerator layers are still float.

    Calibration adds the statistics, and the range transforms rewrite both layers and statistics.
    Weight quantization then builds a separate `QuantizedGraph` from it.
    """

    steps: list[FloatLayer | gs.Node]
    """Everything that runs, in execution order. A `gs.Node` is not quantized: it is a host node, or
    an accelerator operator with an index output. The quantizer treats both as host nodes."""
    inputs: set[str]
    """The inputs of the whole model."""
    preserved_tensors: set[str]
    """Model outputs and inputs of host nodes, whose values the transforms must preserve."""
    boundary_tensors: set[str]
    """Tensors at a host round trip, where the host can apply or undo equalization scales."""
    channel_axes: dict[str, int]
    fixed_params: QuantParamsMap
    """The quantization parameters that a pass or the user has set."""
    bit_widths: dict[str, int] = field(default_factory=dict)
    """Bit widths that override the profile's, by tensor name in the original graph."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """The shape of each tensor for the first calibration sample."""
    statistics: dict[str, TensorStatistics] = field(default_factory=dict)
    """For each tensor except the outputs of operators that share their input's scale."""

    @classmethod
    def from_graph(
        cls, graph: gs.Graph, host: dict[str, str], fixed_params: QuantParamsMap
    ) -> FloatGraph:
        """Build the layers of all nodes of `graph` whose names are not in `host`.

        An operator with an index output has nothing to quantize, so it remains a node. Its inputs
        are exposed, because scaling or reordering their channels would change the indices.
        """
        index_nodes = {node.name: node for node in list_index_nodes(graph, host)}
        steps: list[FloatLayer | gs.Node] = []
        fused_names = set()
        exposed = {tensor.name for tensor in graph.outputs}
        for node in graph.nodes:
            if node.name in host or node.name in index_nodes:
                steps.append(node)
                exposed.update(t.name for t in edit.get_variable_inputs(node) if node.op != "Shape")
            elif node.name not in fused_names:
                if activation := find_fused_activation(graph, node, host):
                    fused_names.add(activation.name)
                steps.append(FloatLayer.from_node(node, activation))
        channel_axes = infer_channel_axes(graph.nodes)
        inputs = {tensor.name for tensor in graph.inputs}
        boundary_tensors = _find_boundary_tensors(graph, host, channel_axes) - fixed_params.keys()
        # The host cannot undo equalization for a consumer that is on the accelerator.
        boundary_tensors -= {tensor.name for node in index_nodes.values() for tensor in node.inputs}
        return cls(steps, inputs, exposed, boundary_tensors, channel_axes, fixed_params)

    @property
    def layers(self) -> list[FloatLayer]:
        """The accelerator's layers, in execution order."""
        return [step for step in self.steps if isinstance(step, FloatLayer)]

    def list_accelerator_inputs(self) -> list[str]:
        """Return the non-constant inputs of layers that no layer produces."""
        produced = {layer.output for layer in self.layers}
        consumed = (
            name for layer in self.layers for name in layer.inputs if name not in layer.constants
        )
        return [name for name in dict.fromkeys(consumed) if name not in produced]

    def map_consumers(self) -> dict[str, list[FloatLayer]]:
        """Return the layers that consume each tensor. A missing name gives an empty list."""
        consumers = defaultdict(list)
        for layer in self.layers:
            for name in dict.fromkeys(layer.inputs):
                consumers[name].append(layer)
        return consumers

    def get_host_inputs(self) -> set[str]:
        """Return all inputs of host nodes. Unlike `preserved_tensors`, those of Shape too."""
        return {t.name for step in self.steps if isinstance(step, gs.Node) for t in step.inputs}

    def map_table_consumers(self) -> dict[str, FloatLayer]:
        """Return, for each tensor whose only consumer is a lookup table, that table's layer."""
        external = self.preserved_tensors | self.get_host_inputs()
        return {
            name: consumers[0]
            for name, consumers in self.map_consumers().items()
            if len(consumers) == 1
            and consumers[0].elementwise_function is not None
            and name not in external
        }

    def find_shared_scale_groups(self) -> list[list[str]]:
        """Partition the layers' tensors into groups that must share a scale and a zero point."""
        sharing: nx.Graph[str] = nx.Graph()
        for layer in self.layers:
            sharing.add_nodes_from([*layer.inputs, layer.output])
            if layer.op in op_traits.SHARED_SCALE_OPS:
                sharing.add_edges_from((name, layer.output) for name in layer.inputs)
        return [sorted(group) for group in nx.connected_components(sharing)]

    def compute_origins(self) -> dict[str, Origin]:
        """Map each layer to the original tensor that `verify` compares its output with.

        The producer of a table's input is omitted. That tensor is clipped on purpose, so only the
        error of the table's output is meaningful.
        """
        table_inputs = self.map_table_consumers()
        return {
            layer.name: _compute_origin(layer.output, self.statistics[layer.output])
            for layer in self.layers
            if layer.output in self.statistics and layer.output not in table_inputs
        }


def list_index_nodes(graph: gs.Graph, host: dict[str, str]) -> list[gs.Node]:
    """Return the accelerator's nodes that have an index output."""
    accelerator_nodes = (node for node in graph.nodes if node.name not in host)
    return [node for node in accelerator_nodes if node.op in op_traits.INDEX_OUTPUT_OPS]


def _compute_origin(name: str, statistics: TensorStatistics) -> Origin:
    has_all_channels = (
        name == statistics.original_name and (np.diff(statistics.channels) == 1).all()
    )
    log_scales = np.log2(statistics.equalization_scales) * EQUALIZATION_STEPS_PER_OCTAVE
    exponents = np.rint(log_scales).astype(int)
    if not np.ptp(exponents):
        exponents = exponents[:1]
    return Origin(
        tensor=statistics.original_name,
        axis=statistics.axis,
        channels=None if has_all_channels else statistics.channels.tolist(),
        exponents=exponents.tolist() if exponents.any() else None,
    )


def _find_boundary_tensors(
    graph: gs.Graph, host: dict[str, str], channel_axes: dict[str, int]
) -> set[str]:
    """Return the float tensors with a static channel count that cross at a host round trip."""
    boundary_tensors = set()
    for node in _list_round_trip_nodes(graph, host):
        from_accelerator = [
            t for t in edit.get_variable_inputs(node) if t.inputs and t.inputs[0].name not in host
        ]
        to_accelerator = [
            t for t in node.outputs if any(consumer.name not in host for consumer in t.outputs)
        ]
        for tensor in (*from_accelerator, *to_accelerator):
            shape = edit.get_static_shape(tensor) or []
            has_channels = len(shape) > 1 and (axis := channel_axes[tensor.name]) and shape[axis]
            if has_channels and edit.is_float(tensor) and not edit.is_output(graph, tensor):
                boundary_tensors.add(tensor.name)
    return boundary_tensors


def _list_round_trip_nodes(graph: gs.Graph, host: dict[str, str]) -> list[gs.Node]:
    """Return the host nodes upstream of an accelerator node, except for input preprocessing."""
    dependencies, nodes = edit.build_dependency_graph(graph.nodes), graph.nodes
    dependencies.remove_nodes_from([i for i, node in enumerate(nodes) if node.op == "Shape"])
    accelerated = [index for index, node in enumerate(nodes) if node.name not in host]
    downstream = edit.find_reachable(dependencies, accelerated)
    upstream = edit.find_reachable(dependencies.reverse(copy=False), accelerated)
    # The results of preprocessing must not be rescaled, because firmware has to supply them.
    inputs = {tensor.name for tensor in graph.inputs}
    input_consumers = [
        index for index in dependencies if inputs.intersection(t.name for t in nodes[index].inputs)
    ]
    preprocessing = edit.find_reachable(dependencies, input_consumers) - downstream
    return [nodes[index] for index in upstream - preprocessing if nodes[index].name in host]
