"""Lazily loaded datasets of feeds, and functions that combine them."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from isp2npu.support import threads
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed


@dataclass(frozen=True)
class Samples:
    """A dataset that loads each feed on demand, so that its size does not affect memory use.

    Attributes:
        names: For each sample, a result of `build_sample_names`, or its index if it is in memory.
        load: Returns the feed at an index. Iteration calls it on several threads.
        are_images: Whether the samples come from images rather than from arrays.
        files: Every file that is read, list files included. No output may overwrite one.
    """

    names: Sequence[str]
    load: Callable[[int], Feed]
    are_images: bool = False
    files: tuple[Path, ...] = ()

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.names)

    def __iter__(self) -> Iterator[Feed]:
        """Yield the feeds in order, loading them in parallel."""
        return threads.map_parallel(self.load, range(len(self)))

    def select(self, indices: Sequence[int]) -> Samples:
        """Return the subset at `indices`, in that order."""
        names = [self.names[index] for index in indices]
        return replace(self, names=names, load=lambda index: self.load(indices[index]))

    def map_feeds(self, transform: Callable[[Feed], Feed]) -> Samples:
        """Return a dataset that applies `transform` to each feed as it is loaded."""
        return replace(self, load=lambda index: transform(self.load(index)))


def build_sample_names(path: Path, sample_count: int) -> list[str]:
    """Return `path` for a file of one sample, and else `STEM#INDEX.SUFFIX` for each sample."""
    if sample_count == 1:
        return [str(path)]
    return [str(path.with_stem(f"{path.stem}#{index}")) for index in range(sample_count)]


def normalize_name(name: str) -> str:
    """Return the key by which file names match, whatever their case and Unicode normal form."""
    return unicodedata.normalize("NFC", name).casefold()


def is_in_memory(sample_name: str) -> bool:
    """Return whether `sample_name` is an index rather than a path."""
    return sample_name.isdecimal()


def concatenate_datasets(datasets: list[Samples]) -> Samples:
    """Return the samples of all `datasets` in sequence. In-memory samples are renumbered."""
    locations = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    names = [dataset.names[index] for dataset, index in locations]
    names = [str(index) if is_in_memory(name) else name for index, name in enumerate(names)]

    def load_feed(index: int) -> Feed:
        dataset, local_index = locations[index]
        return dataset.load(local_index)

    return _combine_datasets(datasets, names, load_feed)


def zip_datasets(datasets: list[Samples], by_name: bool = False) -> Samples:
    """Merge one dataset per model input into a dataset of complete feeds.

    Samples are paired by file stem if each one of the first dataset has a unique match, and
    otherwise by position.

    Args:
        datasets: The datasets. The first gives the result its order and its names.
        by_name: Whether an image without a match is an error.

    Raises:
        InputError: The datasets differ in length, or `by_name` is set and an image has no match.
    """
    first = datasets[0]
    aligned = [first, *(_align_by_stem(first, dataset, by_name) for dataset in datasets[1:])]
    if len({len(dataset) for dataset in aligned}) > 1:
        counts = " and ".join(str(len(dataset)) for dataset in aligned)
        raise InputError(f"The inputs have different numbers of samples: {counts}.")

    def load_feed(index: int) -> Feed:
        return {name: values for dataset in aligned for name, values in dataset.load(index).items()}

    return _combine_datasets(aligned, first.names, load_feed)


def _align_by_stem(reference: Samples, dataset: Samples, is_required: bool) -> Samples:
    """Return `dataset` in the order of the stems of `reference`, or unchanged if that fails."""
    reference_stems = [normalize_name(Path(name).stem) for name in reference.names]
    indices = {normalize_name(Path(name).stem): index for index, name in enumerate(dataset.names)}
    has_duplicates = len(indices) < len(dataset)
    if is_in_memory(reference.names[0]) or is_in_memory(dataset.names[0]) or has_duplicates:
        return dataset
    unmatched_names = [
        name
        for name, stem in zip(reference.names, reference_stems, strict=True)
        if stem not in indices
    ]
    if not unmatched_names:
        return dataset.select([indices[stem] for stem in reference_stems])
    if is_required and reference.are_images and dataset.are_images:
        raise InputError(
            f"{unmatched_names[0]} has no file of the same name beside {dataset.names[0]}."
        )
    return dataset


def _combine_datasets(
    datasets: list[Samples], names: Sequence[str], load_feed: Callable[[int], Feed]
) -> Samples:
    files = tuple(dict.fromkeys(path for dataset in datasets for path in dataset.files))
    return Samples(names, load_feed, any(dataset.are_images for dataset in datasets), files)
