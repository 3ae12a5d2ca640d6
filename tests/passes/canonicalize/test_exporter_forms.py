"""Operators in the forms that exporters write: each compiles to a file that matches its source."""

import io

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
    run_passes_through,
)
from helpers.onnx_cases import load_node_test_cases
from helpers.operator_models import build_operator_model
from isp2npu.graph import op_traits
from isp2npu.graph.convert import to_model
from isp2npu.graph.load import load_graph
from isp2npu.graph.session import Session
from isp2npu.pipeline import scheduler

MAX_OPSET = min(onnx.defs.onnx_opset_version(), 28)


def add_integer_mean(net, x):
    integers = net.Cast(net.Mul(x, 100.0), to=TensorProto.INT32)
    return net.Cast(net.ReduceMean(integers, [3]), to=TensorProto.FLOAT)


def add_uint32_sum(net, x):
    integers = net.Cast(net.Mul(net.Abs(x), 100.0), to=TensorProto.UINT32)
    return net.Cast(net.Add(integers, np.uint32(1)), to=TensorProto.FLOAT)


def add_aspect_ratio_resize(net, x, sizes):
    cropped = net.conv(x, 4, 4, kernel=(1, 4), pads=[0] * 4)
    return net.Resize(
        cropped, None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy="not_larger"
    )


COMPILE_CASES = {
    "pad_axes": (21, lambda net, x: net.Relu(net.Pad(x, [1, 2, 1, 2], None, [2, -1]))),
    "cubic_axes": (21, lambda net, x: net.Resize(x, None, [2.0, 2], mode="cubic", axes=[2, 3])),
    "antialias_axes": (
        21,
        lambda net, x: net.Resize(x, None, [0.5, 0.5], mode="linear", antialias=1, axes=[2, 3]),
    ),
    "crop_axes": (
        21,
        lambda net, x: net.Resize(
            *(x, [0.1, 0.2, 0.8, 0.9], None, [6, 5]),
            mode="linear",
            axes=[2, 3],
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
    ),
    "aspect_ratio_as_scale": (21, lambda net, x: add_aspect_ratio_resize(net, x, [10, 16])),
    "aspect_ratio_rounded_up": (21, lambda net, x: add_aspect_ratio_resize(net, x, [11, 16])),
    "latest_opset": (MAX_OPSET, lambda net, x: net.RMSNormalization(x, np.ones(8))),
    "group_norm_18": (
        18,
        lambda net, x: net.GroupNormalization(x, [1.0, 2], [0.0, 1], num_groups=2),
    ),
    "backward_slice_start": (21, lambda net, x: net.Slice(x, [-20], [-100], [3], [-1])),
    "backward_slice_end": (21, lambda net, x: net.Slice(x, [3], [2**63 - 1], [3], [-1])),
    "integer_mean": (21, add_integer_mean),
    "uint32_add": (21, add_uint32_sum),
    "instance_norm_1x1": (
        21,
        lambda net, x: net.Add(
            x, net.InstanceNormalization(net.GlobalAveragePool(x), np.ones(4), np.ones(4))
        ),
    ),
    "same_size_resize": (21, lambda net, x: net.Resize(x, None, [1, 1, 1.05, 1.05], mode="linear")),
    "same_conv": (21, lambda net, x: net.conv(x, 4, 4, 1, strides=[4, 4], auto_pad="SAME_UPPER")),
    "same_conv_transpose": (
        21,
        lambda net, x: net.ConvTranspose(
            x, net.normal(4, 4, 1, 1), strides=[3, 3], auto_pad="SAME_UPPER"
        ),
    ),
    **{
        f"ceil_mode_pool_pad_{pad}": (
            21,
            lambda net, x, pad=pad: net.AveragePool(
                x,
                kernel_shape=[3, 3],
                strides=[2, 2],
                pads=[pad] * 4,
                ceil_mode=1,
                count_include_pad=1,
            ),
        )
        for pad in (0, 1)
    },
}


@pytest.mark.parametrize("case_name", COMPILE_CASES)
def test_compiled_model_matches_source_in_onnxruntime_and_emulator(case_name):
    opset, add_operator = COMPILE_CASES[case_name]
    model = build_operator_model(add_operator, opset)
    assert compute_compiled_snr(model, compile_model(model, effort="fast", threads=1)) > 27


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_dynamo_exports_run_on_the_accelerator(dynamo, tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.GELU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    ).eval()
    path = tmp_path / "model.onnx"
    torch.onnx.export(
        module,
        (torch.zeros(1, 3, 12, 12),),
        path if dynamo else (file := io.BytesIO()),
        dynamo=dynamo,
        input_names=["x"],
    )
    model = onnx.load(path) if dynamo else onnx.load_from_string(file.getvalue())
    graph, context = run_passes_through(model, "place")
    assert [node.attrs["curve"].name for node in graph.nodes if node.op == "Table"] == [
        "silu",
        "gelu",
    ]
    assert not context.host


@pytest.mark.parametrize("target", ["int8-npu", "int16x8-npu"])
def test_dynamic_sizes_stay_dynamic(target):
    net = GraphBuilder(("n", 3, "h", "w"))
    y = net.Relu(net.conv(net.x, 3, 6, strides=[2, 2], auto_pad="SAME_UPPER"))
    sizes = net.Concat(
        net.Slice(net.Shape(y), [0], [2]), net.Slice(net.Shape(net.x), [2], [4]), axis=0
    )
    y = net.Resize(net.Mul(y, net.GlobalAveragePool(y)), None, None, sizes, mode="linear")
    model = net.model(net.conv(y, 6, 2))
    result = compile_model(
        model, target, calib=generate_feeds(model, 12) + generate_feeds(model, 12, side=17)
    )
    assert result.model.graph.input[0] == model.graph.input[0]
    assert result.after.host_round_trips == 0
    batch = np.random.default_rng(0).uniform(-1, 1, (3, 3, 14, 23)).astype(np.float32)
    assert compute_compiled_snr(model, result, [{"x": batch}]) > 25


def test_exact_passes_preserve_outputs_of_onnx_node_cases():
    """Every input but the first becomes a constant, so that the rules match."""
    supported_ops = (
        op_traits.DEFAULT_PROFILE_OPS
        | op_traits.ELEMENTWISE_OPS
        | {"BatchNormalization", "Dropout", "Mean", "Split", "Sum"}
    )
    covered_ops, failures = set(), []
    for case in load_node_test_cases():
        inputs, expected = case.data_sets[0]
        values = [np.asarray(None if isinstance(x, list) else x) for x in (*inputs, *expected)]
        has_supported_types = all(
            x.dtype in (np.float32, np.int64, np.bool_) and x.size for x in values
        )
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        (node, *other_nodes), graph = model.graph.node, model.graph
        if (
            other_nodes
            or node.op_type not in supported_ops
            or not has_supported_types
            or "training" in case.name
        ):
            continue
        constants = zip(values[1:], (value.name for value in graph.input[1:]), strict=False)
        graph.initializer.extend(onnx.numpy_helper.from_array(*pair) for pair in constants)
        del graph.input[1:]
        feed = {graph.input[0].name: values[0]}
        try:
            reference = Session(model)(feed)
        except isp2npu.InputError:
            continue  # onnxruntime cannot run the float model either.
        covered_ops.add(node.op_type)
        try:
            loaded = load_graph(model, feed)
            context = isp2npu.Context(isp2npu.Target.load("ethos-u55"), isp2npu.Recipe(), [feed])
            scheduler.run_passes(
                scheduler.schedule_passes((), scheduler.MANDATORY_PASSES[:3]), loaded, context
            )
            for name, actual in Session(to_model(loaded))(feed).items():
                assert actual.shape == reference[name].shape
                np.testing.assert_allclose(actual, reference[name], rtol=1e-3, atol=1e-5)
        except (AssertionError, isp2npu.InputError) as error:
            failures.append(f"{case.name}: {error}"[:150])
    assert not failures and len(covered_ops) > 70
