"""Fusing channel groups does not change results."""

import numpy as np

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_imbalanced_block,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
)


def test_fused_channel_groups_match_unfused():
    model = build_imbalanced_block(lambda builder, x: builder.HardSwish(x), excite=True)
    emulator = isp2npu.CompiledModel(compile_model(model).model).emulator
    intermediate_names = [layer.output for layer in emulator.layers.values()]
    assert emulator._fused_tensors
    for feed in generate_feeds(model, 4, seed=9):
        unfused = emulator.run(feed, intermediate_names)
        assert all(np.array_equal(y, unfused[name]) for name, y in emulator.run(feed).items())


def test_open_ended_channel_slices_with_separate_tables_stay_accurate():
    builder = GraphBuilder()
    first_channel = builder.Tanh(builder.Slice(builder.x, [0], [1], [1]))
    other_channels = builder.Sigmoid(builder.Slice(builder.x, [1], [np.iinfo(np.int64).max], [1]))
    model = builder.model(builder.conv(builder.Concat(first_channel, other_channels, axis=1), 3, 2))
    assert compute_compiled_snr(model, compile_model(model)) > 30
