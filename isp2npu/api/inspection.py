"""`inspect`, `targets` and `passes`: descriptions of models and of installed plugins."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from inspect import getdoc
from typing import Any

import numpy as np
import onnx

from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.evaluation.cost import Cost, compute_cost
from isp2npu.graph import partition
from isp2npu.graph.load import load_graph
from isp2npu.graph.source import (
    InputSpec,
    ModelSource,
    get_input_specs,
    read_float_model,
    read_model,
)
from isp2npu.graph.upgrade import get_opset
from isp2npu.metadata import is_compiled
from isp2npu.pipeline import scheduler
from isp2npu.pipeline.context import Context
from isp2npu.pipeline.pass_specs import load_pass_class
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support import plugins
from isp2npu.support.errors import ConstraintViolationsError, InputError
from isp2npu.support.typing import Shape, StrPath

_DEFAULT_DYNAMIC_SIZE = 224
"""The size that is assumed for a dynamic axis, other than the batch axis, without `size`."""


@dataclass
class Inspection:
    """The result of `inspect`."""

    opset: int
    inputs: dict[str, str]
    """The type and shape of each input, such as `float32 [batch, 3, 224, 224]`."""
    outputs: dict[str, str]
    """The type and shape of each output."""
    operators: dict[str, int]
    """The node count of each operator type, in descending order."""
    input_shapes: dict[str, Shape] = field(default_factory=dict)
    """The input shapes at which the costs are computed."""
    before: Cost | None = None
    """The cost of the float model. It is None for a compiled file."""
    target: str | None = None
    after: Cost | None = None
    """The cost on the target."""
    host: dict[str, str] = field(default_factory=dict)
    """For each node that runs on the host, the reason, by node name."""
    violations: list[str] = field(default_factory=list)
    """The constraints of the target that prevent compilation."""
    recipe: dict[str, Any] | None = None
    """For a compiled file, the settings that it was compiled with."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `inspect --json` prints."""
        return dataclasses.asdict(self)


def inspect(
    model: ModelSource, target: Target | StrPath | None = None, *, size: Any = None
) -> Inspection:
    """Describe the interface, the operators and the cost of a float or a compiled model.

    Args:
        model: A path or a `ModelProto`.
        target: A profile for which to partition a float model, without quantizing it.
        size: The height and width to assume for dynamic axes.

    Raises:
        InputError: If the model is invalid, or was compiled for a profile other than `target`.
    """
    proto = read_model(model)
    interface = _describe_interface(proto)
    if is_compiled(proto):
        return _inspect_compiled_model(interface, CompiledModel(proto), target)
    recipe = Recipe.parse({"size": size}, "Options")
    return _inspect_float_model(interface, read_float_model(proto), target, recipe)


def targets() -> list[Target]:
    """Return every installed target profile."""
    return [Target.load(name) for name in plugins.list_names("targets")]


def passes() -> list[dict[str, Any]]:
    """Return the name, summary, options and pre- and postconditions of every installed pass."""
    return [_describe_pass(name) for name in plugins.list_names("passes")]


def _describe_interface(model: onnx.ModelProto) -> Inspection:
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    return Inspection(
        opset=get_opset(model),
        inputs={
            value.name: _format_type(value) for value in graph.input if value.name not in constants
        },
        outputs={value.name: _format_type(value) for value in graph.output},
        operators=dict(Counter(node.op_type for node in graph.node).most_common()),
    )


def _inspect_compiled_model(
    interface: Inspection, compiled: CompiledModel, target: Target | StrPath | None
) -> Inspection:
    metadata = compiled.metadata
    if target is not None and Target.load(target).name != metadata.profile.name:
        raise InputError(
            f"The model is compiled for {metadata.profile.name}. "
            "To try another --target, inspect the float model."
        )
    return dataclasses.replace(
        interface,
        input_shapes=metadata.input_shapes,
        target=metadata.profile.name,
        after=compute_cost(compiled.graph, metadata.input_shapes, metadata.host),
        host=partition.filter_host_nodes(metadata.host),
        recipe=metadata.recipe.model_dump(mode="json", exclude_none=True),
    )


def _inspect_float_model(
    interface: Inspection, model: onnx.ModelProto, target: Target | StrPath | None, recipe: Recipe
) -> Inspection:
    specs = get_input_specs(model)
    shapes = {spec.name: _make_concrete_shape(spec, recipe.size) for spec in specs}
    example = {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in specs}
    graph = load_graph(model, example)
    result = dataclasses.replace(interface, input_shapes=shapes, before=compute_cost(graph, shapes))
    if target is None:
        return result
    context = Context(Target.load(target), recipe, [example])
    passes_before_quantization = scheduler.MANDATORY_PASSES[:-1]
    try:
        plan = scheduler.schedule_passes((), passes_before_quantization)
        scheduler.run_passes(plan, graph, context)
    except ConstraintViolationsError as error:
        result.violations = error.lines
    result.target, result.host = context.target.name, context.host
    result.after = compute_cost(graph, shapes, context.host, context.target)
    return result


def _describe_pass(name: str) -> dict[str, Any]:
    pass_class = load_pass_class(name)
    return {
        "name": name,
        "summary": (getdoc(pass_class) or "").partition("\n")[0],
        "always": name in scheduler.MANDATORY_PASSES,
        "options": {
            option.name: None if option.default is dataclasses.MISSING else option.default
            for option in dataclasses.fields(pass_class)
        },
        "requires": sorted(pass_class.requires),
        "ensures": sorted(pass_class.ensures),
    }


def _format_type(value: onnx.ValueInfoProto) -> str:
    tensor_type = value.type.tensor_type
    if not tensor_type.elem_type:
        return str(value.type.WhichOneof("value"))
    sizes = [
        str(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?")
        for dim in tensor_type.shape.dim
    ]
    return f"{onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)} [{', '.join(sizes)}]"


def _make_concrete_shape(spec: InputSpec, size: tuple[int, int] | None) -> Shape:
    """Replace a dynamic batch axis with 1, and the other dynamic axes with `size`, in order."""
    spatial_sizes = iter(size or ())
    return tuple(
        length or (next(spatial_sizes, _DEFAULT_DYNAMIC_SIZE) if axis else 1)
        for axis, length in enumerate(spec.shape)
    )
