"""Finding the layer that Vela rejects. Vela's message names only an internal operator type."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from isp2npu.backend import Segment
from isp2npu_targets.operators.tosa_graph.builder import TosaBuilder
from isp2npu_targets.tosa.emit import TracedModel, serialize_segment
from isp2npu_targets.tosa.vela import VelaError, run_vela


def diagnose_rejection(model: TracedModel, segment: Segment, configuration: str) -> str:
    """Explain why Vela rejected `segment`, by a binary search over prefixes of its layers.

    Args:
        model: The compiled model.
        segment: The segment whose TOSA file Vela rejected.
        configuration: Vela's accelerator configuration.

    Returns:
        The cause and what the user can do about it.
    """

    def is_rejected(flatbuffer: bytes) -> bool:
        try:
            run_vela(flatbuffer, configuration)
        except VelaError:
            return True
        return False

    def is_prefix_rejected(layer_count: int) -> bool:
        return is_rejected(serialize_segment(model, _truncate_segment(model, segment, layer_count)))

    if is_rejected(_serialize_single_table()):
        return (
            "It rejects a single TABLE too: check Vela's installation, and the value of "
            "emit.tosa.vela in the profile."
        )
    # The complete segment is known to fail, so the search ends before its last layer.
    index = bisect_left(range(1, len(segment.layers)), True, key=is_prefix_rejected)
    layer = model.layers[segment.layers[index]]
    return (
        f"The first layer that it rejects is {layer.op} '{layer.name}', with output shape "
        f"{list(model.values[layer.output].shape)}. Set host = true for that node in a recipe, "
        "or correct the profile's operators or limits."
    )


def _truncate_segment(model: TracedModel, segment: Segment, layer_count: int) -> Segment:
    """Keep the first `layer_count` layers. Their unconsumed results become the outputs."""
    layer_names = segment.layers[:layer_count]
    layers = [model.layers[name] for name in layer_names]
    consumed = {name for layer in layers for name in layer.inputs}
    inputs = tuple(port for port in segment.inputs if port.tensor in consumed)
    outputs = tuple(
        replace(segment.outputs[0], tensor=layer.output, axes=None)
        for layer in layers
        if layer.output not in consumed and model.values[layer.output].size
    )
    return Segment(inputs, outputs, layer_names)


def _serialize_single_table() -> bytes:
    builder = TosaBuilder()
    x = builder.add_input("x", (1, 1, 1, 1))
    builder.add_output("y", builder.apply_table(x, np.zeros(256, np.int8)))
    return builder.serialize()
