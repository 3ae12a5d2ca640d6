"""The split of a dataset into a training set and a validation set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DataSplit[Item]:
    """The two sets, each in the order of the input.

    Attributes:
        training: The items to train or calibrate on.
        validation: The items to evaluate on. They are not in `training`, unless the input has only
            one item, which is then in both.
    """

    training: list[Item]
    validation: list[Item]


def shuffle_indices(count: int, seed: int) -> list[int]:
    """Return a permutation of `range(count)` that depends only on the arguments."""
    return np.random.default_rng(seed).permutation(count).tolist()


def split_dataset[Item](
    items: Sequence[Item], *, validation_divisor: int, max_validation_count: int
) -> DataSplit[Item]:
    """Take the first items as the validation set, and the rest as the training set.

    Args:
        items: Samples or their indices. For a random split, pass the result of `shuffle_indices`.
        validation_divisor: The validation set has `len(items) // validation_divisor` items, and at
            least one.
        max_validation_count: The maximum size of the validation set, which bounds the time that
            one evaluation takes.
    """
    validation_count = min(max(len(items) // validation_divisor, 1), max_validation_count)
    return DataSplit(
        training=list(items[validation_count:] or items), validation=list(items[:validation_count])
    )
