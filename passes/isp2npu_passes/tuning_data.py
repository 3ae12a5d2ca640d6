"""Batches of calibration samples, and the step count, for passes that fine-tune by gradient."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.config.effort import EFFORT_BUDGETS
from isp2npu.data.splitting import shuffle_indices, split_dataset
from isp2npu.evaluation.cost import count_macs
from isp2npu.executor import Executor, to_tensor
from isp2npu.graph import batching, edit, op_traits
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed
from isp2npu_models.training.augmentation import apply_cutmix, crop_randomly

_MACS_PER_VALUE = 150
"""Storing and reloading one activation value takes about as long as this many MACs."""
_CROP_SIDE = 96
"""The side of training crops. Smaller allows more steps, but shows less context."""
_MACS_PER_STEP = 2.4e10
"""The forward MACs of one batch. Larger gives less noisy gradients, but fewer steps."""
_MAX_BATCH_SIZE = 8
_MAX_VALIDATION_COUNT = 24
_LOCAL_OPS = op_traits.ELEMENTWISE_OPS | op_traits.POOL_OPS | {
    "Concat", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "Gather", "Pad", "Resize",
    "Shape", "Slice", "SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze", op_traits.RECURRENCE,
}  # fmt: skip
"""Operators with a bounded receptive field. A graph of only these can train on crops."""


class TuningBatches:
    """Splits calibration samples into a validation set and augmented training batches.

    Attributes:
        size: The batch size.
        steps: The number of steps that `--effort` allows. It follows from the graph's MACs, so
            results do not depend on the machine's speed.
        validation_set: The validation samples, in batches.
    """

    def __init__(self, graph: gs.Graph, context: Context, samples: Sequence[Feed] | None = None):
        """Split `samples`, by default the context's. They are cropped if `graph` allows it."""
        samples = context.samples if samples is None else samples
        split = split_dataset(
            shuffle_indices(len(samples), context.recipe.seed),
            validation_divisor=8,
            max_validation_count=_MAX_VALIDATION_COUNT,
        )
        self._device = context.recipe.device
        self._crop_side: int | None = _CROP_SIDE
        if not all(
            edit.get_op_type(node) in _LOCAL_OPS for node in graph.nodes
        ) or not _accepts_size(graph, self._crop_sample(samples[0], np.random.default_rng(0))):
            self._crop_side = None
        self._training_set = [samples[index] for index in split.training]
        example = self._crop_sample(samples[0], np.random.default_rng(0))
        shapes = infer_concrete_shapes(
            graph, {name: value.shape for name, value in example.items()}
        )
        sample_cost = sum(
            count_macs(node, shapes) + _MACS_PER_VALUE * prod(shapes.get(node.outputs[0].name, ()))
            for node in graph.nodes
        )
        self.size = int(np.clip(_MACS_PER_STEP // max(sample_cost, 1), 1, _MAX_BATCH_SIZE))
        budget = EFFORT_BUDGETS[context.recipe.effort]
        self.steps = min(
            int(budget.tuning_macs / max(sample_cost, 1) / self.size), budget.max_tuning_steps
        )
        self.validation_set = self._stack_batches([samples[n] for n in sorted(split.validation)])

    def get_unaugmented(self, max_count: int) -> list[dict[str, Tensor]]:
        """Return up to `max_count` training samples in batches, without augmentation."""
        return self._stack_batches(self._training_set[:max_count])

    def draw_batch(self, random: np.random.Generator) -> dict[str, Tensor]:
        """Return a batch of random training samples, with crops, flips and CutMix."""
        index_pairs = random.integers(len(self._training_set), size=(self.size, 2))
        pairs = (
            [self._crop_sample(self._training_set[n], random) for n in pair] for pair in index_pairs
        )
        feeds = [apply_cutmix(first, second, random) for first, second in pairs]
        return self._stack_batches(feeds)[0]

    def compute_validation_loss(self, loss: Callable[[dict[str, Tensor]], Tensor]) -> float:
        """Return the mean of `loss` over the validation batches."""
        return float(np.mean([loss(feed).item() for feed in self.validation_set]))

    def _stack_batches(self, feeds: Sequence[Feed]) -> list[dict[str, Tensor]]:
        batches = (
            batching.concatenate_feeds(group)
            if all(x.ndim for x in group[0].values())
            else group[0]
            for group in batching.group_by_shape(feeds, self.size)
        )
        return [{name: to_tensor(x, self._device) for name, x in feed.items()} for feed in batches]

    def _crop_sample(self, feed: Feed, random: np.random.Generator) -> Feed:
        return feed if self._crop_side is None else crop_randomly(feed, self._crop_side, random)


def _accepts_size(graph: gs.Graph, feed: Feed) -> bool:
    """Return whether `graph` runs on `feed`, and has no constant that depends on the size."""
    try:
        with torch.no_grad():
            Executor(graph)(feed)
    except RuntimeError, InputError, IndexError:
        return False
    return not any(
        edit.get_constant_input(n, 3) is not None for n in graph.nodes if n.op == "Resize"
    )
