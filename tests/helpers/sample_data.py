"""Sample arrays, and functions that write and read them as data sources."""

from pathlib import Path

import numpy as np
from PIL import Image

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.graph.source import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8)
SAMPLES = PIXELS / np.float32(255)


def read_samples(data, shape=(1, 3, 8, 8), names="x", **preprocessing):
    specs = [InputSpec(name, np.dtype(np.float32), shape) for name in names]
    return SampleReader(specs, Preprocessing(**preprocessing)).read_samples(data)


def read_values(data, shape=(1, 3, 8, 8), **preprocessing):
    return np.concatenate([feed["x"] for feed in read_samples(data, shape, **preprocessing)])


def write_file(name, values):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        Image.fromarray(values.transpose(1, 2, 0) if values.ndim == 3 else values).save(path)
    return path
