"""Plugin discovery through entry points, for built-in and third-party plugins alike."""

import sys
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Literal

from isp2npu.support.errors import InputError, get_first_line, make_unknown_name_error

type PluginGroup = Literal[
    "passes", "targets", "emulators", "emitters", "demos", "trainers", "decoders"
]
"""An entry-point group, without its `isp2npu.` prefix."""


def list_names(group: PluginGroup) -> list[str]:
    """Return the sorted names of the installed plugins in `group`."""
    return sorted(list_locations(group))


def list_locations(group: PluginGroup) -> dict[str, str]:
    """Return the `module:attribute` of each plugin in `group` by name, without importing it."""
    return {entry.name: entry.value for entry in entry_points(group=f"isp2npu.{group}")}


def load_plugin(group: PluginGroup, name: str) -> Any:
    """Import and return the installed plugin `name`.

    Raises:
        InputError: No package or several packages register `name`, or its import fails.
    """
    noun = "pass" if group == "passes" else group.removesuffix("s")
    entries = {entry.value: entry for entry in entry_points(group=f"isp2npu.{group}", name=name)}
    if not entries:
        raise make_unknown_name_error(noun, name, list_names(group))
    if len(entries) > 1:
        raise InputError(f"Two packages register the {noun} '{name}': {' and '.join(entries)}.")
    (entry,) = entries.values()
    try:
        return entry.load()
    except Exception as error:
        raise InputError(
            f"The {noun} '{name}' ({entry.value}) does not load: {get_first_line(error)}"
        ) from error


def load_or_import(group: PluginGroup, name: str) -> Any:
    """Return the installed plugin `name`, or a file's attribute for `FILE.py:ATTRIBUTE`."""
    stem, separator, attribute = name.partition(".py:")
    return load_from_file(Path(f"{stem}.py"), attribute) if separator else load_plugin(group, name)


def load_from_file(path: Path, name: str) -> Any:
    """Execute the Python file `path`, and return its attribute `name`.

    Raises:
        InputError: The file does not exist, raises an exception, or does not define `name`.
    """
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    spec = spec_from_file_location(f"isp2npu_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    # `dataclass` looks up the module of its class in `sys.modules`.
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(
            f"{path} does not load: {type(error).__name__}: {get_first_line(error)}"
        ) from error
    if not hasattr(module, name):
        callables = {key for key, value in vars(module).items() if callable(value)}
        raise make_unknown_name_error(f"name in {path}", name, callables - {"Pass", "Context"})
    return getattr(module, name)
