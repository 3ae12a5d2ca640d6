"""Exports the quantized graph as an ONNX model, with the source's interface and the metadata."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from isp2npu.data.sources import Data
from isp2npu.graph.convert import make_value_info, to_model
from isp2npu.graph.source import iterate_graphs
from isp2npu.metadata import Metadata
from isp2npu.pipeline.context import Context
from isp2npu.pipeline.pass_specs import NamedPass
from isp2npu.support.errors import InputError, get_first_line

_MACHINE_SPECIFIC_SETTINGS = ("threads", "output", "manifest", "report", "dump")
"""Recipe fields that are not recorded, because the compiled file may be distributed."""


def export_model(
    graph: gs.Graph,
    source: onnx.ModelProto,
    context: Context,
    plan: Sequence[NamedPass],
    data: Data | None,
) -> onnx.ModelProto:
    """Convert the quantized `graph` to the model that `compile` writes.

    Args:
        graph: The graph after the last pass.
        source: The float model, whose declared shapes and metadata are preserved.
        context: The context after the last pass.
        plan: The passes that ran, which are recorded in the metadata.
        data: The calibration data. If it is a path, its last component is recorded.

    Raises:
        InputError: If the model fails `onnx.checker`.
    """
    model = to_model(graph)
    _restore_interface(model, source)
    _remove_unused_opsets(model)
    _add_value_infos(model, graph)
    _copy_source_metadata(model, source)
    _build_metadata(context, plan, data).write(model)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise InputError(
            f"The compiled model fails onnx.checker: {get_first_line(error)}"
        ) from error
    return model


def _restore_interface(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Declare the shapes and dynamic axis names of `source`, where they are still valid."""
    source_types = {value.name: value.type for value in (*source.graph.input, *source.graph.output)}
    input_names = {value.name for value in model.graph.input}
    for value in (*model.graph.input, *model.graph.output):
        compiled_type = value.type.tensor_type
        source_type = source_types.get(value.name, value.type).tensor_type
        if not source_type.HasField("shape"):
            continue
        has_same_rank = len(compiled_type.shape.dim) == len(source_type.shape.dim)
        dim_pairs = list(zip(compiled_type.shape.dim, source_type.shape.dim, strict=False))
        if value.name in input_names and has_same_rank:
            # A pass may have changed an input's shape or fixed a dynamic axis, so only the names
            # of the axes that are still dynamic are restored.
            for compiled_dim, source_dim in dim_pairs:
                if compiled_dim.dim_value <= 0 and source_dim.dim_param:
                    compiled_dim.dim_param = source_dim.dim_param
            continue
        is_compatible = has_same_rank and all(
            min(compiled_dim.dim_value, source_dim.dim_value) <= 0 or compiled_dim == source_dim
            for compiled_dim, source_dim in dim_pairs
        )
        if is_compatible or not compiled_type.HasField("shape"):
            compiled_type.shape.CopyFrom(source_type.shape)
            for dim in compiled_type.shape.dim:
                if dim.dim_value < 0:
                    dim.Clear()


def _remove_unused_opsets(model: onnx.ModelProto) -> None:
    domains = {"", *(node.domain for body in iterate_graphs(model.graph) for node in body.node)}
    opsets = [entry for entry in model.opset_import if entry.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(opsets)


def _add_value_infos(model: onnx.ModelProto, graph: gs.Graph) -> None:
    """Declare the type and shape of each intermediate tensor whose type is known."""
    output_names = {tensor.name for tensor in graph.outputs}
    model.graph.value_info.extend(
        make_value_info(tensor)
        for node in graph.nodes
        for tensor in node.outputs
        if tensor.name and tensor.name not in output_names and tensor.dtype is not None
    )


def _copy_source_metadata(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    model.doc_string, model.domain = source.doc_string, source.domain
    model.model_version = source.model_version
    model.metadata_props.extend(
        entry for entry in source.metadata_props if not entry.key.startswith("isp2npu.")
    )


def _build_metadata(context: Context, plan: Sequence[NamedPass], data: Data | None) -> Metadata:
    recorded_settings = dict.fromkeys(_MACHINE_SPECIFIC_SETTINGS) | {
        "target": context.target.name,
        "calib": Path(data).name if isinstance(data, str | os.PathLike) else None,
        "passes": tuple(dict.fromkeys(map(str, plan))),
    }
    return Metadata(
        profile=context.target,
        recipe=context.recipe.model_copy(update=recorded_settings),
        input_shapes=context.input_shapes,
        scaling_is_assumed=context.scaling_is_assumed,
        host=context.host,
        origins=context.origins,
        integer_io=context.integer_io,
        sensors=context.sensors,
        links=context.links,
        depth_outputs=context.depth_outputs,
        tables=context.tables,
    )
