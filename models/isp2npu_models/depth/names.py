"""How a model that `train depth` wrote marks the encoding that it already has."""

ENCODED_KEY = "isp2npu.depth_encoding"
"""Metadata key, whose value is the pass that the encoding belongs to."""

SAMPLES = "sensor_samples"
LEVEL = "frame_level"
CODES = "link"
CENTRED = "centred_link"
"""Tensors: the input as whole numbers, its percentile, its bytes, and those less 128 in float."""
