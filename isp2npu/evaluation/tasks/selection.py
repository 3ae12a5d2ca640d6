"""Selects the evaluators of a model, from its graph and its outputs for one sample."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isp2npu.data.depth_dataset import match_files_by_stem
from isp2npu.data.reader import SampleReader
from isp2npu.data.samples import Samples
from isp2npu.data.sensor import Offer
from isp2npu.evaluation.detection.decoders import Decoder
from isp2npu.evaluation.metrics import count_classes
from isp2npu.evaluation.quantities import Quantity, QuantityType
from isp2npu.evaluation.tasks import tensors
from isp2npu.evaluation.tasks.class_maps import ClassMapEvaluator, find_class_axis
from isp2npu.evaluation.tasks.classification import ClassificationEvaluator, get_batch_size
from isp2npu.evaluation.tasks.depth import DepthEvaluator, find_depth_input, is_map
from isp2npu.evaluation.tasks.detection import DetectionEvaluator, find_decoder, get_input_size
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.tasks.masks import MaskEvaluator
from isp2npu.evaluation.tasks.tensors import TensorEvaluator
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

_LOGIT_STD_RANGE = (0.5, 10.0)
"""KL is sensitive to errors in a row whose standard deviation is in this range. Other rows are
embeddings or coordinates, and get the stricter SNR bound of a tensor."""


def choose_evaluators(
    quantities: Sequence[Quantity],
    feed: Feed,
    outputs: Feed,
    compiled: CompiledModel,
    reader: SampleReader,
    samples: Samples,
    offers: Sequence[Offer],
    labels: Any = None,
    decoder: str | Decoder | None = None,
    computes_map: bool = True,
) -> list[Evaluator]:
    """Return the task's evaluator, followed by one for each of `quantities`.

    Args:
        quantities: The quantities of the outputs.
        feed: The float model's inputs for one sample.
        outputs: The float model's outputs for `feed`.
        compiled: The compiled model.
        reader: The reader of `samples`.
        samples: The samples that will be evaluated.
        offers: A description of each input of the float model.
        labels: Class labels, box labels or ground-truth depth, as for `verify`.
        decoder: The decoder of a detection head, as for `verify`.
        computes_map: False if the samples are too few for an mAP.
    """
    if head_decoder := find_decoder(decoder, outputs, get_input_size(reader, feed)):
        detector = DetectionEvaluator(head_decoder, reader, samples, labels, computes_map)
        return [detector, *map(_create_detector_evaluator, quantities)]
    depth_evaluator = _create_depth_evaluator(outputs, compiled, reader, samples, offers, labels)
    evaluators: list[Evaluator] = []
    classifier_outputs = []
    for quantity in quantities:
        values = quantity.extract(outputs)
        if depth_evaluator and quantity.output in depth_evaluator.sensor_outputs:
            evaluators.append(TensorEvaluator(quantity, tensors.MIN_SNR_FLOOR))
        elif not depth_evaluator and _is_classifier(quantity, values, get_batch_size(feed)):
            classifier_outputs.append(quantity.output)
            if find_class_axis(values) is None:
                evaluators.append(_create_logit_evaluator(quantity, values))
        else:
            evaluators += _create_quantity_evaluators(quantity, values)
    anchor_outputs = {
        quantity.output
        for quantity in quantities
        if quantity.value_type is QuantityType.PROBABILITY and outputs[quantity.output].ndim == 3
    }.difference(classifier_outputs)
    return [
        depth_evaluator
        or ClassificationEvaluator(samples, labels, classifier_outputs, anchor_outputs),
        *evaluators,
    ]


def _is_classifier(quantity: Quantity, values: Array, batch_size: int) -> bool:
    """Return whether `quantity` is an entire output with one row of logits or of a Softmax."""
    if quantity.span or quantity.is_selection or not count_classes(values, batch_size):
        return False
    return quantity.value_type is QuantityType.TENSOR or find_class_axis(values) is not None


def _is_image(values: Array) -> bool:
    """Return whether `values` has a height, a width, and 1 or 3 channels in NCHW or NHWC."""
    return values.ndim == 4 and min(values.shape[1], values.shape[3]) in (1, 3)


def _create_logit_evaluator(quantity: Quantity, values: Array) -> Evaluator:
    is_logits = _LOGIT_STD_RANGE[0] <= values.std() <= _LOGIT_STD_RANGE[1]
    return TensorEvaluator(quantity, tensors.MIN_LOGIT_SNR if is_logits else tensors.MIN_SNR)


def _create_detector_evaluator(quantity: Quantity) -> Evaluator:
    """Scores and selected rows are evaluated as detections, so their SNR is only reported."""
    is_bounded = quantity.value_type is QuantityType.TENSOR and not quantity.is_selection
    return TensorEvaluator(quantity, tensors.MIN_SNR if is_bounded else None)


def _create_quantity_evaluators(quantity: Quantity, values: Array) -> list[Evaluator]:
    if quantity.value_type is QuantityType.INDEX:
        return [ClassMapEvaluator(quantity)]
    if quantity.value_type is QuantityType.TENSOR:
        if quantity.is_selection:
            return [TensorEvaluator(quantity, tensors.MIN_SNR_FLOOR)]
        is_image = quantity.span is None and _is_image(values)
        return [TensorEvaluator(quantity, tensors.MIN_IMAGE_SNR if is_image else tensors.MIN_SNR)]
    if (class_axis := find_class_axis(values)) is None:
        return [MaskEvaluator(quantity)]
    snr_evaluator = TensorEvaluator(quantity, tensors.MIN_SNR)
    return [ClassMapEvaluator(quantity, class_axis), snr_evaluator]


def _create_depth_evaluator(
    outputs: Feed,
    compiled: CompiledModel,
    reader: SampleReader,
    samples: Samples,
    offers: Sequence[Offer],
    labels: Any,
) -> DepthEvaluator | None:
    units, depth_input = compiled.metadata.depth_outputs, find_depth_input(reader, offers)
    map_outputs = [name for name, value in outputs.items() if is_map(value.shape)]
    if depth_input and map_outputs and not units and not compiled.metadata.sensors:
        units = {map_outputs[0]: (depth_input.std, depth_input.mean)}
    if not units:
        return None
    if labels is not None and not (samples.are_images and isinstance(labels, str | os.PathLike)):
        raise InputError(
            "For a depth model, --labels must be a directory of ground-truth files, matched by "
            "name with the files of --data."
        )
    ground_truth_paths = (
        None
        if labels is None
        else match_files_by_stem(list(map(Path, samples.names)), Path(labels))
    )
    return DepthEvaluator(units, depth_input, reader, ground_truth_paths, outputs)
