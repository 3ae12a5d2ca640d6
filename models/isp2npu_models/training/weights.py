"""The file format of trained weights and checkpoints: safetensors with versioned metadata."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Array

FORMAT = 1

_METADATA_KEY = "isp2npu"


def serialize_weights(
    weights_type: str, tensors: dict[str, Array], metadata: dict[str, Any]
) -> bytes:
    """Return the file's bytes. `weights_type` names what they are for, such as "visionisp"."""
    # One entry, because safetensors writes several in no fixed order.
    header = json.dumps({"format": FORMAT, "kind": weights_type, **metadata}, sort_keys=True)
    contiguous = {name: values.copy(order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(contiguous, {_METADATA_KEY: header})


def read_weights(path: Path, weights_type: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the tensors and the metadata in `path`.

    Raises:
        InputError: The file is unreadable, of a newer format, or not of `weights_type`.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {path}: there is no such file.") from error
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {get_first_line(error)}") from error
    version = metadata.pop("format", None) if isinstance(metadata, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}. Upgrade isp2npu to read it.")
    if not isinstance(version, int) or metadata.pop("kind", None) != weights_type:
        raise InputError(f"{path} does not hold {weights_type} weights from isp2npu train.")
    return tensors, metadata
