"""Distillation losses: the distance of a student's tensors from its teacher's."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.graph import edit
from isp2npu_models.training.trainable_graph import list_weighted_nodes

Tensors = Mapping[str, Tensor]

_FEATURE_MAP_COUNT = 6
"""Feature maps in the loss. More constrain the student better, but use more memory."""
_KL_WEIGHT = 0.2
"""The weight of the KL divergence. Higher favours the top classes over the other logits."""


def select_feature_maps(graph: gs.Graph, count: int = _FEATURE_MAP_COUNT) -> list[str]:
    """Return up to `count` inputs of weighted layers, evenly spaced over the last 75% of them."""
    names = list({node.inputs[0].name: None for node in list_weighted_nodes(graph)[1:]})
    names = [name for name in names if name not in {tensor.name for tensor in graph.inputs}]
    positions = np.linspace((len(names) - 1) / 4, len(names) - 1, min(count, len(names)))
    return list(dict.fromkeys(names[round(position)] for position in positions))


def list_float_outputs(graph: gs.Graph) -> list[str]:
    """Return the names of the float32 outputs of `graph`."""
    return [tensor.name for tensor in graph.outputs if edit.is_float(tensor)]


def compute_normalized_error(
    actual: Tensors, expected: Tensors, names: list[str], power: int = 2
) -> Tensor:
    """Return the error relative to the teacher's standard deviation, averaged over `names`.

    Args:
        actual: The student's tensors.
        expected: The teacher's tensors.
        names: The tensors to compare. Those whose shapes differ are skipped.
        power: 2 for the mean squared error, 1 for the mean absolute error.
    """
    terms = [torch.zeros(())]
    for name in names:
        student, teacher = actual[name].float(), expected[name].float()
        if student.shape == teacher.shape and teacher.numel() > 1:
            error = (student - teacher).square() if power == 2 else (student - teacher).abs()
            terms.append(error.mean() / (teacher.std() ** power + 1e-12))
    return sum(terms[1:], terms[0]) / max(len(terms) - 1, 1)


def compute_kl_divergence(actual: Tensors, expected: Tensors, names: list[str]) -> Tensor:
    """Return the KL divergence, summed over those of `names` that are [sample, class] logits."""
    total = torch.zeros(())
    for name in names:
        student, teacher = actual[name].float(), expected[name].float()
        if student.ndim == 2 and student.shape == teacher.shape and teacher.min() < 0:
            student, teacher = student.log_softmax(1), teacher.log_softmax(1)
            total = total + (teacher.exp() * (teacher - student)).sum(1).mean()
    return total


def compute_distillation_loss(
    actual: Tensors, expected: Tensors, outputs: list[str], features: list[str]
) -> Tensor:
    """Return the normalized errors of `outputs` and `features`, plus a KL term for logits.

    A loss on the outputs alone overfits a few hundred images. Feature maps give far more targets
    per image.
    """
    squared_error = compute_normalized_error(actual, expected, outputs) + compute_normalized_error(
        actual, expected, features
    )
    return squared_error + _KL_WEIGHT * compute_kl_divergence(actual, expected, outputs)
