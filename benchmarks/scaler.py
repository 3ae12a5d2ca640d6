"""Figures 3 to 5 of the VisionISP paper: the mAP of its scaler (TVS) against an antialiased resize.

Frames are larger than the detector's input, and are padded rather than enlarged. Every mAP is
measured on the compiled 8-bit graph, with the detector's weights unmodified.
"""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import isp2npu
from isp2npu.data.box_labels import read_annotations
from isp2npu.data.images import find_images
from isp2npu.evaluation.detection import decoders
from isp2npu.evaluation.detection.average_precision import compute_map
from isp2npu.evaluation.detection.boxes import compute_iou, select_detections
from isp2npu.evaluation.tasks.detection import map_boxes_to_input
from suite import create_parser, load_case, print_header, print_row

RESIZE = "vltm=false,scaler=resize,mosaic=1"
"""Pass options for an antialiased resize without any trained block."""
KITTI_TRAINING_COUNT = 25
COCO_CLASS_COUNT = 80
KITTI_CLASSES = [0, 2]
"""The COCO indices of person and car."""

_POSITIVES_PER_OBJECT = 10
_MIN_POSITIVE_IOU = 0.3
_LOSS_WEIGHT = 5


@dataclass
class Detector:
    """A detector with labelled training images, which also calibrate it, and scored images."""

    name: str
    options: Namespace
    training_images: list[Path]
    training_labels: Path
    scored_images: list[Path]
    scored_labels: Path

    def __post_init__(self) -> None:
        """Load the model's case and select its decoder."""
        case = load_case(self.name, self.options)
        assert case.preprocessing.size is not None
        self.model, self.size = case.model, case.preprocessing.size
        self.preprocessing = case.preprocessing.model_dump(include={"mean", "std", "bgr"})
        self.preprocessing["resize"] = "pad"
        self.decoder = decoders.nanodet if self.name == "nanodet" else decoders.yolox

    def compile_model(self, pass_options: str) -> isp2npu.CompiledModel:
        """Compile the detector with a front end."""
        passes = [f"visionisp:{pass_options}"]
        result = isp2npu.compile(
            self.model, calib=self.training_images, passes=passes, **self.preprocessing
        )
        return isp2npu.CompiledModel(result.model)

    def decode_outputs(self, outputs: dict) -> decoders.Candidates:
        """Return the candidate boxes and scores of one sample."""
        candidates = self.decoder(outputs, self.size)
        assert candidates is not None, f"The decoder does not fit the outputs of {self.name}."
        return candidates

    def read_ground_truth(
        self, compiled: isp2npu.CompiledModel, images: list[Path], labels: Path
    ) -> list[np.ndarray]:
        """Return the labelled boxes of each image, in the pixels of the detector's input."""
        annotations = read_annotations(labels, list(map(str, images)), COCO_CLASS_COUNT)
        reader = compiled.create_reader()
        return [
            map_boxes_to_input(annotation, image, reader, self.size)
            for annotation, image in zip(annotations, images, strict=True)
        ]

    def measure_map(self, pass_options: str) -> str:
        """Return the mAP on the scored images, with the front end `pass_options`."""
        compiled = self.compile_model(pass_options)
        results = compiled.run_samples(compiled.create_reader().read_samples(self.scored_images))
        detections = [select_detections(*self.decode_outputs(outputs)) for outputs in results]
        ground_truth = self.read_ground_truth(compiled, self.scored_images, self.scored_labels)
        return f"{compute_map(ground_truth, detections)[0]:.1f}"

    def compute_loss(self, outputs: dict, labels: list) -> torch.Tensor:
        """Return the quality focal loss of Li et al., "Generalized Focal Loss" (2020).

        The target score of a candidate is its IoU with an object of that class.
        """
        if self.name == "nanodet":
            scores = torch.cat([value for name, value in outputs.items() if "cls" in name], 1)
        else:
            scores = outputs["output"][..., 4:5] * outputs["output"][..., 5:]
        target_scores, class_mask = np.zeros((2, *scores.shape), np.float32)
        for index, rows in enumerate(labels):
            sample_outputs = {
                name: value[index : index + 1].detach().numpy() for name, value in outputs.items()
            }
            object_ious = compute_iou(rows[:, 1:5], self.decode_outputs(sample_outputs)[0])
            for (label, *_, is_ignored), ious in zip(rows, object_ious, strict=True):
                min_iou = max(np.sort(ious)[-_POSITIVES_PER_OBJECT], _MIN_POSITIVE_IOU)
                class_targets = target_scores[index, :, int(label)]
                positive_ious = ious * (ious >= min_iou) * (not is_ignored)
                np.maximum(class_targets, positive_ious, out=class_targets)
        class_mask[..., slice(None) if self.name == "nanodet" else KITTI_CLASSES] = 1
        targets, scores = torch.from_numpy(target_scores), scores.clamp(1e-6, 1 - 1e-6)
        cross_entropy = functional.binary_cross_entropy(scores, targets, reduction="none")
        losses = cross_entropy * (scores - targets) ** 2 * torch.from_numpy(class_mask)
        return _LOSS_WEIGHT * losses.sum() / (targets.sum() + 1)

    def train_scaler(self) -> str:
        """Train TVS for a factor of 2 on labels, unless its file exists; return its pass option."""
        path = self.options.output_directory / f"{self.name}-{self.options.steps}.safetensors"
        if not path.exists():
            pass_options = "bits=8,scale=2"
            compiled = self.compile_model(pass_options)
            isp2npu.train(
                "visionisp",
                self.model,
                self.training_images,
                path,
                front_end=f"visionisp:{pass_options}",
                loss=self.compute_loss,
                labels=self.read_ground_truth(compiled, self.training_images, self.training_labels),
                steps=self.options.steps,
                batch=4,
                **self.preprocessing,
            )
        return f"weights={path}"


def main() -> None:
    """Print one row for each detector and downscaling factor."""
    parser = create_parser(__doc__, ["nanodet", "yolox_nano"])
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    coco, kitti = options.data / "coco", options.data / "kitti"
    frames = find_images(kitti / "image_2")
    detectors = {
        "nanodet": Detector(
            "nanodet", options, find_images(coco / "images/train"), coco / "instances_train.json",
            find_images(coco / "images/val"), coco / "labels/val",
        ),
        "yolox_nano": Detector(
            "yolox_nano", options, frames[:KITTI_TRAINING_COUNT], kitti / "label_2",
            frames[KITTI_TRAINING_COUNT:], kitti / "label_2",
        ),
    }  # fmt: skip
    print_header(
        "Model", "Factor", "Resize", "TVS, shipped", "TVS, this model's labels",
        "TVS, the other model's labels", "4 bits: resize", "4 bits: shipped",
    )  # fmt: skip
    for name in options.models:
        detector = detectors[name]
        (other_detector,) = (other for other in detectors.values() if other is not detector)
        for scale in (2, 2.5):
            variants = [
                f"bits=8,{RESIZE}",
                "bits=8",
                detector.train_scaler(),
                other_detector.train_scaler(),
                f"bits=4,{RESIZE}",
                "bits=4",
            ]
            cells = (detector.measure_map(f"{variant},scale={scale}") for variant in variants)
            print_row(f"`{name}`", scale, *cells)


if __name__ == "__main__":
    main()
