"""Inserting a front end into the graph, and reporting its cost and the link's size."""

from math import prod

import numpy as np
import onnx_graphsurgeon as gs
import torch

from isp2npu.data.noise import add_noise, estimate_noise_variance
from isp2npu.evaluation.cost import count_macs
from isp2npu.graph import edit, shapes
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError, get_first_line
from isp2npu_models.backends import OnnxBackend
from isp2npu_models.visionisp.camera import get_input_transform
from isp2npu_models.visionisp.front_end import FrontEnd
from isp2npu_models.visionisp.store import StoredFrontEnd
from isp2npu_passes.sensing import cross_link, take_over_input

_MIN_NOISE_FRACTION = 0.15
"""Frames with this fraction of the stated variance count as noisy. Clipping hides the rest."""


def insert_front_end(graph: gs.Graph, context: Context, name: str, stored: StoredFrontEnd) -> None:
    """Replace the input `name` by the camera's frame, followed by the blocks of `stored`."""
    sensor, design = context.sensors[name], stored.design
    front_end = FrontEnd(design).eval()
    try:
        weights = {key: torch.tensor(values) for key, values in stored.front_end.items()}
        front_end.load_state_dict(front_end.state_dict() | weights)
    except RuntimeError as error:
        raise InputError(f"The front end's weights are damaged: {get_first_line(error)}") from error
    if stored.backbone:
        _apply_backbone_updates(graph, context, stored)
    if design.noise:
        _add_calibration_noise(context, name, design.noise)

    ops, first_new_index = OnnxBackend(graph), len(graph.nodes)
    frame, connect = take_over_input(ops, context, name)
    size = sensor.get_spatial_size(sensor.frame_shape)
    matrix, offset = map(torch.from_numpy, get_input_transform(sensor))
    with torch.no_grad():
        link = front_end.encode(frame, size, sensor.bits, ops)
        centred = cross_link(link, design.bits, front_end.centre, context)
        connect(front_end.decode(centred, size, (matrix, offset), ops))
    new_nodes = graph.nodes[first_new_index:]
    shapes.infer_shapes(graph)
    _report_costs(graph, context, name, stored, new_nodes)


def _report_costs(
    graph: gs.Graph, context: Context, name: str, stored: StoredFrontEnd, new_nodes: list[gs.Node]
) -> None:
    """Add the link's size and the MACs of `new_nodes` to the summary."""
    sensor, design = context.sensors[name], stored.design
    sizes = shapes.infer_concrete_shapes(graph, context.input_shapes)
    frame_bytes = prod(sizes[name][1:]) * sensor.bits // 8
    link_bytes = -(-prod(sizes[list(context.links)[-1]][1:]) * design.bits // 8)
    gain_count = sum(prod(sizes[node.outputs[0].name]) for node in new_nodes if node.op == "Mul")
    mac_counts = {
        op: sum(count_macs(node, sizes) for node in new_nodes if node.op == op)
        for op in ("ConvInteger", "Conv")
    }
    context.notes.append(
        f"Front end: {design.spec}. The link is {frame_bytes / link_bytes:.3g} times smaller."
    )
    context.tables["Front end"] = [
        {"figure": figure, "for one frame": value}
        for figure, value in {
            "link bytes before": frame_bytes,
            "link bytes after": link_bytes,
            "multiplications in the ISP": (mac_counts["ConvInteger"] + gain_count)
            // sizes[name][0],
            "multiplications on the accelerator": mac_counts["Conv"] // sizes[name][0],
            "parameters": sum(values.size for values in stored.front_end.values()),
        }.items()
    ]


def _apply_backbone_updates(graph: gs.Graph, context: Context, stored: StoredFrontEnd) -> None:
    """Add the fine-tuned updates to the backbone's constants, if it is the one that was tuned."""
    producers = {node.outputs[0].name: node for node in graph.nodes}
    changes = []
    for key, change in stored.backbone.items():
        index, _, output = key.partition("/")
        values = (
            edit.get_constant_input(producers[output], int(index)) if output in producers else None
        )
        has_same_shape = values is not None and values.shape == change.shape
        norm = stored.fingerprints[key]
        if values is None or not (
            has_same_shape and np.isclose(np.linalg.norm(values), norm, rtol=1e-4)
        ):
            context.warnings.append(
                "The weights were tuned with another backbone, so only their front end is used."
            )
            return
        changes.append((producers[output], int(index), values + change))
    for node, position, tuned in changes:
        edit.set_input(node, position, tuned)


def _add_calibration_noise(context: Context, name: str, variance: float) -> None:
    """Add noise to clean calibration frames, so that ranges suit the denoiser's real output."""
    sensor, random = context.sensors[name], np.random.default_rng(context.recipe.seed)
    variances = [
        estimate_noise_variance(f[name], sensor.max_value, sensor.channel_axis)
        for f in context.frames[:8]
    ]
    if np.median(variances) < _MIN_NOISE_FRACTION * variance:
        for frames in context.frames:
            frames[name] = add_noise(frames[name], variance, sensor.max_value, random)
        context.notes.append(f"Noise of variance {variance:g} was added to the calibration frames.")
