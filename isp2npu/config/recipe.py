"""The settings of one compilation. A recipe file holds the same settings as the flags."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from isp2npu.config.bounds import Bounds
from isp2npu.config.preprocessing import Preprocessing
from isp2npu.support.schema import Schema, check_version, read_toml
from isp2npu.support.typing import StrPath

FORMAT = 1
"""The newest version of the recipe format."""

type Effort = Literal["fast", "default", "max"]

_PATH_FIELDS = ("calib", "output", "manifest", "report", "dump")
_WEIGHTS_OPTION = re.compile(r"(?<=[:,])(\s*weights\s*=)([^,]+)")


class Override(Schema):
    """The user's settings for one node.

    Attributes:
        scale: A fixed quantization scale for the node's output.
        zero_point: The zero point that goes with `scale`.
        bits: The bit width of the node's output.
        host: Whether the node runs on the host.
    """

    scale: PositiveFloat | None = None
    zero_point: int = 0
    bits: Literal[8, 16] | None = None
    host: bool = False


class Recipe(Bounds, Preprocessing):
    """All settings of `compile`. Each field is the flag of the same name; `nodes` has no flag."""

    format: int = FORMAT
    target: str = "int8-npu"
    calib: str | dict[str, str] | None = None
    passes: tuple[str, ...] = ()
    effort: Effort = "default"
    samples: PositiveInt | None = None
    seed: NonNegativeInt = 0
    integer_io: bool = False
    split: bool = False
    strict: bool = False
    threads: PositiveInt | None = None
    device: str = "cpu"
    nodes: dict[str, Override] = Field(default_factory=dict)
    output: str | None = None
    manifest: str | None = None
    report: str | None = None
    dump: str | None = None

    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        return check_version(version, FORMAT)

    @classmethod
    def load(cls, path: StrPath) -> Recipe:
        """Load a TOML recipe. Relative paths in it are resolved against the file's directory."""
        path = Path(path)
        values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
        if "pass" in values:
            values["passes"] = values.pop("pass")
        return cls.parse(values, str(path))._resolve_paths(path.parent)

    def _resolve_paths(self, directory: Path) -> Recipe:
        updates: dict[str, Any] = {
            "passes": tuple(_resolve_pass_paths(spec, directory) for spec in self.passes)
        }
        for key in _PATH_FIELDS:
            value = getattr(self, key)
            if isinstance(value, dict):
                updates[key] = {
                    name: _resolve_path(path, directory) for name, path in value.items()
                }
            elif value is not None:
                updates[key] = _resolve_path(value, directory)
        if self.target.lower().endswith(".toml"):
            updates["target"] = _resolve_path(self.target, directory)
        return self.model_copy(update=updates)


def _resolve_path(path: str, directory: Path) -> str:
    return str(directory / Path(path.replace("\\", "/")).expanduser())


def _resolve_pass_paths(spec: str, directory: Path) -> str:
    """Resolve the `FILE.py` and the `weights=` option of a pass specification."""
    spec = _WEIGHTS_OPTION.sub(
        lambda match: match[1] + _resolve_path(match[2].strip(), directory), spec
    )
    stem, separator, remainder = spec.partition(".py:")
    return _resolve_path(stem, directory) + separator + remainder if separator else spec
