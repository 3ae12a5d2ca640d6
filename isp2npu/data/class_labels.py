"""Class labels: directories named by class, a text or CSV file, or an array."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from isp2npu.data.label_tables import UNLABELLED as UNLABELLED
from isp2npu.data.label_tables import read_label_table
from isp2npu.data.samples import Samples
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Array, StrPath

type Labels = StrPath | Sequence[int] | Array


def read_class_labels(labels: Labels, samples: Samples, class_count: int) -> Array:
    """Return the 0-based class of each sample, or `UNLABELLED`.

    Args:
        labels: A directory of class directories, a text or CSV file, or one class per sample in a
            .npy file or a sequence.
        samples: The samples to label.
        class_count: The number of classes that the model has.

    Raises:
        InputError: The labels are unreadable, ambiguous or out of range, or match no sample.
    """
    if not isinstance(labels, str | os.PathLike):
        classes = _convert_label_array(np.asarray(labels), len(samples), "The labels")
    elif Path(labels).is_dir():
        classes = _read_class_directories(Path(labels), samples.names, class_count)
    elif Path(labels).suffix.lower() == ".npy":
        try:
            values = np.load(labels, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"Cannot read {labels}: {get_first_line(error)}") from error
        classes = _convert_label_array(values, len(samples), str(labels))
    else:
        classes = read_label_table(Path(labels), samples.names)
    if (classes == UNLABELLED).all():
        raise InputError(f"The labels match no sample; the first is called {samples.names[0]}.")
    if classes.max() >= class_count or classes.min() < UNLABELLED:
        is_one_based = classes.max() == class_count and 0 not in classes
        hint = " They look 1-based: subtract 1." if is_one_based else ""
        raise InputError(
            f"The labels range from {classes.min()} to {classes.max()}, but the model's classes "
            f"are 0 to {class_count - 1}.{hint}"
        )
    return classes


def _convert_label_array(values: Array, sample_count: int, source: str) -> Array:
    if values.dtype.kind not in "iuf" or values.size != sample_count or (values % 1).any():
        raise InputError(f"{source} must hold one integer for each of {sample_count} samples.")
    return values.reshape(-1).astype(np.int64)


def _read_class_directories(root: Path, sample_names: Sequence[str], class_count: int) -> Array:
    """Label each sample by the subdirectory of `root` that contains it, like `ImageFolder`."""
    directories = sorted(
        path.name for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")
    )
    if all(name.isdecimal() for name in directories):
        class_indices = {name: int(name) for name in directories}
    elif len(directories) == class_count:
        class_indices = {name: index for index, name in enumerate(directories)}
    else:
        raise InputError(
            f"{root} has {len(directories)} class directories and the model {class_count} classes, "
            "so their order does not give their indices. Name each directory by its 0-based class."
        )
    root = root.absolute()
    paths = [Path(name).absolute() for name in sample_names]
    sample_directories = [
        path.relative_to(root).parts[0] if path.is_relative_to(root) else "" for path in paths
    ]
    return np.array([class_indices.get(name, UNLABELLED) for name in sample_directories])
