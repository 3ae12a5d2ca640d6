"""Parses pass specifications: `name`, `name:key=value,...` or `file.py:Class:key=value,...`."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

from isp2npu.pipeline.base import Pass
from isp2npu.support import plugins
from isp2npu.support.errors import InputError, get_first_line, make_unknown_name_error
from isp2npu.support.schema import format_validation_error

_OPTION_SEPARATOR = re.compile(r",\s*(?=[\w-]+\s*=)")
"""A comma that is followed by `key=`. Any other comma is part of a value."""


class NamedPass(NamedTuple):
    """A pass instance, and the name under which messages and the metadata refer to it."""

    name: str
    instance: Pass

    def __str__(self) -> str:
        """Return the specification with all non-default options, and paths as file names only."""
        options = [
            f"{field.name}={value.name if isinstance(value, Path) else value}"
            for field in dataclasses.fields(self.instance)
            if (value := getattr(self.instance, field.name)) != field.default
        ]
        return f"{self.name}:{','.join(options)}" if options else self.name


class _ParsedSpec(NamedTuple):
    file: Path | None
    name: str
    options: str


def resolve_pass(spec: str | Pass) -> NamedPass:
    """Instantiate the pass that `spec` describes, or look up the name of a pass instance.

    Raises:
        InputError: If the pass or one of its options is unknown, or an option's value is invalid.
    """
    if isinstance(spec, Pass):
        return NamedPass(_get_pass_name(type(spec)), spec)
    if not isinstance(spec, str):
        raise InputError(f"{spec!r} is not a pass. Use a name, or an instance of isp2npu.Pass.")
    file, name, options = _parse_spec(spec)
    if spec.endswith(".py") and not options:
        raise InputError(f"Specify which class of {spec} to run: --pass {spec}:ClassName.")
    if file:
        plugin = plugins.load_from_file(file, name)
        name = f"{file.name}:{name}"
        pass_class = _validate_pass_class(name, plugin)
    else:
        pass_class = load_pass_class(name)
    return NamedPass(name, _instantiate_pass(name, pass_class, options))


def load_pass_class(name: str) -> type[Pass]:
    """Load the class that is registered as `name` in the entry-point group `isp2npu.passes`."""
    return _validate_pass_class(name, plugins.load_plugin("passes", name))


def merge_passes(base: Sequence[str], overrides: Sequence[str | Pass]) -> list[str | Pass]:
    """Merge the passes of flags (`overrides`) into those of a recipe (`base`), by name.

    An override of a pass in `base` keeps that position, and the options that it does not set
    itself; a `Pass` instance sets them all. Other overrides are appended. Where a name repeats,
    occurrences are paired in order.
    """
    merged: list[str | Pass] = list(base)
    unpaired: list[tuple[Path | None, str] | None] = list(map(_get_identity, base))
    for override in overrides:
        identity = _get_identity(override)
        if identity not in unpaired:
            merged.append(override)
            continue
        index = unpaired.index(identity)
        unpaired[index] = None
        if isinstance(override, str):
            file, name, options = _parse_spec(override)
            # If an option is repeated, its last value takes precedence.
            options = f"{_parse_spec(base[index]).options.strip(', ')},{options}"
            override = f"{file}:{name}:{options}" if file else f"{name}:{options}"
        merged[index] = override
    return merged


def list_pass_files(specs: Sequence[str | Pass], plan: Sequence[NamedPass]) -> list[Path]:
    """Return the source files that `specs` name, and the paths among the options in `plan`."""
    source_files = [_parse_spec(spec).file for spec in specs if isinstance(spec, str)]
    option_values = [value for entry in plan for value in vars(entry.instance).values()]
    return [value for value in (*source_files, *option_values) if isinstance(value, Path)]


def _parse_spec(spec: str) -> _ParsedSpec:
    stem, separator, remainder = spec.partition(".py:")
    name, _, options = (remainder if separator else spec).strip().partition(":")
    return _ParsedSpec(Path(f"{stem}.py") if separator else None, name, options)


def _get_identity(spec: str | Pass) -> tuple[Path | None, str]:
    """Return the resolved source file, if any, and the name: the key that passes are merged by."""
    if not isinstance(spec, str):
        return None, resolve_pass(spec).name
    file, name, _ = _parse_spec(spec)
    return file and file.resolve(), name


def _get_pass_name(pass_class: type[Pass]) -> str:
    """Return the entry-point name of `pass_class`, or its class name if it is not registered."""
    for name, location in plugins.list_locations("passes").items():
        module_name, _, class_name = location.partition(":")
        if getattr(sys.modules.get(module_name), class_name, None) is pass_class:
            return name
    return pass_class.__name__


def _validate_pass_class(name: str, plugin: Any) -> type[Pass]:
    """Return `plugin` as a pass class, applying `@dataclass` if its author omitted that."""
    if not (isinstance(plugin, type) and issubclass(plugin, Pass)):
        raise InputError(f"'{name}' is not a subclass of isp2npu.Pass.")
    is_decorated = "__dataclass_fields__" in vars(plugin)
    return plugin if is_decorated else dataclasses.dataclass(frozen=True)(plugin)


def _instantiate_pass(name: str, pass_class: type[Pass], options: str) -> Pass:
    """Parse `options` by the types of the fields of `pass_class`, and construct it."""
    fields = {field.name: field for field in dataclasses.fields(pass_class)}
    field_types = get_type_hints(pass_class, include_extras=True)
    values = {}
    for option in filter(None, _OPTION_SEPARATOR.split(options.strip(", "))):
        key, has_value, text = (part.strip() for part in option.partition("="))
        key = key.replace("-", "_")
        if key not in fields:
            raise InputError(f"Pass '{name}': {make_unknown_name_error('option', key, fields)}")
        if not has_value:
            raise InputError(f"Pass '{name}': write the option as {key}=VALUE.")
        is_sequence = getattr(field_types[key], "__origin__", None) in (list, tuple)
        try:
            values[key] = TypeAdapter(field_types[key]).validate_python(
                text.split(",") if is_sequence else text
            )
        except ValidationError as error:
            raise format_validation_error(error, f"Pass '{name}', option '{key}'") from error
    try:
        return pass_class(**values)
    except (TypeError, ValueError) as error:
        raise InputError(f"Pass '{name}': {get_first_line(error)}") from error
