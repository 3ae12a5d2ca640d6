"""Selection and batching of the calibration samples, within the quantizer's memory limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod

from isp2npu.config.profile import Target
from isp2npu.graph import batching
from isp2npu.support.typing import Feed, Shape

_MAX_TENSOR_BYTES = 450_000_000
"""The size of the largest quantized tensor over all samples.

Layer-wise quantization holds a few such tensors at once. A higher limit keeps more samples of a
large model, and raises peak memory.
"""
_MIN_SAMPLE_COUNT = 2
"""Kept even above `_MAX_TENSOR_BYTES`: one sample shows no variation between samples."""
_MAX_BATCH_ELEMENTS = 4_000_000
"""The size of the largest tensor of a forward batch. Higher trades memory for less overhead."""
_MAX_GRADIENT_ELEMENTS = 25_000_000
"""The size of all tensors of a gradient batch, which the backward pass needs at once.

A model that exceeds it with one sample gets proportionally fewer gradient samples: each has many
positions to average over. Higher trades memory and time for less noisy sensitivities.
"""
_MAX_BATCH_SIZE = 16
"""Higher lowers the overhead for small models, but leaves fewer batches to run in parallel."""


@dataclass(frozen=True)
class SampleBatches:
    """The calibration samples, concatenated into batches in their original order.

    Attributes:
        feeds: The batches of the forward pass.
        sizes: The number of samples in each of `feeds`.
        gradient_sample_count: The maximum number of samples on which gradients are computed.
        gradient_batch_size: The maximum number of samples in one backward pass.
    """

    feeds: list[Feed]
    sizes: list[int]
    gradient_sample_count: int
    gradient_batch_size: int

    @property
    def sample_count(self) -> int:
        """The number of samples in all batches."""
        return sum(self.sizes)


def select_calibration_samples(
    samples: Sequence[Feed], shapes: Mapping[str, Shape], target: Target
) -> list[Feed]:
    """Return as many leading `samples` as layer-wise quantization can hold in memory.

    Args:
        samples: The available calibration samples. The sequence is not modified.
        shapes: The shape of each tensor for one sample.
        target: The profile, whose largest activation bit width sets the size of an element.
    """
    max_elements = _MAX_TENSOR_BYTES * 8 // target.activations.max_bits
    max_count = max(max_elements // max(_count_elements(shapes)), _MIN_SAMPLE_COUNT)
    return list(samples[:max_count])


def pack_samples_in_place(
    samples: list[Feed], shapes: Mapping[str, Shape], max_gradient_samples: int, can_stack: bool
) -> SampleBatches:
    """Concatenate `samples` into batches, and make each sample a view of its batch.

    The length, order and values of `samples` do not change. Only the storage is replaced, one
    batch at a time, so that the calibration set is never in memory twice.

    Args:
        samples: The calibration samples.
        shapes: The shape of each tensor for one sample.
        max_gradient_samples: The number of gradient samples for a small model.
        can_stack: Whether the model accepts several samples along its first axis.
    """
    element_counts = _count_elements(shapes)
    total_elements, max_batch_size = sum(element_counts), _MAX_BATCH_SIZE if can_stack else 1
    gradient_count = ceil(max_gradient_samples * min(_MAX_GRADIENT_ELEMENTS / total_elements, 1))
    gradient_batch_size = min(max(_MAX_GRADIENT_ELEMENTS // total_elements, 1), max_batch_size)
    forward_batch_size = min(max(_MAX_BATCH_ELEMENTS // max(element_counts), 1), max_batch_size)

    sizes = [
        *map(len, batching.group_by_shape(samples[:gradient_count], gradient_batch_size)),
        *map(len, batching.group_by_shape(samples[gradient_count:], forward_batch_size)),
    ]
    feeds, start = [], 0
    for size in sizes:
        feeds.append(batching.concatenate_feeds(samples[start : start + size]))
        samples[start : start + size] = batching.split_feed(feeds[-1], size)
        start += size
    return SampleBatches(feeds, sizes, gradient_count, gradient_batch_size)


def _count_elements(shapes: Mapping[str, Shape]) -> list[int]:
    """Return the element count of each tensor, with 1 for an empty one."""
    return [max(prod(shape), 1) for shape in shapes.values()]
