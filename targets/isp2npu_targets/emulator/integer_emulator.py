"""Runs a compiled graph as its accelerator would, bit for bit. Host nodes run in onnxruntime."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx_graphsurgeon as gs

from isp2npu.backend import Segment, TableFunction
from isp2npu.graph import edit
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu.metadata import Code, Metadata
from isp2npu.support.errors import ConstraintViolationsError, InputError
from isp2npu.support.typing import Array, Feed
from isp2npu_targets.constraints import conformance, limits
from isp2npu_targets.emulator.group_fusion import GroupFusion, find_group_fusions
from isp2npu_targets.emulator.schedule import Task, build_schedule, run_schedule
from isp2npu_targets.emulator.segments import build_segments
from isp2npu_targets.ir import ConstraintError, Conversion
from isp2npu_targets.operators.base import IntegerOperator
from isp2npu_targets.operators.lowering import lower_layer
from isp2npu_targets.operators.registry import get_operator_class
from isp2npu_targets.qdq.reader import read_qdq


class IntegerEmulator:
    """The built-in `isp2npu.backend.Emulator`.

    Attributes:
        quantized_graph: The model, read from the QDQ graph independently of the quantizer.
        layers: The accelerator's layers, by name.
        operators: The integer operator of each layer, by layer name.
    """

    def __init__(self, graph: gs.Graph, metadata: Metadata):
        """Read and lower the QDQ `graph`.

        Raises:
            ConstraintViolationsError: The graph violates the 8-bit rule or `metadata.profile`.
        """
        self._graph, self._metadata = graph, metadata
        self.quantized_graph = read_qdq(graph, metadata)
        self.layers = self.quantized_graph.map_layers()
        self.operators = self._check_and_lower_layers()

    @cached_property
    def segments(self) -> list[Segment]:
        """The accelerator's subgraphs, in execution order."""
        return build_segments(self._graph, self.quantized_graph, self._metadata)

    @property
    def layer_outputs(self) -> dict[str, tuple[str, Code]]:
        """The tensor name and quantization parameters of each layer's output, by layer name."""
        quant_params = self.quantized_graph.quant_params
        return {
            name: (layer.output, quant_params[layer.output])
            for name, layer in self.layers.items()
            if layer.output in quant_params
        }

    def attach_table_functions(self, functions: Mapping[str, TableFunction]) -> None:
        """Record in `quantized_graph` the function of each lookup table, given by layer name."""
        self.quantized_graph.attach_table_functions(functions)

    def run(self, feed: Feed, also: Sequence[str] = ()) -> Feed:
        """Return the graph's outputs for `feed`, and the intermediate tensors named in `also`.

        Raises:
            InputError: An input is missing or has the wrong type or shape, or a layer cannot run
                at this input size.
        """
        for tensor in self._graph.inputs:
            value = feed.get(tensor.name)
            if value is None or value.dtype != tensor.dtype or not _matches_shape(tensor, value):
                actual = "nothing" if value is None else f"{value.dtype} {list(value.shape)}"
                raise InputError(
                    f"Input '{tensor.name}' takes {tensor.dtype} of shape {tensor.shape}, "
                    f"but got {actual}."
                )
        outputs = self._graph.outputs
        constant_outputs = {
            tensor.name: tensor.values for tensor in outputs if isinstance(tensor, gs.Constant)
        }
        output_names = dict.fromkeys([*(tensor.name for tensor in outputs), *also])
        can_fuse = self._fused_tensors.isdisjoint(also)
        schedule = self._fused_schedule if can_fuse else self._unfused_schedule
        return run_schedule(schedule, constant_outputs | feed, output_names)

    def _check_and_lower_layers(self) -> dict[str, IntegerOperator]:
        """Lower every layer. All violations of the profile are collected into one error."""
        graph, target = self.quantized_graph, self._metadata.profile
        has_limits = any(limit is not None for _, limit in target.limits)
        shapes = (
            infer_concrete_shapes(self._graph, self._metadata.input_shapes) if has_limits else {}
        )
        bit_widths = conformance.get_weight_bit_widths(graph.layers, target)
        operators, violations = {}, list(graph.violations)
        for name, layer in self.layers.items():
            weight_bits = bit_widths.get(name, 0)
            messages = [
                *conformance.find_violations(layer, graph.quant_params, target, weight_bits),
                *limits.find_exceeded_limits(graph.nodes[name], shapes, target).values(),
            ]
            if reason := get_operator_class(layer.op).get_unsupported_reason(graph.nodes[name]):
                messages.append(reason)
            # If reading failed anywhere, some quantization parameters may be missing.
            if not graph.violations:
                try:
                    operators[name] = lower_layer(layer, graph.quant_params, target.arithmetic)
                except ConstraintError as error:
                    messages.append(str(error))
            violations += (f"{layer.op} '{name}': {message}" for message in messages)
        if violations:
            raise ConstraintViolationsError(target.name, violations)
        return operators

    @cached_property
    def _fusions(self) -> list[GroupFusion]:
        external_tensors = {tensor.name for tensor in self._graph.outputs}
        for step in self.quantized_graph.steps:
            if isinstance(step, Conversion):
                external_tensors.add(step.source)
            elif isinstance(step, gs.Node):
                external_tensors.update(tensor.name for tensor in step.inputs)
        return list(find_group_fusions(self.layers, self.operators, external_tensors))

    @cached_property
    def _fused_tensors(self) -> set[str]:
        """The tensors that only the unfused schedule computes."""
        return {layer.output for fusion in self._fusions for layer in fusion.branch_layers}

    @cached_property
    def _unfused_schedule(self) -> list[Task]:
        return self._build_schedule([])

    @cached_property
    def _fused_schedule(self) -> list[Task]:
        return self._build_schedule(self._fusions)

    def _build_schedule(self, fusions: list[GroupFusion]) -> list[Task]:
        links = self._metadata.links
        return build_schedule(self._graph, self.quantized_graph, self.operators, links, fusions)


def _matches_shape(tensor: gs.Variable, value: Array) -> bool:
    """Compare all axes but the first, along which samples are stacked."""
    sizes = edit.get_static_shape(tensor) or []
    return value.ndim == len(sizes) and all(
        expected in (None, 0, actual)
        for expected, actual in zip(sizes[1:], value.shape[1:], strict=True)
    )
