"""The demo that needs no download: the shipped completer, on generated scenes."""

from io import BytesIO

import numpy as np
from PIL import Image

from isp2npu.config.recipe import Recipe
from isp2npu.demonstration import Demo
from isp2npu_models.depth.export import read_completer, to_onnx
from isp2npu_models.depth.sensor_artifacts import simulate_artifacts
from isp2npu_models.depth.synthetic_scenes import generate_scene

_SCENE_COUNTS = {"calibration": 24, "scenes": 6}


def create_depth_demo() -> Demo:
    """Return the shipped completer, with synthetic calibration and test scenes."""
    # Training seeds each scene with a single integer, so this seed gives different scenes.
    random, files = np.random.default_rng([1, 2]), {}
    for directory, count in _SCENE_COUNTS.items():
        for index in range(count):
            truth, guide = generate_scene(random)
            for part, pixels in {
                "depth": simulate_artifacts(truth, random),
                "image": guide,
                "truth": truth,
            }.items():
                file = BytesIO()
                Image.fromarray(pixels).save(file, "PNG", compress_level=1)
                files[f"{directory}/{part}/{index:02}.png"] = file.getvalue()
    recipe = Recipe(target="fir-iir-core", calib="calibration")
    return Demo("completer", to_onnx(read_completer()), recipe, files, "scenes")
