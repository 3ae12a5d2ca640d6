"""Helpers for passes that insert ISP stages between a sensor and the network."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.metadata import Code
from isp2npu.pipeline.base import Context
from isp2npu_passes.partition.host_reasons import HostReason

if TYPE_CHECKING:
    from isp2npu_models.backends import OnnxBackend, OnnxTensor


def take_over_input(
    backend: OnnxBackend, context: Context, name: str
) -> tuple[OnnxTensor, Callable[[OnnxTensor], None]]:
    """Replace the graph input `name` by the raw frame of `context.sensors[name]`.

    The calibration samples are changed to hold the sensor's frames too.

    Returns:
        The frame as int32 in NCHW layout, and a function that connects an NCHW tensor to the
        consumers of the original input.
    """
    from isp2npu_models.backends import OnnxTensor

    graph, sensor = backend.graph, context.sensors[name]
    index = [tensor.name for tensor in graph.inputs].index(name)
    original_input = graph.inputs[index]
    original_input.name, original_input.dtype = f"{name}/restored", np.dtype(np.float32)
    graph.inputs[index] = gs.Variable(name, sensor.dtype, list(sensor.frame_shape))
    for sample, frames in zip(context.samples, context.frames, strict=True):
        sample[name] = frames[name]
    frame, is_channels_last = OnnxTensor(backend, graph.inputs[index]), sensor.channel_axis == 3

    def connect_network(values: OnnxTensor) -> None:
        if is_channels_last:
            values = values.apply("Transpose", perm=[0, 2, 3, 1])
        edit.move_readers(original_input, values.tensor)

    with backend.name_scope(name):
        if is_channels_last:
            frame = frame.apply("Transpose", perm=[0, 3, 1, 2])
        return frame.cast(np.int32), connect_network


def cross_link(values: OnnxTensor, bits: int, centre: int, context: Context) -> OnnxTensor:
    """Insert the link that carries `values` as bytes from the ISP to the accelerator.

    The link is NCHW for every model: a pair of Transposes around it would be folded away with it.

    Args:
        values: Integers that fit `bits` unsigned bits.
        bits: The bit width of the link, at most 8.
        centre: The offset that is subtracted after the link.
        context: Receives the link, its host nodes and its quantization parameters.

    Returns:
        `values - centre` as float32. Its scale is fixed at 1, so quantizing it is exact.
    """
    backend = values.backend
    link = values.cast(np.uint8)
    link.tensor.name = f"link{len(context.links) + 1}" if context.links else "link"
    context.links[link.tensor.name] = bits
    first_index = len(backend.graph.nodes)
    with backend.name_scope(link.tensor.name):
        centred = (link.cast(np.int32) - centre).cast(np.float32)
    for node in backend.graph.nodes[first_index:]:
        context.host[node.name] = HostReason.LINK_CENTRING
    context.codes[centred.tensor.name] = get_byte_quant_params(context, centre)
    return centred


def get_byte_quant_params(context: Context, centre: int = 128) -> Code:
    """Return the quantization parameters that represent bytes minus `centre` exactly.

    `centre` is 0 or the midpoint of the bytes' range.
    """
    bits = context.target.activations.bits
    return Code(scale=1, zero_point=-128 * (bits == 8 and not centre), bits=bits)
