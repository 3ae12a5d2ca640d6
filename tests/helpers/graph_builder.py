"""Builders of small ONNX models, and helpers that compile, run and compare them."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

import isp2npu
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.graph.convert import to_model
from isp2npu.graph.load import load_graph
from isp2npu.graph.session import Session
from isp2npu.graph.source import get_input_specs
from isp2npu.pipeline import scheduler


class GraphBuilder:
    """Builds an ONNX model with the input `x`, one node at a time.

    Every operator is a method: `net.Relu(x)` adds a node and returns the name of its output.
    Strings are tensor names, None omits an input, and arrays and numbers become constants.
    """

    def __init__(self, shape=(1, 3, 16, 16), opset=17, seed=0, dtype=np.float32):
        self.random = np.random.default_rng(seed)
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.nodes, self.constants, self.inputs = [], [], []
        self.x = self.input("x", shape)

    def input(self, name, shape, dtype=None):
        """Add a graph input, and return its name."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def constant(self, value):
        """Add an initializer, and return its name. A name or None adds nothing."""
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(self.dtype if self.dtype.kind == "f" else np.float32)
        self.constants.append(numpy_helper.from_array(array, f"k{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add_node(*inputs, outputs=1, **attrs):
            name = f"{op}{len(self.nodes)}"
            results = [f"{name}_{index}" for index in range(outputs)]
            self.nodes.append(
                helper.make_node(op, list(map(self.constant, inputs)), results, name, **attrs)
            )
            return results[0] if outputs == 1 else results

        return add_node

    def normal(self, *shape):
        """Return standard normal values from the seeded generator."""
        return self.random.normal(size=shape)

    def conv(self, x, in_channels, out_channels, kernel=3, gains=1.0, **attrs):
        """Add a padded Conv with random parameters. `gains` scales each output channel."""
        rows, columns = np.broadcast_to(kernel, 2).tolist()
        weights = self.normal(out_channels, in_channels // attrs.get("group", 1), rows, columns)
        gains = np.broadcast_to(gains, out_channels)
        weights *= gains[:, None, None, None] / np.sqrt(weights[0].size)
        if "auto_pad" not in attrs:
            attrs.setdefault("pads", [rows // 2, columns // 2] * 2)
        return self.Conv(x, weights, 0.2 * gains * self.normal(out_channels), **attrs)

    def model(self, *outputs):
        """Return the model with these outputs, whose types and shapes are inferred."""
        output_infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, output_infos, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [
            helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        inferred = {
            value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.output
        }
        for value in model.graph.output:
            value.CopyFrom(inferred[value.name])
        return model


def build_classifier(shape=("batch", 3, 16, 16)):
    """Return a classifier with two convolutions and 10 classes."""
    net = GraphBuilder(shape)
    y = net.Relu(net.conv(net.x, 3, 8, strides=[2, 2]))
    y = net.Flatten(net.GlobalMaxPool(net.HardSwish(net.conv(y, 8, 16))))
    return net.model(net.Gemm(y, net.normal(10, 16), net.normal(10), transB=1))


_CHANNEL_GAINS = np.geomspace(0.03, 30, 16)[np.random.default_rng(0).permutation(16)]


def build_imbalanced_block(activation, excite=False):
    """Return a depthwise block whose equally important channels differ 1000-fold in range.

    `excite` adds a squeeze-and-excitation gate.
    """
    net = GraphBuilder((1, 3, 12, 12))
    y = activation(net, net.conv(net.x, 3, 16, gains=_CHANNEL_GAINS))
    y = activation(net, net.conv(y, 16, 16, group=16))
    if excite:
        squeezed = net.Conv(
            net.GlobalAveragePool(y), net.normal(16, 16, 1, 1) / _CHANNEL_GAINS[:, None, None] / 4
        )
        y = net.Mul(y, net.HardSigmoid(squeezed))
    y = net.Conv(y, net.normal(4, 16, 1, 1) / np.maximum(_CHANNEL_GAINS, 0.2)[:, None, None])
    return net.model(y)


def generate_feeds(model, count=24, seed=1, side=12):
    """Return uniformly random inputs. Dynamic axes have the size `side`, or 1 for the batch."""
    random = np.random.default_rng(seed)

    def generate_array(spec):
        shape = [size or (side if axis else 1) for axis, size in enumerate(spec.shape)]
        if spec.dtype.kind == "f":
            return random.uniform(-1, 1, shape).astype(spec.dtype)
        return random.integers(0, 256, shape).astype(spec.dtype)

    return [
        {spec.name: generate_array(spec) for spec in get_input_specs(model)} for _ in range(count)
    ]


def compile_model(model, target="int8-npu", **settings):
    """Compile `model`, by default with random calibration samples."""
    return isp2npu.compile(model, target, **({"calib": generate_feeds(model)} | settings))


def compute_snr(reference, candidate, samples):
    """Return the lowest SNR in dB among the outputs of `candidate`, relative to `reference`.

    Each is a model, or a function of a feed.
    """
    reference, candidate = (
        Session(engine) if isinstance(engine, onnx.ModelProto) else engine
        for engine in (reference, candidate)
    )
    errors = {}
    for feed in samples:
        actual = candidate(feed)
        for name, expected in reference(feed).items():
            assert actual[name].shape == expected.shape and actual[name].dtype == expected.dtype
            errors.setdefault(name, ErrorAccumulator()).add(expected, actual[name])
    return min(error.snr for error in errors.values())


def compute_compiled_snr(model, result, samples=None):
    """Return the lower SNR of the emulator and onnxruntime, by default on validation samples."""
    samples = samples or generate_feeds(model, 8, seed=2)
    return min(
        compute_snr(model, engine, samples)
        for engine in (result.model, isp2npu.CompiledModel(result.model))
    )


def run_passes_through(model, last_pass, target="int8-npu"):
    """Run the mandatory passes through `last_pass`, and assert that they preserve the outputs."""
    samples = generate_feeds(model, 3)
    context = isp2npu.Context(isp2npu.Target.load(target), isp2npu.Recipe(), samples)
    graph = load_graph(model, samples[0])
    pass_names = scheduler.MANDATORY_PASSES[: scheduler.MANDATORY_PASSES.index(last_pass) + 1]
    scheduler.run_passes(scheduler.schedule_passes((), pass_names), graph, context)
    min_snr = 50 if samples[0]["x"].dtype == np.float16 else 90
    assert compute_snr(model, to_model(graph), samples) > min_snr
    return graph, context


def count_operators(graph):
    """Count the nodes of a model proto or a graph, by operator type."""
    if isinstance(graph, onnx.ModelProto):
        return Counter(node.op_type for node in graph.graph.node)
    return Counter(node.op for node in graph.nodes)


def make_profile(**sections):
    """Return a target profile named "chip" with these sections."""
    return isp2npu.Target.parse({"name": "chip", **sections}, "test")
