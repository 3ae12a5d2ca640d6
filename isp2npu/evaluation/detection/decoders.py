"""Decoders for common detection heads.

A decoder takes one sample's outputs, by name and with a batch size of 1, and the height and width
of the float model's input. It returns boxes [n, 4] as left, top, right, bottom in that input's
pixels, and scores [n, classes]. It returns None if the outputs come from another type of head.

A decoder is named after its head, because results report the function's name.
"""

from collections.abc import Callable

import numpy as np

from isp2npu.support.typing import Array, Feed

type Size = tuple[int, int]
type Candidates = tuple[Array, Array]
type Decoder = Callable[[Feed, Size], Candidates | None]

_STRIDES = (8, 16, 32)
_PROBABILITY_TOLERANCE = 0.05
"""The error that quantization may add to a probability, or to a sum of them. A larger tolerance
recognizes noisier models, and confuses more heads."""
_MAX_CLASS_COUNT = 4096
_MAX_LOG_SIZE = 20
"""Keeps the exponential of a box's log size finite."""


def yolox(outputs: Feed, size: Size) -> Candidates | None:
    """Decode rows of dx, dy, log w, log h, objectness and scores, for the cells of three grids."""
    rows, (cells, strides) = _get_single_output(outputs, 3), _build_grid(size)
    if rows is None or len(rows) != len(cells) or rows.shape[1] < 6 or _are_pixels(rows, size):
        return None
    if not _are_probabilities(rows[:, 4:]):
        return None
    centres = (rows[:, :2] + cells) * strides
    box_sizes = np.exp(rows[:, 2:4].clip(max=_MAX_LOG_SIZE)) * strides
    return _convert_to_corners(centres, box_sizes), rows[:, 4:5] * rows[:, 5:]


def yolov5(outputs: Feed, size: Size) -> Candidates | None:
    """Decode rows of centre and size in pixels, objectness and scores.

    This also fits YOLOv6, YOLOv7 and a YOLOX that decodes its boxes in the graph.
    """
    rows, cell_count = _get_single_output(outputs, 3), _count_cells(size)
    if rows is None or len(rows) not in (cell_count, 3 * cell_count) or rows.shape[1] < 6:
        return None
    if not (_are_pixels(rows, size) and _are_probabilities(rows[:, 4:])):
        return None
    return _convert_to_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:]


def yolov8(outputs: Feed, size: Size) -> Candidates | None:
    """Decode columns of centre and size in pixels, and scores."""
    columns = _get_single_output(outputs, 3)
    if columns is None or columns.shape[1] != _count_cells(size) or len(columns) < 5:
        return None
    rows = columns.T
    if not (_are_pixels(rows, size) and _are_probabilities(rows[:, 4:])):
        return None
    return _convert_to_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:]


def sorted_rows(outputs: Feed, size: Size) -> Candidates | None:
    """Decode rows of corners in pixels, score and class, sorted by score (YOLOv10 and YOLO26)."""
    rows = _get_single_output(outputs, 3)
    if rows is None or rows.shape[1] != 6 or not len(rows):
        return None
    boxes, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5]
    is_sorted = _are_probabilities(scores) and (np.diff(scores) <= 0).all()
    is_class = (classes == classes.round()) & (classes >= 0) & (classes < _MAX_CLASS_COUNT)
    if not (is_sorted and is_class.all() and _are_corners(boxes, min_fraction=0.9)):
        return None
    return boxes, (classes[:, None] == np.arange(classes.max() + 1)) * scores[:, None]


def nanodet(outputs: Feed, size: Size) -> Candidates | None:
    """Decode, for each stride, scores and a distribution over the distance to each box edge."""
    cells, strides = _build_grid(size)
    levels = [
        [value[0] for value in outputs.values() if value.ndim == 3 and value.shape[1] == cell_count]
        for cell_count in (_count_cells(size, (stride,)) for stride in _STRIDES)
    ]
    if len(outputs) != 6 or any(len(level) != 2 for level in levels):
        return None
    # Scores are probabilities, so their minimum is above that of the distance logits.
    sorted_levels = (sorted(level, key=lambda value: -value.min()) for level in levels)
    scores, logits = zip(*sorted_levels, strict=True)
    if len({value.shape[1] for value in logits}) > 1 or logits[0].shape[1] % 4:
        return None
    bins = np.concatenate(logits).reshape(len(cells), 4, -1)
    weights = np.exp(bins - bins.max(2, keepdims=True))
    distances = weights @ np.arange(bins.shape[2]) / weights.sum(2)
    centres = np.tile(cells + 0.5, 2)
    return (centres + distances * (-1, -1, 1, 1)) * strides, np.concatenate(scores)


def fastestdet(outputs: Feed, size: Size) -> Candidates | None:
    """Decode maps of objectness, dx, dy, w, h and class probabilities, on one grid."""
    maps = _get_single_output(outputs, 4)
    if maps is None or len(maps) < 6 or not _is_normalized(maps[5:], axis=0):
        return None
    # A Softmax over all channels belongs to a classifier or a segmentation model.
    if _are_probabilities(maps[1:5]) and _is_normalized(maps, axis=0):
        return None
    if not _are_probabilities(maps[0]):
        return None
    rows, (cells, _) = maps.reshape(len(maps), -1).T, _build_grid(maps.shape[1:], (1,))
    centres = (cells + np.tanh(rows[:, 1:3])) / maps.shape[:0:-1]
    box_sizes = (1 + np.tanh(rows[:, 3:5] / 2)) / 2  # A sigmoid that cannot overflow.
    boxes = _convert_to_corners(centres, box_sizes) * np.tile(size[::-1], 2)
    return boxes, rows[:, :1].clip(0) ** 0.6 * rows[:, 5:].clip(0) ** 0.4


def ssd(outputs: Feed, size: Size) -> Candidates | None:
    """Decode corners in 0..1, and probabilities whose first class is the background."""
    if len(outputs) != 2 or any(value.ndim != 3 for value in outputs.values()):
        return None
    first, second = (value[0] for value in outputs.values())
    for boxes, scores in ((first, second), (second, first)):
        is_match = boxes.shape == (len(scores), 4) and _is_normalized(scores, axis=1)
        if is_match and _are_corners(boxes, min_fraction=0.99):
            return boxes * np.tile(size[::-1], 2), scores[:, 1:]
    return None


def _build_grid(size: Size, strides: tuple[int, ...] = _STRIDES) -> tuple[Array, Array]:
    """Return the column and row [n, 2] and the stride [n, 1] of the cells of all pyramid levels."""
    grids = [
        np.indices([-(-length // stride) for length in size])[::-1].reshape(2, -1).T
        for stride in strides
    ]
    return np.concatenate(grids), np.repeat(strides, list(map(len, grids)))[:, None]


def _count_cells(size: Size, strides: tuple[int, ...] = _STRIDES) -> int:
    return len(_build_grid(size, strides)[0])


def _convert_to_corners(centres: Array, box_sizes: Array) -> Array:
    return np.hstack([centres - box_sizes / 2, centres + box_sizes / 2])


def _get_single_output(outputs: Feed, rank: int) -> Array | None:
    """Return the only output without its batch axis, or None if there is none of `rank`."""
    first, *others = outputs.values()
    return first[0] if not others and first.ndim == rank else None


def _are_pixels(rows: Array, size: Size) -> bool:
    """Return whether the first two columns are pixel coordinates rather than offsets in a cell."""
    return bool(rows[:, :2].max() > min(size) / 2)


def _are_probabilities(values: Array) -> bool:
    """Return whether `values` lie in 0..1, which logits, keypoints and distances do not."""
    return bool(np.abs(values - 0.5).max() <= 0.5 + _PROBABILITY_TOLERANCE)


def _is_normalized(values: Array, axis: int) -> bool:
    return bool(np.allclose(values.sum(axis), 1, atol=_PROBABILITY_TOLERANCE))


def _are_corners(boxes: Array, min_fraction: float) -> bool:
    """Return whether more than `min_fraction` of the widths and heights are non-negative."""
    return bool((boxes[:, 2:] >= boxes[:, :2]).mean() > min_fraction)
