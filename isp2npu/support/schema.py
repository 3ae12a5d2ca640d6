"""The pydantic base class of all settings, with validation errors written for users."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu.support.files import read_text


class Schema(BaseModel):
    """An immutable model that rejects non-finite numbers, unknown keys and newer formats."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            # A newer format may have new keys, so the version is checked first.
            if "format" in cls.model_fields and str(values.get("format")).isdecimal():
                check_version(int(values["format"]), cls.model_fields["format"].default)
            for key in values:
                if key not in cls.model_fields:
                    raise make_unknown_name_error("key", key, cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, or raise an `InputError` whose message starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise format_validation_error(error, source) from error


def format_validation_error(error: ValidationError, source: str) -> InputError:
    """Return an `InputError` that lists each invalid field of `source`, with its value."""
    problems = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("value_error", "missing"):
            message += f", not {problem['input']!r}"
        field_path = ".".join(part for part in problem["loc"] if isinstance(part, str))
        problems.append(f"{field_path}: {message}" if field_path else message)
    return InputError(f"{source}: " + "; ".join(problems))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise an `InputError` if it is unreadable, invalid or empty."""
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Put a Windows path in single quotes." if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error
    if not values:
        raise InputError(f"{path} is empty.")
    return values


def check_version(version: int, max_version: int) -> int:
    """Return a file's format `version`, or raise a `ValueError` if it is not 1 to `max_version`."""
    if not 1 <= version <= max_version:
        hint = ". Upgrade isp2npu to read it" if version > max_version else ""
        raise ValueError(
            f"format: this release reads versions 1 to {max_version}, not {version}{hint}"
        )
    return version
