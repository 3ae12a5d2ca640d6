"""Keeps the artifacts beside a compiled model consistent with it, and preserves unrelated files."""

import glob
import json
import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from isp2npu.support.errors import InputError
from isp2npu.support.files import check_destinations, move_to_backup, write_files
from isp2npu.support.signals import unwind_on_termination

_METADATA_KEY = "isp2npu.artifacts"
_SUFFIX_PATTERN = re.compile(r"(\.[\w-]+)+")


def record_artifacts(model: onnx.ModelProto, artifacts: Mapping[str, bytes]) -> None:
    """Store the SHA-256 digest of each artifact, by suffix, in the metadata of `model`."""
    digests = {suffix: sha256(content).hexdigest() for suffix, content in artifacts.items()}
    value = json.dumps(digests, sort_keys=True, separators=(",", ":"))
    model.metadata_props.add(key=_METADATA_KEY, value=value)


@unwind_on_termination()
def replace_outputs(
    model_path: Path,
    suffixes: Collection[str],
    contents: Mapping[Path, bytes],
    sources: Collection[Path] = (),
) -> list[str]:
    """Write a compiled model's files, replacing those of the existing model at `model_path`.

    An artifact of that model is deleted or overwritten only if it has the digest that the model
    records. Any other file under an old or a new artifact's name is renamed to `NAME.bak`.

    Args:
        model_path: The path of the compiled model.
        suffixes: The suffixes of the new model's artifacts.
        contents: Every file to write, with the model and its artifacts.
        sources: The input files, which are never modified.

    Returns:
        A warning for each file that was renamed.
    """
    check_destinations(contents, sources)
    digests = _read_digests(model_path)
    protected_paths = {path.resolve() for path in (*contents, *sources)}
    stale_paths, warnings = [], []
    try:
        for suffix in sorted({*digests, *suffixes}):
            path = model_path.with_suffix(suffix)
            is_stale = suffix not in suffixes
            if not path.is_file() or (is_stale and path.resolve() in protected_paths):
                continue
            content = path.read_bytes()
            if sha256(content).hexdigest() != digests.get(suffix) and content != contents.get(path):
                backup = move_to_backup(path)
                warnings.append(
                    f"{path} was renamed to {backup.name}: it does not belong to the new model, "
                    f"and {model_path.name} had no record of its content."
                )
            elif is_stale:
                stale_paths.append(path)
        write_files(contents)
        for path in stale_paths:
            path.unlink()
    except OSError as error:
        raise InputError(f"Cannot replace {error.filename}: {error.strerror}.") from error
    return warnings


def _read_digests(model_path: Path) -> dict[str, str | None]:
    """Return the digests of a compiled file's artifacts by suffix; none for any other file."""
    try:
        model = onnx.ModelProto.FromString(model_path.read_bytes())
        entries = {entry.key: entry.value for entry in model.metadata_props}
        if _METADATA_KEY not in entries:
            return dict.fromkeys(_infer_suffixes(model_path, entries))
        digests = dict(json.loads(entries[_METADATA_KEY]))
        return {key: digest for key, digest in digests.items() if _SUFFIX_PATTERN.fullmatch(key)}
    except OSError, DecodeError, KeyError, TypeError, ValueError:
        return {}


def _infer_suffixes(model_path: Path, entries: Mapping[str, str]) -> list[str]:
    """Return the suffixes that the settings imply, for a file that records no digests."""
    recipe, profile = (json.loads(entries[f"isp2npu.{key}"]) for key in ("recipe", "profile"))
    suffixes = [".isp.onnx", ".npu.onnx"] if recipe.get("split") else []
    if "tosa" in profile["emit"]:
        paths = model_path.parent.glob(f"{glob.escape(model_path.stem)}.*tosa")
        candidates = (path.name.removeprefix(model_path.stem) for path in paths)
        suffixes += [suffix for suffix in candidates if re.fullmatch(r"(\.\d+)?\.tosa", suffix)]
    return suffixes
