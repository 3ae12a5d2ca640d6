"""Train the front ends that ship with the package.

    python models/train_front_ends.py resnet18.onnx IMAGES [NAME ...]

The model is timm's resnet18.a1_in1k. See isp2npu_models/visionisp/weights/README.md for the rest.
"""

import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import isp2npu
from isp2npu.graph import edit
from isp2npu.graph.convert import to_model
from isp2npu.graph.load import load_graph
from isp2npu_models.visionisp.store import SHIPPED_WEIGHTS

IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
FRONT_ENDS = {
    "bits4-scale2-restore": ("bits=4,scale=2,restore=true", 900),
    "bits2": ("bits=2", 400),
    "bits4": ("bits=4", 150),
    "noise06": ("noise=0.06", 360),
    "noise12": ("noise=0.12", 360),
    "noise18": ("noise=0.18", 360),
    "noise02": ("noise=0.02", 180),
    "bits4-scale2": ("bits=4,scale=2", 120),
    "bits8-scale2": ("bits=8,scale=2", 100),
    "bits2-scale2": ("bits=2,scale=2", 150),
    "bits3": ("bits=3", 100),
    "bits4-grey": ("bits=4", 60),
}


def add_grey_input(path: str) -> onnx.ModelProto:
    """Return the model at `path` with a one-channel input that is repeated three times."""
    graph = load_graph(onnx.load(path))
    (colour,) = graph.inputs
    graph.inputs = [gs.Variable("grey", np.float32, [colour.shape[0], 1, *colour.shape[2:]])]
    edit.move_readers(colour, edit.add(graph, "Concat", graph.inputs * 3, "colour", axis=1))
    edit.cleanup_graph(graph)
    return to_model(graph)


def main(model: str, images: str, *names: str) -> None:
    """Train the front ends `names`, by default all, and overwrite their shipped weights."""
    for name in names or FRONT_ENDS:
        options, steps = FRONT_ENDS[name]
        is_grey = name.endswith("grey")
        result = isp2npu.train(
            "visionisp",
            add_grey_input(model) if is_grey else model,
            images,
            SHIPPED_WEIGHTS / f"{name}.safetensors",
            front_end=f"visionisp:{options}",
            fresh=True,
            steps=steps,
            **({"mean": 114.5, "std": 57.6} if is_grey else IMAGENET),
        )
        print(name, result.phases, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
