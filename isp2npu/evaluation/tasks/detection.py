"""A detector's mAP, and its agreement with the float model at common confidence thresholds."""

import os
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from typing import Any, override

import numpy as np

from isp2npu.data.box_labels import Annotation, read_annotations
from isp2npu.data.image_input import get_channel_axis
from isp2npu.data.images import read_image
from isp2npu.data.reader import SampleReader
from isp2npu.data.samples import Samples
from isp2npu.evaluation.detection.average_precision import compute_map
from isp2npu.evaluation.detection.boxes import MIN_SCORE, select_detections
from isp2npu.evaluation.detection.decoders import Candidates, Decoder, Size, sorted_rows
from isp2npu.evaluation.detection.thresholds import Matches, check_threshold, match_scores
from isp2npu.evaluation.results import DetectionScore
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.tasks.masks import THRESHOLDS
from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.support import plugins
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

MAX_MAP_DROP = 3.0
"""The default bound on the loss of mAP against labels, in points."""

_MAP_SAMPLING_ERROR = 35.0
"""The allowance in points for one labelled object. It shrinks with the square root of the count."""
_MIN_FLOAT_MAP = 1.0
"""A float mAP below this indicates wrong labels, decoder or preprocessing."""
_MIN_DETECTION_COUNT = 16
"""With fewer float detections, the evaluator requests more samples."""
_PSEUDO_LABEL_SCORE = 0.3
"""Without labels, the float model's detections above this score are the ground truth."""
_MIN_MATCHED_SCORE = THRESHOLDS[0] / 2
"""Detections below this score affect no count at any threshold, so they are not matched."""


def get_input_size(reader: SampleReader, feed: Feed) -> Size | None:
    """Return the height and width of the float model's first image input, if it has one."""
    for spec in reader.specs:
        if channel_axis := get_channel_axis(spec):
            height, width = np.delete(feed[spec.name].shape, (0, channel_axis)).tolist()
            return height, width
    return None


def find_decoder(
    requested: str | Decoder | None, outputs: Feed, size: Size | None
) -> Decoder | None:
    """Return the `requested` decoder, or else the first installed decoder that fits `outputs`.

    Args:
        requested: A decoder, its entry-point name, "FILE.py:FUNCTION", or None to detect the head.
        outputs: The float model's outputs for one sample.
        size: The height and width of the image input, or None if there is none.

    Raises:
        InputError: The `requested` decoder does not fit `outputs`.
    """
    if requested is None:
        return _detect_decoder(outputs, size)
    decoder: Decoder = (
        plugins.load_or_import("decoders", requested) if isinstance(requested, str) else requested
    )
    if size is None or decoder(outputs, size) is None:
        shapes = ", ".join(str(list(value.shape)) for value in outputs.values())
        raise InputError(f"The decoder '{decoder.__name__}' does not fit the outputs {shapes}.")
    return decoder


def _detect_decoder(outputs: Feed, size: Size | None) -> Decoder | None:
    if size is None or any(value.ndim < 3 or len(value) != 1 for value in outputs.values()):
        return None
    installed = (plugins.load_plugin("decoders", name) for name in plugins.list_names("decoders"))
    decoders = (sorted_rows, *installed)
    return next((decoder for decoder in decoders if decoder(outputs, size) is not None), None)


@dataclass
class _DetectionAccumulator:
    """One model's detections per image, with their scores and those of their counterparts."""

    detections: list[Array] = field(default_factory=list)
    score_pairs: list[Array] = field(default_factory=list)

    def add(self, candidates: Candidates, other_candidates: Candidates, min_score: float) -> None:
        """Apply NMS to `candidates`, and match the result in the other model's candidates."""
        rows = select_detections(*candidates, min_score)
        self.detections.append(rows)
        rows = rows[rows[:, 5] >= _MIN_MATCHED_SCORE]
        self.score_pairs.append(np.stack([rows[:, 5], match_scores(rows, other_candidates)]))

    def collect_matches(self) -> Matches:
        return Matches(*np.hstack(self.score_pairs))


class DetectionEvaluator(Evaluator):
    """Evaluates a detector whose head `decoder` decodes."""

    def __init__(
        self,
        decoder: Decoder,
        reader: SampleReader,
        samples: Samples,
        labels: Any,
        computes_map: bool,
    ):
        """Create an evaluator without samples.

        Args:
            decoder: Converts the outputs to candidate boxes and scores.
            reader: The reader of the samples, whose resizing also applies to the labels.
            samples: The samples, in the order in which they are added.
            labels: None, a path to box labels, or for each sample rows of class, left, top, right
                and bottom in the pixels of the float model's input.
            computes_map: Whether to compute mAP in addition to the counts at each threshold.
        """
        self._decoder, self._reader, self._samples, self._labels = decoder, reader, samples, labels
        self._computes_map = computes_map
        self._annotations: list[Annotation] = []
        self._ground_truth: list[Array] = []
        self._expected, self._actual = _DetectionAccumulator(), _DetectionAccumulator()
        self._float_detection_count = 0

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        size = self._get_size(feed)
        float_candidates = self._decode_outputs(expected, size)
        compiled_candidates = self._decode_outputs(actual, size)
        min_score = MIN_SCORE if self._computes_map else _MIN_MATCHED_SCORE
        self._expected.add(float_candidates, compiled_candidates, min_score)
        self._actual.add(compiled_candidates, float_candidates, min_score)
        float_rows = self._expected.detections[-1]
        self._float_detection_count += int((float_rows[:, 5] >= THRESHOLDS[0]).sum())
        if self._labels is None:
            # The last column changes from the score to a crowd flag of 0.
            ground_truth = float_rows[float_rows[:, 5] > _PSEUDO_LABEL_SCORE] * (1, 1, 1, 1, 1, 0)
        else:
            class_count = float_candidates[1].shape[1]
            ground_truth = self._load_labels(len(self._ground_truth), size, class_count)
        self._ground_truth.append(ground_truth)

    @property
    @override
    def needs_samples(self) -> bool:
        return self._float_detection_count < _MIN_DETECTION_COUNT

    @override
    def is_informative(self, feed: Feed, expected: Feed) -> bool:
        _, scores = self._decode_outputs(expected, self._get_size(feed))
        return bool((scores >= THRESHOLDS[0]).any())

    @property
    @override
    def is_active(self) -> bool:
        return self._float_detection_count > 0

    @override
    def finish(self, verdict: BoundChecker) -> None:
        expected, actual = self._expected.collect_matches(), self._actual.collect_matches()
        for threshold in THRESHOLDS:
            check_threshold(verdict, threshold, expected, actual)
        if self._computes_map:
            self._check_map(verdict)

    def _check_map(self, verdict: BoundChecker) -> None:
        ground_truth = self._ground_truth
        object_count = sum(int((rows[:, 5] == 0).sum()) for rows in ground_truth)
        if not object_count:
            message = "The samples contain no object, so mAP is undefined."
            if self._labels is None and verdict.bounds.max_map_drop is None:
                verdict.result.warnings.append(message)
            else:
                verdict.fail_unmeasured(message)
            return
        compiled_maps = compute_map(ground_truth, self._actual.detections)
        score = verdict.result.detection = DetectionScore(self._decoder.__name__, *compiled_maps)
        if self._labels is None:
            verdict.check_bound("max_map_drop", "Detections", "mAP drop", 100 - score.map)
            return
        score.float_map, score.float_map50 = compute_map(ground_truth, self._expected.detections)
        drop, allowance = score.float_map - score.map, _MAP_SAMPLING_ERROR / sqrt(object_count)
        verdict.check_bound("max_map_drop", "Detections", "mAP drop", drop, MAX_MAP_DROP, allowance)
        if score.float_map < _MIN_FLOAT_MAP:
            verdict.fail_unmeasured(
                f"The float model's mAP is {score.float_map:.1f}, so the mAP drop is meaningless. "
                "Check --labels, --decoder, --mean, --std and --bgr."
            )

    def _get_size(self, feed: Feed) -> Size:
        size = get_input_size(self._reader, feed)
        assert size is not None, "A decoder is only selected for a model with an image input."
        return size

    def _decode_outputs(self, outputs: Feed, size: Size) -> Candidates:
        """Return no candidates if the outputs are too inaccurate for the decoder to accept."""
        return self._decoder(outputs, size) or (np.zeros((0, 4)), np.zeros((0, 1)))

    def _load_labels(self, index: int, size: Size, class_count: int) -> Array:
        """Return the ground truth of the sample at `index`, in the format of `compute_map`."""
        if not isinstance(self._labels, str | os.PathLike):
            if len(self._labels) != len(self._samples):
                raise InputError(
                    f"The labels must hold boxes for each of {len(self._samples)} samples."
                )
            return np.pad(np.reshape(self._labels[index], (-1, 5)), ((0, 0), (0, 1)))
        if not self._samples.are_images:
            raise InputError("Box labels in files need images as --data, to match by name.")
        names = self._samples.names
        if not self._annotations:
            self._annotations = read_annotations(Path(self._labels), names, class_count)
        return map_boxes_to_input(self._annotations[index], Path(names[index]), self._reader, size)


def map_boxes_to_input(
    annotation: Annotation, image_path: Path, reader: SampleReader, size: Size
) -> Array:
    """Apply the resizing and cropping of an image to its boxes.

    Args:
        annotation: The boxes, in the coordinates of the image file.
        image_path: The image file.
        reader: The reader that fits the image to the model's input.
        size: The height and width of the float model's input.

    Returns:
        The rows of `annotation` in the pixels of that input, without the boxes outside it.
    """
    spec = next(spec for spec in reader.specs if get_channel_axis(spec))
    height, width = read_image(image_path).shape[:2]
    resized_size, canvas_size = np.array(
        reader.get_image_input(spec).compute_sizes(height, width, reader.preprocessing.resize)
    )
    scale = resized_size if annotation.is_normalized else resized_size / np.array([height, width])
    crop_offset = (resized_size - canvas_size).clip(0) // 2
    rows = annotation.rows.copy()
    corners = rows[:, 1:5].reshape(-1, 2, 2)[..., ::-1] * scale - crop_offset
    rows[:, 1:5] = (corners.clip(0, canvas_size) * size / canvas_size)[..., ::-1].reshape(-1, 4)
    return rows[(rows[:, 3:5] > rows[:, 1:3]).all(1)]
