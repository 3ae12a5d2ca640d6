"""A small depth model, and directories of scenes, for tests."""

from pathlib import Path

import numpy as np
from PIL import Image

from isp2npu_models.depth.sensor_artifacts import simulate_artifacts
from isp2npu_models.depth.synthetic_scenes import generate_scene

ALL_RAW_VALUES = np.arange(65536, dtype=np.uint16).reshape(1, 1, 256, 256)


def add_smoothing_layers(net, x, in_channels=1, channel=0):
    """Append a layer whose 32 channels each carry the depth, and a layer that averages them."""
    first = 0.01 * net.normal(32, in_channels, 3, 3) / 9
    first[:, channel, 1, 1] += net.random.uniform(0.5, 1, 32)
    hidden = net.Relu(net.Conv(x, first, net.random.uniform(3, 4, 32), pads=[1] * 4))
    return net.Conv(hidden, np.full((1, 32, 1, 1), 1 / 24), [-3.5 * 32 / 24])


def write_scenes(directory, count, truth=False):
    random = np.random.default_rng(count)
    for index in range(count):
        depth, guide = generate_scene(random, 32, 48)
        parts = {"depth": simulate_artifacts(depth, random), "image": guide} | (
            {"truth": depth} if truth else {}
        )
        for part, pixels in parts.items():
            Path(directory, part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(
                f"{directory}/{part}/{index}.{'bmp' if part == 'image' else 'png'}"
            )


def generate_depth_frames(count=16, seed=0, size=(32, 48)):
    random = np.random.default_rng(seed)
    scenes = (generate_scene(random, *size)[0] for _ in range(count))
    return np.stack([simulate_artifacts(scene, random) for scene in scenes])[:, None]
