"""Conversion between the internal Recurrence operator and a standard ONNX Scan.

A Recurrence is a first-order IIR filter along the height of NCHW data, with an initial state of
zero. Its constants have the shape [channels, 1]. In float, they are a, b0 and b1 of
`h[y] = a h[y-1] + b0 x[y] + b1 x[y-1]`. With int8 data, they are the seven constants of the integer
form in `isp2npu_targets.operators`, in the order of `_INTEGER_BODY`.

The tensor names in this module are part of the file format: `collapse_scans` recognizes only the
exact nodes that `make_scan_node` writes.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from isp2npu.graph.op_traits import RECURRENCE

STATE_SHIFT = 15
"""The number of fractional bits in the coefficients of the integer state update."""

_BODY_NAME = "isp2npu.recurrence"
_FLOAT_CONSTANT_COUNT = 3

type _BodySpec = list[tuple[str, list[str], str]]
"""The operator, inputs and output of each node of a Scan body. `c0`, `c1` and so on are the
Recurrence's constants. The body maps the state `w` and the input `row` to `next` and `out`."""

_FLOAT_BODY: _BodySpec = [
    # out = w + c1 * row
    ("Mul", ["row", "c1"], "now"), ("Add", ["w", "now"], "out"),
    # next = c0 * out + c2 * row
    ("Mul", ["out", "c0"], "kept"), ("Mul", ["row", "c2"], "fed"), ("Add", ["kept", "fed"], "next"),
]  # fmt: skip
_INTEGER_BODY: _BodySpec = [
    # x = row - c0, where c0 is the input's zero point
    ("Cast", ["row"], "wide"), ("Sub", ["wide", "c0"], "x"),
    # next = (c1 * w + c2 * x) / 2**STATE_SHIFT
    ("Mul", ["w", "c1"], "kept"), ("Mul", ["x", "c2"], "fed"), ("Add", ["kept", "fed"], "sum"),
    ("Div", ["sum", "one"], "next"),
    # out = clip((c3 * x + c4 * w + c5) / c6, 0, 255) - 128
    ("Mul", ["x", "c3"], "now"), ("Mul", ["w", "c4"], "past"), ("Add", ["now", "past"], "both"),
    ("Add", ["both", "c5"], "raised"), ("Div", ["raised", "c6"], "shifted"),
    ("Clip", ["shifted", "low", "high"], "byte"), ("Sub", ["byte", "half"], "code"),
    ("Cast", ["code"], "out"),
]  # fmt: skip
_INTEGER_BODY_INITIALIZERS = {"one": 1 << STATE_SHIFT, "low": 0, "high": 255, "half": 128}


def make_scan_node(
    name: str, source: str, constants: list[str], output: str
) -> list[onnx.NodeProto]:
    """Return the nodes that implement a Recurrence: its initial state, then a Scan over the rows.

    Args:
        name: The name of the Scan node, and the prefix of all new tensors.
        source: The name of the input tensor.
        constants: The names of the constants. Their count selects the float or the integer form.
        output: The name of the output tensor.
    """
    is_float = len(constants) == _FLOAT_CONSTANT_COUNT
    state_type = TensorProto.FLOAT if is_float else TensorProto.INT32
    row_index, first_row, state_shape, initial_state, final_state = (
        f"{name}/{suffix}" for suffix in ("top", "first", "size", "rest", "last")
    )
    attrs: dict[str, Any] = {"num_scan_inputs": 1, "scan_input_axes": [2], "scan_output_axes": [2]}
    body = _make_body(name, constants, state_type)
    zero = helper.make_tensor("zero", state_type, [1], [0])
    return [
        helper.make_node("Constant", [], [row_index], value_int=0),
        helper.make_node("Gather", [source, row_index], [first_row], axis=2),
        helper.make_node("Shape", [first_row], [state_shape]),
        helper.make_node("ConstantOfShape", [state_shape], [initial_state], value=zero),
        helper.make_node(
            "Scan", [initial_state, source], [final_state, output], name, body=body, **attrs
        ),
    ]


def collapse_scans(graph: onnx.GraphProto) -> None:
    """Replace the nodes that `make_scan_node` wrote by Recurrence nodes. Other Scans are kept."""
    producers = {output: node for node in graph.node for output in node.output}
    for scan in [node for node in graph.node if node.op_type == "Scan"]:
        body = next(attribute.g for attribute in scan.attribute if attribute.name == "body")
        if body.name != _BODY_NAME or len(scan.output) != 2:
            continue
        constants = _find_constant_names(body)
        expected = make_scan_node(scan.name, scan.input[-1], constants, scan.output[1])
        if [producers.get(node.output[0]) for node in expected] == expected:
            for node in expected[:-1]:
                graph.node.remove(node)
            inputs = [scan.input[-1], *constants]
            scan.CopyFrom(helper.make_node(RECURRENCE, inputs, scan.output[1:], scan.name))


def _get_body_spec(constant_count: int) -> _BodySpec:
    return _FLOAT_BODY if constant_count == _FLOAT_CONSTANT_COUNT else _INTEGER_BODY


def _make_body(prefix: str, constants: list[str], state_type: int) -> onnx.GraphProto:
    is_float = state_type == TensorProto.FLOAT
    data_type = TensorProto.FLOAT if is_float else TensorProto.INT8
    captured_names = {f"c{index}": constant for index, constant in enumerate(constants)}

    def resolve_name(key: str) -> str:
        return captured_names.get(key, f"{prefix}/{key}")

    def declare_tensor(key: str, element_type: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(resolve_name(key), element_type, [None] * 3)

    cast_attrs: dict[str, Any] = (
        {} if is_float else {"wide": {"to": state_type}, "out": {"to": data_type}}
    )
    nodes = [
        helper.make_node(
            op, list(map(resolve_name, inputs)), [resolve_name(key)], **cast_attrs.get(key, {})
        )
        for op, inputs, key in _get_body_spec(len(constants))
    ]
    initializers = [
        numpy_helper.from_array(np.array(value, np.int32), resolve_name(key))
        for key, value in _INTEGER_BODY_INITIALIZERS.items()
        if not is_float
    ]
    return helper.make_graph(
        nodes,
        _BODY_NAME,
        [declare_tensor("w", state_type), declare_tensor("row", data_type)],
        [declare_tensor("next", state_type), declare_tensor("out", data_type)],
        initializers,
    )


def _find_constant_names(body: onnx.GraphProto) -> list[str]:
    """Return the tensors that `body` captures as `c0`, `c1` and so on, or "" for a missing one."""
    local_names = {name for node in body.node for name in node.output}
    local_names |= {value.name for value in body.input}
    local_names |= {tensor.name for tensor in body.initializer}
    constant_count = len({name for node in body.node for name in node.input} - local_names)
    names_by_key = {
        key: name
        for (_, keys, _), node in zip(_get_body_spec(constant_count), body.node, strict=False)
        for key, name in zip(keys, node.input, strict=False)
    }
    return [names_by_key.get(f"c{index}", "") for index in range(constant_count)]
