"""Comparison of the inputs and outputs of a compiled model with those of its float model."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from isp2npu.graph.source import InputSpec, get_input_specs
from isp2npu.runtime.compiled_model import CompiledModel


def describe_interface_change(source: onnx.ModelProto, compiled: CompiledModel) -> str | None:
    """Describe how the inputs and output names of two models differ.

    An axis that is dynamic in `source` may be static in `compiled`: a front end, or a layer whose
    values grow with the input size, fixes it.

    Args:
        source: The float model.
        compiled: The compiled model.

    Returns:
        A clause for an error message, or None if the interfaces match.
    """
    compiled_shapes = {spec.name: spec.shape for spec in compiled.source_specs}
    source_specs = [
        _fix_dynamic_axes(spec, compiled_shapes.get(spec.name, ()))
        for spec in get_input_specs(source)
    ]
    expected = _format_interface(source_specs, source)
    actual = _format_interface(compiled.source_specs, compiled.model)
    return None if expected == actual else f"it maps {actual}, not {expected}"


def _fix_dynamic_axes(spec: InputSpec, compiled_shape: Sequence[int | None]) -> InputSpec:
    if len(compiled_shape) != len(spec.shape):
        return spec
    sizes = zip(spec.shape, compiled_shape, strict=True)
    return replace(spec, shape=tuple(size or compiled_size for size, compiled_size in sizes))


def _format_interface(specs: Sequence[InputSpec], model: onnx.ModelProto) -> str:
    output_names = ", ".join(f"'{output.name}'" for output in model.graph.output)
    return f"{', '.join(map(str, specs))} to {output_names}"
