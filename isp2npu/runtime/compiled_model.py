"""Loading of a compiled file, and inference on the emulator or on onnxruntime."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import ceil, prod
from typing import Any, Literal

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.backend import Emulator
from isp2npu.config.bounds import Bounds
from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.graph import batching, edit
from isp2npu.graph.convert import to_graph
from isp2npu.graph.session import Session
from isp2npu.graph.source import (
    InputSpec,
    ModelSource,
    get_input_specs,
    get_model_label,
    read_model,
)
from isp2npu.metadata import Metadata
from isp2npu.support import plugins, threads
from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu.support.typing import Feed

type Engine = Literal["emulator", "onnxruntime"]

_FORMAT_2_MIN_SNR = 3.0
"""Files up to format 2 record this where the user gave no `min_snr`."""
_MAX_BATCH_VALUES = 4_000_000
"""The maximum size of a batch's largest tensor. Batching trades memory for Python overhead."""
_MAX_BATCH_SIZE = 16
"""The maximum number of feeds in a batch, beyond which the overhead is negligible."""
_SENSOR_SETTINGS = {"mean", "std", "bgr"}
"""The preprocessing settings that are compiled into the graph for an input with a sensor."""


class CompiledModel:
    """A compiled file, ready for inference.

    Calling it maps the float model's inputs to its outputs, even if the file has integer I/O.

    Attributes:
        label: The model's name in messages.
        model: The ONNX model.
        metadata: Its isp2npu metadata.
    """

    def __init__(self, source: ModelSource):
        """Read `source`, or raise an `InputError` if it is not a compiled model."""
        self.label = get_model_label(source)
        self.model = read_model(source)
        self.metadata = Metadata.read(self.model, self.label)

    @property
    def bounds(self) -> Bounds:
        """The accuracy bounds that the model was compiled with."""
        stored = self.metadata.recipe.model_dump(include=set(Bounds.model_fields))
        properties = {entry.key: entry.value for entry in self.model.metadata_props}
        if int(properties["isp2npu.format"]) <= 2 and stored["min_snr"] == _FORMAT_2_MIN_SNR:
            stored["min_snr"] = None
        return Bounds(**stored)

    @cached_property
    def graph(self) -> gs.Graph:
        """A copy of the graph, with all types and shapes that the file records."""
        return to_graph(onnx.ModelProto.FromString(self.model.SerializeToString()))

    @cached_property
    def emulator(self) -> Emulator:
        """The integer emulator of this model."""
        return plugins.load_plugin("emulators", "integer")(self.graph, self.metadata)

    @cached_property
    def input_specs(self) -> list[InputSpec]:
        """The inputs of the compiled model, with quantized inputs as float32."""
        return [
            replace(spec, dtype=np.dtype(np.float32))
            if spec.name in self.metadata.integer_io
            else spec
            for spec in get_input_specs(self.model)
        ]

    @property
    def source_specs(self) -> list[InputSpec]:
        """The inputs of the float model."""
        sensors = self.metadata.sensors
        return [
            sensors[spec.name].get_model_spec(spec.name) if spec.name in sensors else spec
            for spec in self.input_specs
        ]

    @property
    def example_feed(self) -> Feed:
        """A feed of ones in the compiled shapes and types, with batch size 1 if that is valid."""
        shapes = self.metadata.input_shapes
        batch_sizes = {tuple(shape)[:1] for shape in (*shapes.values(), *self._activation_shapes)}
        if len(batch_sizes) == 1 and batching.can_stack(self.graph.nodes):
            shapes = {name: (1, *shape[1:]) for name, shape in shapes.items()}
        return self.quantize_inputs(
            {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in self.input_specs}
        )

    def create_reader(self, assume_normalization: bool = False, **overrides: Any) -> SampleReader:
        """Return a reader of samples for this model.

        Args:
            assume_normalization: See `SampleReader`.
            **overrides: See `get_preprocessing`.

        Raises:
            InputError: An override changes a setting that is compiled into a sensor input.
        """
        requested, stored = self.get_preprocessing(**overrides), self.get_preprocessing()
        sensors = self.metadata.sensors
        if any(
            requested.get_input_settings(name).model_dump(include=_SENSOR_SETTINGS)
            != stored.get_input_settings(name).model_dump(include=_SENSOR_SETTINGS)
            for name in sensors
        ):
            raise InputError(
                f"{self.label} takes sensor frames, and has --mean, --std and --bgr built in. "
                "Omit them, or compile again."
            )
        return SampleReader(self.source_specs, requested, assume_normalization, sensors=sensors)

    def get_preprocessing(self, **overrides: Any) -> Preprocessing:
        """Return the stored preprocessing settings, updated with the `overrides` that are set."""
        settings = self.metadata.recipe.model_dump(include=set(Preprocessing.model_fields))
        settings |= {key: value for key, value in overrides.items() if value is not None}
        return Preprocessing.parse(settings, "Options")

    def quantize_inputs(self, feed: Feed) -> Feed:
        """Return `feed` with the values of the file's integer inputs quantized."""
        quant_params = self.metadata.integer_io
        return {
            name: quant_params[name].quantize(values) if name in quant_params else values
            for name, values in feed.items()
        }

    def dequantize_outputs(self, results: Feed) -> Feed:
        """Return `results` with the values of the file's integer outputs dequantized."""
        quant_params = self.metadata.integer_io
        return {
            name: quant_params[name].dequantize(values) if name in quant_params else values
            for name, values in results.items()
        }

    def __call__(self, feed: Feed) -> Feed:
        """Run one feed on the emulator, and return the dequantized outputs."""
        return self.dequantize_outputs(self.emulator.run(self.quantize_inputs(feed)))

    def run_samples(
        self, feeds: Iterable[Feed], engine: Engine = "emulator", extra_outputs: Sequence[str] = ()
    ) -> Iterator[Feed]:
        """Return an iterator of the outputs for each feed. Integer outputs stay quantized.

        Args:
            feeds: The inputs, before quantization.
            engine: The engine to run on. The emulator batches feeds and runs them in parallel.
            extra_outputs: Names of intermediate tensors to return too. Only the emulator does so.
        """
        quantized_feeds = map(self.quantize_inputs, feeds)
        if engine == "onnxruntime":
            return map(self._session, quantized_feeds)
        if engine != "emulator":
            raise make_unknown_name_error("engine", engine, ("emulator", "onnxruntime"))
        emulator = self.emulator  # Created here rather than by several threads at once.

        def run_batch(batch: list[Feed]) -> list[Feed]:
            results = emulator.run(batching.concatenate_feeds(batch), extra_outputs)
            return batching.split_feed(results, len(batch))

        batches = batching.group_by_shape(quantized_feeds, self._choose_batch_size(feeds))
        return chain.from_iterable(threads.map_parallel(run_batch, batches))

    def _choose_batch_size(self, feeds: Iterable[Feed]) -> int:
        """Return the largest batch size, reduced so that all threads get an equal load."""
        has_batch_axis = bool(self.metadata.input_shapes[self.input_specs[0].name])
        max_batch_size = self._max_batch_size if has_batch_axis else 1
        if not isinstance(feeds, Sized):
            return max_batch_size
        thread_count = threads.get_thread_count()
        round_count = max(ceil(len(feeds) / (max_batch_size * thread_count)), 1)
        return max(ceil(len(feeds) / (round_count * thread_count)), 1)

    @cached_property
    def _activation_shapes(self) -> list[list[int | None]]:
        nodes = [node for node in self.graph.nodes if edit.get_variable_inputs(node)]
        return [edit.get_static_shape(tensor) or [] for node in nodes for tensor in node.outputs]

    @cached_property
    def _max_batch_size(self) -> int:
        are_outputs_computed = all(tensor.inputs for tensor in self.graph.outputs)
        if not (batching.can_stack(self.graph.nodes) and are_outputs_computed):
            return 1
        shapes = [[size or 1 for size in shape] for shape in self._activation_shapes]
        max_tensor_size = max(map(prod, [*shapes, *self.metadata.input_shapes.values()]))
        return min(max(_MAX_BATCH_VALUES // max_tensor_size, 1), _MAX_BATCH_SIZE)

    @cached_property
    def _session(self) -> Session:
        return Session(self.model, self.label, default_kernels=True)
