"""The `run` command: inference with a compiled model, and golden vectors for firmware."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isp2npu.backend import Port
from isp2npu.data.sources import Data
from isp2npu.graph.source import ModelSource, list_model_files
from isp2npu.runtime.compiled_model import CompiledModel, Engine
from isp2npu.runtime.manifest import get_vector_file_names
from isp2npu.runtime.result_files import ResultWriter, build_result_paths
from isp2npu.support import progress
from isp2npu.support.errors import InputError
from isp2npu.support.files import check_destinations
from isp2npu.support.threads import limit_threads
from isp2npu.support.typing import Array, Feed, StrPath


@dataclass(frozen=True)
class Result:
    """The outputs for one sample.

    Attributes:
        name: The sample's path, `STEM#INDEX.SUFFIX` in a file of several, or its index in memory.
        outputs: The model's outputs, by name.
    """

    name: str
    outputs: Feed


def run(
    compiled: ModelSource,
    data: Data,
    output: StrPath | None = None,
    *,
    vectors: StrPath | None = None,
    engine: Engine = "emulator",
    threads: int | None = None,
    **preprocessing: Any,
) -> list[Result]:
    """Run a compiled model on each sample of `data`.

    An existing file with different content is renamed to `NAME.bak`, with a `UserWarning`.

    Args:
        compiled: The compiled model, or its path.
        data: The samples.
        output: A directory for one .npy file per sample and output.
        vectors: A directory for golden vectors: the integer tensors at the accelerator's boundary,
            with the samples stacked on the first axis.
        engine: The engine to run on. Golden vectors need the emulator.
        threads: The maximum number of threads. None uses all available cores.
        **preprocessing: Overrides of the settings that `compile` stored, such as `mean`, `std`,
            `bgr`, `size` and `resize`.

    Raises:
        InputError: The model, the data or an option is invalid, or a result would overwrite an
            input.
    """
    with limit_threads(threads):
        return list(stream_results(compiled, data, output, vectors, engine, preprocessing))


def stream_results(
    compiled: ModelSource,
    data: Data,
    output: StrPath | None,
    vectors: StrPath | None,
    engine: Engine,
    preprocessing: dict[str, Any],
    warn: Callable[[str], object] = warnings.warn,
) -> Iterator[Result]:
    """Yield the results of `run` one at a time. `warn` is called once if files were backed up."""
    model = CompiledModel(compiled)
    if vectors is not None and engine != "emulator":
        raise InputError("Golden vectors come from the emulator. Omit --engine.")
    samples = model.create_reader(**preprocessing).read_samples(data)
    ports: dict[Path, Port] = {}
    if vectors is not None:
        ports = {Path(vectors, name): port for name, port in get_vector_file_names(model).items()}
    vector_batches: dict[Path, list[Array]] = {path: [] for path in ports}
    output_names = [value.name for value in model.model.graph.output]
    result_paths: list[dict[str, Path]] = [{}] * len(samples)
    if output is not None:
        result_paths = build_result_paths(Path(output), samples.names, output_names)
    check_destinations(
        [*ports, *(path for paths in result_paths for path in paths.values())],
        [*list_model_files(compiled), *samples.files],
    )
    results = model.run_samples(samples, engine, [port.tensor for port in ports.values()])
    names, writer = progress.track(samples.names, "run", len(samples)), ResultWriter()
    try:
        for name, paths, values in zip(names, result_paths, results, strict=True):
            for path, port in ports.items():
                vector_batches[path].append(np.atleast_1d(port.of(values)))
            writer.write_arrays({path: values[key] for key, path in paths.items()})
            yield Result(name, {key: values[key] for key in output_names})
        writer.write_arrays(_concatenate_vectors(vector_batches))
    finally:
        if message := writer.describe_backups():
            warn(message)


def _concatenate_vectors(vector_batches: dict[Path, list[Array]]) -> dict[Path, Array]:
    if any(len({batch.shape for batch in batches}) > 1 for batches in vector_batches.values()):
        raise InputError("Golden vectors stack the samples, so these need one size. Add --size.")
    return {path: np.concatenate(batches) for path, batches in vector_batches.items()}
