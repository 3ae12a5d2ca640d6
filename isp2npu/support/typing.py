"""Type aliases shared by every package."""

from os import PathLike
from typing import Any

import numpy.typing as npt

type Array = npt.NDArray[Any]
type Feed = dict[str, Array]
"""Arrays by tensor name, each with its batch axis."""
type Shape = tuple[int, ...]
type StrPath = str | PathLike[str]
