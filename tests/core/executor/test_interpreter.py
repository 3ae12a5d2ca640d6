"""The torch executor, compared with ONNX and onnxruntime."""

import numpy as np
import pytest
import torch

from helpers.graph_builder import build_classifier, compute_snr, generate_feeds
from helpers.onnx_cases import load_node_test_cases
from helpers.random_graphs import BLOCK_BUILDERS, build_random_model
from isp2npu.executor import Executor, is_differentiable
from isp2npu.graph import op_traits
from isp2npu.graph.convert import to_graph
from isp2npu.graph.load import load_graph


def test_torch_operators_pass_onnx_node_cases():
    covered_ops, failures = set(), []
    for case in load_node_test_cases():
        inputs, expected = case.data_sets[0]
        has_only_arrays = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected))
        if len(case.model.graph.node) != 1 or not has_only_arrays:
            continue
        if any(x.dtype not in (np.float32, np.int64, np.bool_) for x in (*inputs, *expected)):
            continue
        graph = to_graph(type(case.model).FromString(case.model.SerializeToString()))
        # Before opset 13 some operators had other meanings; loading converts those.
        if not is_differentiable(graph.nodes[0]) or (
            graph.opset < 13 and graph.nodes[0].op not in op_traits.LOGIC_OPS
        ):
            continue
        covered_ops.add(graph.nodes[0].op)
        feed = {tensor.name: np.array(x) for tensor, x in zip(graph.inputs, inputs, strict=True)}
        try:
            (actual,) = Executor(graph)(feed).values()
            assert actual.shape == expected[0].shape
            np.testing.assert_allclose(actual.numpy(), expected[0], rtol=1e-3, atol=1e-5)
        except AssertionError, IndexError:
            failures.append(case.name)
    # torch rejects the maximum of an empty set. The Resize case of onnx 1.21 differs from
    # onnxruntime and from later releases of onnx.
    assert set(failures) <= {
        "test_reduce_max_empty_set",
        "test_reduce_max_empty_set_bool",
        "test_resize_downsample_scales_linear_align_corners",
    }
    assert covered_ops >= op_traits.DEFAULT_PROFILE_OPS - {op_traits.TABLE}


@pytest.mark.parametrize("seed", range(200, 200 + 2 * len(BLOCK_BUILDERS)))
def test_random_graphs_match_onnxruntime(seed):
    model = build_random_model(seed)
    executor = Executor(load_graph(model))
    assert (
        compute_snr(
            model,
            lambda feed: {name: value.numpy() for name, value in executor(feed).items()},
            generate_feeds(model, 2),
        )
        > 90
    )


def test_gradients_reach_inputs_and_weights():
    model = build_classifier()
    executor = Executor(load_graph(model))
    weights = executor.constants["k0"] = torch.nn.Parameter(executor.constants["k0"])
    x = torch.tensor(generate_feeds(model, 1)[0]["x"], requires_grad=True)
    next(iter(executor({"x": x}).values())).sum().backward()
    assert x.grad.abs().sum() > 0 and weights.grad.abs().sum() > 0
