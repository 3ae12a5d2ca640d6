"""Seeded random graphs with odd sizes, strides and padding, over every accelerator operator."""

import numpy as np

from helpers.graph_builder import GraphBuilder, generate_feeds
from isp2npu.graph.session import Session

_MAX_TENSOR_SIZE = 20_000
"""Element count above which a block is discarded, to keep the tests fast."""


def _add_convolution(net, x, shape):
    draw_integers, channels = net.random.integers, shape[1]
    groups = int(net.random.choice([1, 1, channels, np.gcd(channels, 2)]))
    kernel, dilations = draw_integers(1, 5, 2), draw_integers(1, 3, 2).tolist()
    pads = [int(draw_integers(0, size)) for size in np.tile(kernel, 2)]
    out_channels = groups * int(draw_integers(1, 3 if groups > 2 else 38 // groups))
    strides = draw_integers(1, 6 if draw_integers(4) == 0 else 3, 2).tolist()
    y = net.conv(
        x,
        channels,
        out_channels,
        kernel,
        group=groups,
        strides=strides,
        pads=pads,
        dilations=dilations,
    )
    if draw_integers(4) < 2:
        return y
    return net.Relu(y) if draw_integers(2) else net.Clip(y, -0.5, 0.75)


def _add_conv_transpose(net, x, shape):
    draw_integers, channels = net.random.integers, shape[1]
    groups = 2 if channels % 2 == 0 and draw_integers(2) else 1
    kernel, strides = draw_integers(1, 5, 2), draw_integers(1, 4, 2)
    weights = net.normal(channels, draw_integers(1, 5), *kernel) / np.sqrt(channels)
    return net.ConvTranspose(
        x,
        weights,
        net.normal(weights.shape[1] * groups),
        group=groups,
        strides=strides.tolist(),
        pads=[int(draw_integers(0, size)) for size in np.tile(kernel, 2)],
        output_padding=[int(draw_integers(0, stride)) for stride in strides],
        dilations=draw_integers(1, 3, 2).tolist(),
    )


def _add_pool(net, x, shape):
    draw_integers = net.random.integers
    kernel = draw_integers(1, 5, 2)
    attrs = {
        "kernel_shape": kernel.tolist(),
        "strides": draw_integers(1, 5, 2).tolist(),
        "pads": [int(draw_integers(0, (size + 1) // 2)) for size in np.tile(kernel, 2)],
        "ceil_mode": int(draw_integers(2)),
    }
    return (
        net.MaxPool(x, **attrs)
        if draw_integers(2)
        else net.AveragePool(x, count_include_pad=int(draw_integers(2)), **attrs)
    )


def _add_resize(net, x, shape):
    choose = net.random.choice
    sizes = [max(int(side * choose([0.5, 1.5, 2, 2, 3])), 2) for side in shape[2:]]
    nearest_modes = {
        "half_pixel": "round_prefer_floor",
        "asymmetric": "floor",
        "align_corners": "floor",
    }
    mode, coordinate_mode = str(choose(["nearest", "linear"])), str(choose(list(nearest_modes)))
    if mode == "nearest":
        # At branch scales, onnxruntime's float coordinates fall on either side of a tie.
        coordinate_mode, sizes = (
            str(choose(list(nearest_modes)[:2])),
            [side * int(choose([1, 2, 4])) for side in shape[2:]],
        )
    return net.Resize(
        x,
        None,
        None,
        [*shape[:2], *sizes],
        mode=mode,
        coordinate_transformation_mode=coordinate_mode,
        nearest_mode=nearest_modes[coordinate_mode],
    )


def _add_branches(net, x, shape):
    branch = net.conv(x, shape[1], shape[1], 1)
    op = str(net.random.choice(["Add", "Sub", "Mul", "Max", "Min", "Concat"]))
    return getattr(net, op)(
        x, branch, **{"axis": int(net.random.integers(1, 4))} if op == "Concat" else {}
    )


def _add_gate(net, x, shape):
    pooled = net.GlobalAveragePool(x) if net.random.integers(2) else net.GlobalMaxPool(x)
    return net.Mul(net.Sigmoid(net.conv(pooled, shape[1], shape[1], 1)), x)


def _add_constant_arithmetic(net, x, shape):
    values = net.normal(*shape[net.random.integers(1, 4) :])
    return getattr(net, str(net.random.choice(["Add", "Sub", "Mul"])))(values, x)


def _add_activation(net, x, shape):
    op = str(net.random.choice(["Tanh", "HardSwish", "LeakyRelu", "Relu", "PRelu", "Softmax"]))
    if op == "PRelu":
        return net.PRelu(x, 0.3 * net.normal(shape[1], 1, 1))
    return (
        net.Softmax(x, axis=1)
        if op == "Softmax" and shape[1] > 1
        else getattr(net, op.replace("Softmax", "Elu"))(x)
    )


def _add_data_movement(net, x, shape):
    draw_integers, (_, channels, height, width) = net.random.integers, shape
    match int(draw_integers(7)):
        case 0:
            mode = str(net.random.choice(["constant", "reflect", "edge"]))
            return net.Pad(
                x, [0, 0, *draw_integers(0, 2, 2), 0, 0, *draw_integers(0, 2, 2)], 0.25, mode=mode
            )
        case 1:
            return net.Slice(x, draw_integers(0, 2, 2), [99, -1], [2, 3], draw_integers(1, 4, 2))
        case 2:
            return net.Transpose(x, perm=[0, *(1 + net.random.permutation(3)).tolist()])
        case 3:
            return net.Gather(x, draw_integers(0, channels, 5), axis=1)
        case 4:
            return net.DepthToSpace(
                net.conv(x, channels, 8, 1), blocksize=2, mode="CRD" if draw_integers(2) else "DCR"
            )
        case 5:
            return net.Slice(x, [-1], [-99], [3], [-1])
    return net.Reshape(x, [1, channels, width, height])


def _add_matmul(net, x, shape):
    if net.random.integers(2):
        return net.Add(net.MatMul(x, net.normal(shape[3], 5) / np.sqrt(shape[3])), net.normal(5))
    return net.MatMul(x, net.Transpose(net.Tanh(x), perm=[0, 1, 3, 2]))


def _add_mean_subtraction(net, x, shape):
    return net.Sub(x, net.ReduceMean(x, axes=[int(net.random.integers(2, 4))]))


BLOCK_BUILDERS = (
    _add_convolution,
    _add_conv_transpose,
    _add_pool,
    _add_resize,
    _add_branches,
    _add_gate,
    _add_constant_arithmetic,
    _add_activation,
    _add_data_movement,
    _add_matmul,
    _add_mean_subtraction,
)


def build_random_model(seed, depth=4):
    """Return a chain of `depth` random blocks. The seed cycles the first block through all types.

    A final convolution keeps the last block on the accelerator.
    """
    random = np.random.default_rng(seed)
    shape = (1, int(random.integers(1, 9)), *random.integers(5, 15, 2).tolist())
    net = GraphBuilder(shape, seed=seed, opset=17)
    x, block_count = net.x, 0
    while block_count < depth:
        node_count, constant_count = len(net.nodes), len(net.constants)
        y = BLOCK_BUILDERS[
            random.integers(len(BLOCK_BUILDERS)) if block_count else seed % len(BLOCK_BUILDERS)
        ](net, x, shape)
        output_shape = _get_output_shape(net, y)
        if (
            output_shape is None
            or min(output_shape[2:]) < 2
            or np.prod(output_shape) > _MAX_TENSOR_SIZE
        ):
            del net.nodes[node_count:], net.constants[constant_count:]
        else:
            x, shape, block_count = y, output_shape, block_count + 1
    return net.model(net.conv(x, shape[1], 4, 1))


def _get_output_shape(net, name):
    """Return the shape of `name`, or None if onnxruntime fails or disagrees with inference."""
    model = net.model(name)
    inferred = tuple(dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim)
    try:
        actual = Session(model)(generate_feeds(model, 1)[0])[name].shape
    except ValueError:
        return None
    return actual if actual == inferred else None
