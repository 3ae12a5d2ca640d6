"""Per-layer error analysis: which layers add the most quantization noise.

Each layer's output is compared with the float model's tensor, as in TFLite's quantization debugger.
Errors accumulate along the graph, so a layer's contribution is estimated as the increase in
relative noise over its noisiest input, rather than by quantizing one layer at a time.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import networkx as nx
import numpy as np
import onnx

from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.graph import edit
from isp2npu.graph.session import Session, expose_tensors
from isp2npu.metadata import EQUALIZATION_STEPS_PER_OCTAVE, Origin
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support.typing import Array, Feed, Shape

_VALUES_PER_LAYER = 100_000
"""Feature maps are subsampled to about this size. More values cost time for a more exact SNR."""
_CHANNEL_GROUP_SUFFIX = re.compile(r"\[\d+\]$")


@dataclass(frozen=True)
class LayerError:
    """The error at the output of one layer.

    Attributes:
        name: The layer's node name.
        snr: The SNR of its output against the float model's, in dB.
        added: The noise that it adds to its noisiest input's, as a fraction of its output variance.
    """

    name: str
    snr: float
    added: float


def compute_layer_errors(
    source: onnx.ModelProto, compiled: CompiledModel, feeds: Iterable[Feed]
) -> list[LayerError]:
    """Measure the error of each layer whose output corresponds to a tensor of the float model.

    Args:
        source: The float model.
        compiled: The compiled model.
        feeds: Inputs of the compiled model.

    Returns:
        The errors in execution order. The channel groups of one layer have one entry.
    """
    source_tensors = {name for node in source.graph.node for name in node.output}
    layer_outputs = compiled.emulator.layer_outputs
    origins = {
        name: origin
        for name, origin in compiled.metadata.origins.items()
        if origin.tensor in source_tensors and name in layer_outputs
    }
    tensor_errors = _measure_tensor_errors(source, compiled, origins, feeds)
    return _attribute_noise(compiled, origins, tensor_errors)


def _measure_tensor_errors(
    source: onnx.ModelProto,
    compiled: CompiledModel,
    origins: Mapping[str, Origin],
    feeds: Iterable[Feed],
) -> dict[str, ErrorAccumulator]:
    """Return the accumulated error of each float tensor in `origins`, by tensor name."""
    layer_outputs = compiled.emulator.layer_outputs
    float_tensors = [origin.tensor for origin in origins.values()]
    reference = Session(expose_tensors(source, float_tensors), optimize=False)
    to_model_feed = compiled.create_reader().to_model_feed
    tensor_errors: dict[str, ErrorAccumulator] = defaultdict(ErrorAccumulator)
    for feed in feeds:
        float_values = reference(to_model_feed(feed))
        quantized_values = compiled.emulator.run(
            compiled.quantize_inputs(feed), [layer_outputs[name][0] for name in origins]
        )
        for name, origin in origins.items():
            tensor_name, quant_params = layer_outputs[name]
            quantized = quantized_values[tensor_name]
            expected = _select_layer_channels(float_values[origin.tensor], origin, quantized.ndim)
            if expected.shape == quantized.shape:
                rows = _subsample_rows(expected.shape, origin.axis)
                scales = _get_equalization_scales(origin, expected.ndim)
                actual = quant_params.dequantize(quantized[rows]) * scales
                tensor_errors[origin.tensor].add(expected[rows], actual)
    return tensor_errors


def _attribute_noise(
    compiled: CompiledModel,
    origins: Mapping[str, Origin],
    tensor_errors: Mapping[str, ErrorAccumulator],
) -> list[LayerError]:
    """Subtract from each layer's relative noise that of its noisiest upstream layer."""
    nodes = compiled.graph.nodes
    dependencies = edit.build_dependency_graph(nodes)
    node_noise: dict[int, float] = {}
    layer_errors: dict[str, LayerError] = {}
    for index in nx.lexicographical_topological_sort(dependencies):
        name, producers = nodes[index].name, dependencies.predecessors(index)
        node_noise[index] = max((node_noise[producer] for producer in producers), default=0.0)
        if name in origins and (tensor_name := origins[name].tensor) in tensor_errors:
            error, layer_name = tensor_errors[tensor_name], _CHANNEL_GROUP_SUFFIX.sub("", name)
            added_noise = error.relative_noise - node_noise[index]
            layer_errors.setdefault(tensor_name, LayerError(layer_name, error.snr, added_noise))
            node_noise[index] = error.relative_noise
    return list(layer_errors.values())


def _select_layer_channels(values: Array, origin: Origin, rank: int) -> Array:
    """Return the channels of the float tensor `values` that the layer computes, in its order."""
    if origin.channels is None or values.ndim != rank:
        return values
    return values.take(origin.channels, origin.axis)


def _get_equalization_scales(origin: Origin, rank: int) -> Array:
    """Return the per-channel scales that undo equalization, shaped to broadcast at `rank`."""
    scales = np.exp2(np.array(origin.exponents or [0], np.float32) / EQUALIZATION_STEPS_PER_OCTAVE)
    return scales.reshape(-1, *[1] * (rank - 1 - origin.axis)) if rank else scales[0]


def _subsample_rows(shape: Shape, channel_axis: int) -> tuple[slice, ...]:
    """Return an index of evenly spaced rows of a feature map, or of all of any other tensor."""
    if len(shape) != 4:
        return ()
    stride = max(int(np.prod(shape)) // _VALUES_PER_LAYER, 1) | 1
    row_axis = 2 if channel_axis == 1 else 1
    return (*[slice(None)] * row_axis, slice(min(stride, shape[row_axis]) // 2, None, stride))
