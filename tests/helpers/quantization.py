"""Models and checks that the quantizer's tests share."""

import numpy as np
import onnxruntime
from onnx import numpy_helper

import isp2npu
from helpers.graph_builder import GraphBuilder, generate_feeds

_CLAMP_OPS = {"Relu", "Clip"}


def get_initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def find_rule_violations(result):
    """Check the 8-bit rule on the compiled file alone, without any of the compiler's code."""
    nodes, constants = result.model.graph.node, get_initializers(result.model)
    producers = {name: node for node in nodes for name in node.output}

    def is_valid(node):
        if node.op_type == "QuantizeLinear":
            scale, zero_point = (constants[name] for name in node.input[1:])
            return scale.size == 1 and zero_point.dtype in (np.int8, np.uint8)
        if node.op_type == "DequantizeLinear":
            return node.input[0] in constants or constants[node.input[1]].size == 1
        if node.op_type == "Cast":
            return True
        if node.op_type == "Gather" and node.input[0] in constants:
            return constants[node.input[0]].shape == (256,)
        producer_ops = {producers[n].op_type for n in node.input if n and n not in constants}
        consumer_ops = {other.op_type for other in nodes if node.output[0] in other.input}
        is_fused = node.op_type in _CLAMP_OPS and producers[node.input[0]].op_type not in _CLAMP_OPS
        has_quantized_inputs = is_fused or producer_ops == {"DequantizeLinear"}
        return has_quantized_inputs and consumer_ops <= {"QuantizeLinear", *_CLAMP_OPS}

    return [node.name for node in nodes if node.name not in result.host and not is_valid(node)]


def get_output_params(result):
    """Return the quantization parameters of each layer's output, by layer name."""
    outputs = isp2npu.CompiledModel(result.model).emulator.layer_outputs
    return {name: params for name, (_, params) in outputs.items()}


def compute_min_layer_snr(model, result):
    layers = isp2npu.verify(model, result.model, generate_feeds(model, 4)).layers
    return min(layer.snr for layer in layers)


def run_default_session(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def compute_max_runtime_error(model, samples):
    """Return the largest difference between onnxruntime and the emulator, in output scales."""
    compiled = isp2npu.CompiledModel(model)
    *_, (_, output_params) = compiled.emulator.layer_outputs.values()
    errors = [
        np.abs(actual - compiled(feed)[name]).max()
        for feed in samples
        for name, actual in compiled.dequantize_outputs(
            run_default_session(model, compiled.quantize_inputs(feed))
        ).items()
    ]
    return round(max(errors) / output_params.scale)


def generate_extreme_samples(model):
    """Each value is at an end of the input's range, which calibration almost never shows."""
    return [
        {name: np.sign(x) for name, x in feed.items()} for feed in generate_feeds(model, 4, seed=5)
    ]


def build_wide_input_block():
    """A convolution that needs channel groups, and has four times as many inputs as outputs."""
    net = GraphBuilder((1, 48, 8, 8))
    gains = np.geomspace(0.02, 30, 12)[:, None, None, None]
    y = net.HardSwish(net.Conv(net.x, net.normal(12, 48, 1, 1) / 7 * gains))
    return net.model(net.Conv(y, net.normal(4, 12, 1, 1) / gains.reshape(1, -1, 1, 1)))


def build_single_layer(op, in_channels, weight_shape, **attrs):
    """One weighted layer in which all weights are near the largest magnitude."""
    net = GraphBuilder((1, in_channels) if op in ("Gemm", "MatMul") else (1, in_channels, 6, 6))
    weights = net.random.uniform(0.6, 1, weight_shape) * net.random.choice([-1, 1], weight_shape)
    return net.model(getattr(net, op)(net.x, weights, **attrs))
