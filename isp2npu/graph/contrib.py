"""Expands onnxruntime's fused (contrib) operators into standard ONNX operators.

onnxruntime's graph optimizer writes them into the models that it saves. The expansion runs at load
time, so that shape inference and the MAC count see standard operators too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_graphsurgeon as gs

from isp2npu.graph import edit

CONTRIB_DOMAIN = "com.microsoft"

_PARAMETERLESS_ACTIVATIONS = {"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"}
_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(_PARAMETERLESS_ACTIVATIONS, ()),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}
"""Attribute names of each fused activation, in the order of FusedConv's `activation_params`."""


def expand_contrib_operator(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a supported contrib `node` by standard operators. This is an `edit.Rule`."""
    expand = _EXPANSIONS.get(node.op) if node.domain == CONTRIB_DOMAIN else None
    value = expand(graph, node) if expand else None
    if value is None:
        return False
    producer = value.inputs[0]
    edit.add(graph, producer.op, producer.inputs, node.outputs[0], **producer.attrs)
    return True


def _add_node(
    graph: gs.Graph, node: gs.Node, op: str, inputs: Sequence[Any], **attrs: Any
) -> gs.Variable:
    return edit.add(graph, op, inputs, f"{node.outputs[0].name}/{op}", **attrs)


def _add_optional_input(graph: gs.Graph, node: gs.Node, value: gs.Tensor, index: int) -> Any:
    """Return `value` plus the input `index` of `node`, or `value` if that input is absent."""
    if not edit.has_input(node, index):
        return value
    return _add_node(graph, node, "Add", [value, node.inputs[index]])


def _add_swish(graph: gs.Graph, node: gs.Node, value: gs.Tensor, alpha: float) -> gs.Variable:
    logits = value if alpha == 1 else _add_node(graph, node, "Mul", [value, alpha])
    return _add_node(graph, node, "Mul", [value, _add_node(graph, node, "Sigmoid", [logits])])


def _expand_fused_layer(graph: gs.Graph, node: gs.Node) -> gs.Variable | None:
    """Expand FusedConv or FusedGemm. FusedConv adds its fourth input before the activation."""
    activation, parameters = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if activation not in {None, "Clip", "Silu", *_ACTIVATION_ATTRIBUTES}:
        return None
    attrs = {key: value for key, value in node.attrs.items() if not key.startswith("activation")}
    value = _add_node(graph, node, node.op.removeprefix("Fused"), node.inputs[:3], **attrs)
    value = _add_optional_input(graph, node, value, 3)
    if activation is None:
        return value
    if activation == "Clip":
        return _add_node(graph, node, "Clip", [value, *parameters])
    if activation == "Silu":
        return _add_swish(graph, node, value, 1)
    names = _ACTIVATION_ATTRIBUTES[activation]
    attrs = {name: node.attrs[key] for name in names if (key := f"activation_{name}") in node.attrs}
    attrs.update(zip(names, parameters, strict=False))
    return _add_node(graph, node, activation, [value], **attrs)


def _expand_fused_matmul(graph: gs.Graph, node: gs.Node) -> gs.Variable | None:
    if any(tensor.shape is None for tensor in node.inputs):
        return None
    operands = []
    for suffix, tensor in zip("AB", node.inputs, strict=True):
        axes = list(range(len(tensor.shape)))
        if node.attrs.get(f"transBatch{suffix}") and len(axes) > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if node.attrs.get(f"trans{suffix}"):
            axes[-2:] = reversed(axes[-2:])
        is_transposed = axes != sorted(axes)
        operands.append(
            _add_node(graph, node, "Transpose", [tensor], perm=axes) if is_transposed else tensor
        )
    product, alpha = _add_node(graph, node, "MatMul", operands), node.attrs.get("alpha", 1.0)
    return product if alpha == 1 else _add_node(graph, node, "Mul", [product, alpha])


def _expand_gelu(graph: gs.Graph, node: gs.Node) -> gs.Variable:
    value = _add_optional_input(graph, node, node.inputs[0], 1)
    approximation = "tanh" if node.op == "FastGelu" else "none"
    return _add_node(graph, node, "Gelu", [value], approximate=approximation)


def _expand_quick_gelu(graph: gs.Graph, node: gs.Node) -> gs.Variable:
    return _add_swish(graph, node, node.inputs[0], node.attrs.get("alpha", 1.702))


def _expand_skip_layer_norm(graph: gs.Graph, node: gs.Node) -> gs.Variable | None:
    """The optional outputs are the mean, the inverse deviation, and the sum that is normalized."""
    if any(tensor.outputs or edit.is_output(graph, tensor) for tensor in node.outputs[1:3]):
        return None
    total = _add_optional_input(graph, node, node.inputs[0], 4)
    has_sum_output = len(node.outputs) > 3 and not node.outputs[3].is_empty()
    output = node.outputs[3] if has_sum_output else f"{node.outputs[0].name}/sum"
    total = edit.add(graph, "Add", [total, node.inputs[1]], output)
    inputs, epsilon = [total, *node.inputs[2:4]], node.attrs.get("epsilon", 1e-12)
    return _add_node(graph, node, "LayerNormalization", inputs, epsilon=epsilon)


_EXPANSIONS: dict[str, Callable[[gs.Graph, gs.Node], gs.Variable | None]] = {
    "BiasGelu": _expand_gelu,
    "FastGelu": _expand_gelu,
    "FusedConv": _expand_fused_layer,
    "FusedGemm": _expand_fused_layer,
    "FusedMatMul": _expand_fused_matmul,
    "Gelu": _expand_gelu,
    "QuickGelu": _expand_quick_gelu,
    "SkipLayerNormalization": _expand_skip_layer_norm,
    "TransposeMatMul": _expand_fused_matmul,
}
