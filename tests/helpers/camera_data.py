"""Camera frames and a pass-through backbone for the front-end tests."""

import numpy as np

from helpers.graph_builder import GraphBuilder
from isp2npu.data.photos import generate_photo

NORMALIZATION = {"mean": (120, 110, 100), "std": (50, 60, 70)}


MEAN_STD = "--mean 120 --std 60"


def generate_frames(count, height, width, seed=0):
    return np.stack([generate_photo(n, seed, height, width) for n in range(count)]).transpose(
        0, 3, 1, 2
    )


def build_identity_model(shape=(1, 3, 24, 32)):
    """Return a backbone whose output equals its input, in NCHW."""
    net, is_nhwc = GraphBuilder(shape), shape[3] == 3
    x = net.Transpose(net.x, perm=[0, 3, 1, 2]) if is_nhwc else net.x
    channels = 3 if is_nhwc else shape[1]
    return net.model(net.Conv(x, np.eye(channels)[:, :, None, None]))


def compute_psnr(first, second):
    return -10 * np.log10(np.mean(np.square((first - np.float32(second)) / 255)))
