"""The steps of the depth passes: observe, widen both ends, fine-tune, and insert the encodings."""

import numpy as np
import onnx_graphsurgeon as gs
import torch

from isp2npu.evaluation.tasks.depth import is_map
from isp2npu.executor import configure_torch
from isp2npu.graph import edit, shapes
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu.support.typing import Feed
from isp2npu_models.backends import OnnxBackend, OnnxTensor
from isp2npu_models.depth.encodings import ByteSplit, ToneMaps
from isp2npu_models.depth.names import ENCODED_KEY
from isp2npu_models.training.trainable_graph import TrainableGraph
from isp2npu_passes.depth.config import HighBitDepthOptions, ToneMapOptions
from isp2npu_passes.depth.first_layers import ByteEncodedTensor, encode_as_bytes, widen_first_layers
from isp2npu_passes.depth.input_encoder import InputEncoder
from isp2npu_passes.depth.last_layers import OutputEncoder, find_last_layers, has_input_skip_path
from isp2npu_passes.depth.statistics import infer_layer_units, infer_output_units, sample_layer
from isp2npu_passes.depth.trained_encoding import place_trained_encoding
from isp2npu_passes.depth.tuning import Encodings, fine_tune
from isp2npu_passes.sensing import cross_link, get_byte_quant_params, take_over_input
from isp2npu_passes.tuning_data import TuningBatches

RECOMBINATION = "it recombines depth, or passes it around the network, at 16 bits or more"

_DEFAULT_CHANNEL_COUNT = 4
"""Tone maps at each end, as in the paper. More are finer, but widen the first and last layers."""
_OBSERVED_SAMPLE_COUNT = 24
"""The samples on which the last layers' ranges are measured."""


def insert_encodings(graph: gs.Graph, context: Context, options: HighBitDepthOptions) -> None:
    """Rewrite `graph` so that high-bit-depth values cross the accelerator's boundary as bytes."""
    claimed = [name for name, sensor in context.sensors.items() if sensor.kind == "samples"]
    if trained_pass := context.model_properties.get(ENCODED_KEY):
        if (
            not claimed
            or options != type(options)()
            or isinstance(options, ToneMapOptions) == (trained_pass == "split16")
        ):
            raise InputError(
                "The model was trained with its encoding. Leave out --pass, and give --calib."
            )
        place_trained_encoding(graph, context, claimed[0], RECOMBINATION)
        return
    with configure_torch(context.recipe.device):
        inserter = _EncodingInserter(graph, context, options, claimed[0] if claimed else None)
        inserter.widen()
        inserter.tune()
        inserter.insert_encoders()


class _EncodingInserter:
    """The state that the steps share. Call `widen`, `tune` and `insert_encoders` in that order."""

    def __init__(
        self, graph: gs.Graph, context: Context, options: HighBitDepthOptions, name: str | None
    ):
        self._graph, self._context, self._options = graph, context, options
        self._tone_map_options = options if isinstance(options, ToneMapOptions) else None
        activations = context.target.activations
        # Without centring, a convolution's zero padding equals the byte of a missing sample.
        self._centre = 128 if activations.symmetric and activations.bits == 8 else 0
        self._outputs = _find_depth_outputs(graph, options.output)
        if name is None and not self._outputs:
            raise InputError(
                "Pass 'depth-tonemap' found no depth: no input has more than 8 bits, and "
                "no output is a map of one channel. Name them with input=NAME or output=NAME."
            )
        self._input_encoder = None if name is None else self._fit_input_encoder(name)
        self._source = next((tensor for tensor in graph.inputs if tensor.name == name), None)
        if self._source is not None:
            self._source.dtype = np.dtype(np.float32)
            shapes.infer_shapes(graph)
        self._teacher = TrainableGraph(graph.copy(), device=context.recipe.device)
        self._input_bytes = gs.Variable(f"{name}/codes", np.dtype(np.float32))
        outputs = [tensor.name for tensor in self._outputs]
        self._encodings = Encodings(
            self._input_encoder, self._input_bytes.name, [], self._centre, outputs
        )
        self._batches = self._create_batches()
        self._observed_feeds = [
            self._encodings.prepare_feed(feed)
            for feed in self._batches.get_unaugmented(_OBSERVED_SAMPLE_COUNT)
        ]

    def widen(self) -> None:
        """Widen the first and last layers, keeping the float results."""
        graph, context, input_encoder = self._graph, self._context, self._input_encoder
        last, post_processing = find_last_layers(graph, self._outputs)
        self._encodings.output_encoders = [
            encoder for node in last if (encoder := self._fit_output_encoder(node))
        ]
        if self._encodings.output_encoders or has_input_skip_path(graph, post_processing):
            context.host |= {node.name: RECOMBINATION for node in post_processing}
        if input_encoder is not None and self._source is not None:
            encoded = input_encoder.describe_bytes(self._input_bytes, self._centre)
            sides = np.delete(
                np.array(self._source.shape, object), input_encoder.sensor.channel_axis
            ).tolist()
            self._input_bytes.shape = [sides[0], encoded.padding_values.size, *sides[1:]]
            if not widen_first_layers(graph, self._source, encoded, self._encode_other_input):
                raise InputError(
                    f"Input '{input_encoder.name}' reaches no ungrouped convolution through "
                    "scaling, slicing and concatenation alone, so there is no first layer to widen."
                )
            graph.inputs.append(self._input_bytes)
        for encoder in self._encodings.output_encoders:
            encoder.widen(graph, self._centre)
        shapes.infer_shapes(graph)

    def tune(self) -> None:
        """Fine-tune the weights and curves, and note the gain in the summary."""
        if self._input_encoder and self._input_encoder.extend_frame_ranges(
            self._context.frames, self._context.recipe.seed
        ):
            self._batches = self._create_batches()
        steps = self._batches.steps if self._options.steps is None else self._options.steps
        for result in fine_tune(
            self._graph, self._teacher, self._encodings, self._batches, steps, self._context
        ):
            self._context.notes.append(
                f"Depth: {result.steps} steps of fine-tuning took the validation error under "
                f"quantization from {result.before:.2%} to {result.after:.2%}."
            )

    @torch.no_grad()
    def insert_encoders(self) -> None:
        """Insert the encoding in the ISP, and the recombination on the host."""
        graph, context, input_encoder, ops = (
            self._graph,
            self._context,
            self._input_encoder,
            OnnxBackend(self._graph),
        )
        level = None
        if input_encoder is not None:
            graph.inputs.pop()
            frame, connect = take_over_input(ops, context, input_encoder.name)
            with ops.name_scope(input_encoder.name):
                cleaned, level = input_encoder.clean_frame(ops, frame)
                link_bytes = input_encoder.to_bytes(ops, cleaned)
            edit.move_readers(
                self._input_bytes, cross_link(link_bytes, 8, self._centre, context).tensor
            )
        first = len(graph.nodes)
        with ops.name_scope("recombine"):
            if input_encoder is not None:
                connect(input_encoder.to_model(ops, cleaned))
            for encoder in self._encodings.output_encoders:
                assert encoder.byte_tensor is not None
                context.codes[encoder.byte_tensor.name] = get_byte_quant_params(
                    context, self._centre
                )
                result = encoder.recombine(ops, OnnxTensor(ops, encoder.byte_tensor), self._centre)
                edit.replace_producer(result.tensor.inputs[0], encoder.result)
            if level is not None and input_encoder is not None:
                for name, units in context.depth_outputs.items():
                    _denormalize_output(
                        ops,
                        name,
                        units[1] / units[0],
                        ops.to_float(level) / input_encoder.target_level,
                    )
        context.host |= {node.name: RECOMBINATION for node in graph.nodes[first:]}
        self._report_windows()

    def _choose_channel_count(
        self, other_channel_count: int, depth_channel_count: int, side: str
    ) -> int:
        """Return the tone maps per depth channel that fit the target's boundary limit."""
        assert self._tone_map_options is not None
        max_channels = self._context.target.limits.boundary_channels
        max_count = (
            16
            if max_channels is None
            else (max_channels - other_channel_count) // depth_channel_count
        )
        if (self._tone_map_options.channels or 1) > max_count:
            raise InputError(
                f"{self._context.target.name} has {max_channels} channels {side}, which leaves "
                f"room for channels={max(max_count, 0)} at most."
            )
        return self._tone_map_options.channels or min(_DEFAULT_CHANNEL_COUNT, max_count)

    def _fit_input_encoder(self, name: str) -> InputEncoder:
        context, sensor = self._context, self._context.sensors[name]
        input_encoder, frames = (
            InputEncoder(name, sensor, ByteSplit()),
            [f[name] for f in context.frames],
        )
        if self._options.normalise:
            if len(sensor.depth_channels) > 1:
                raise InputError("normalise=true is for one channel of depth.")
            input_encoder.fit_normalization(frames[:64])
        if self._tone_map_options is not None:
            other_shapes = [
                x.shape for key, x in context.samples[0].items() if key != name and x.ndim == 4
            ]
            other_channel_count = sum(min(shape[1], shape[3]) for shape in other_shapes)
            other_channel_count += len(sensor.mean) - len(sensor.depth_channels)
            count = self._choose_channel_count(
                other_channel_count, len(sensor.depth_channels), "in"
            )
            input_encoder.fit_tone_maps(frames, count, self._tone_map_options.curve)
        return input_encoder

    def _fit_output_encoder(self, node: gs.Node) -> OutputEncoder | None:
        input_encoder, names, depth = self._input_encoder, self._encodings.depth_outputs, None
        channel = input_encoder.sensor.depth_channels[0] if input_encoder else 0
        depths = [
            None if cleaned is None else cleaned[:, channel] for _, cleaned in self._observed_feeds
        ]
        samples = sample_layer(
            self._teacher,
            [feed for feed, _ in self._observed_feeds],
            depths,
            node.outputs[0].name,
            names,
        )
        units = input_encoder and infer_output_units(
            samples, input_encoder.sensor.mean[channel], input_encoder.sensor.std[channel]
        )
        if units or not input_encoder:
            descendants = edit.find_reachable(
                edit.build_dependency_graph(self._graph.nodes), [self._graph.nodes.index(node)]
            )
            dependent_names = {
                tensor.name for n in descendants for tensor in self._graph.nodes[n].outputs
            }
            self._context.depth_outputs |= {
                name: units or (1.0, 0.0) for name in names if name in dependent_names
            }
        if self._tone_map_options is None or self._tone_map_options.ends == "input":
            return None
        if (
            input_encoder
            and units
            and isinstance(input_encoder.encoding, ToneMaps)
            and (layer_units := infer_layer_units(samples, units))
        ):
            depth = (*layer_units, input_encoder.encoding.knee, input_encoder.sensor.max_value)
        count = self._choose_channel_count(0, node.inputs[2].values.size, "out")
        return OutputEncoder.fit_to_layer(
            node, samples.values, samples.weights, count, self._tone_map_options.curve, depth
        )

    def _encode_other_input(self, tensor: gs.Variable) -> ByteEncodedTensor:
        with torch.no_grad():
            samples = [
                self._teacher(feed, [tensor.name])[tensor.name] for feed, _ in self._observed_feeds
            ]
        extremes = [end.item() for x in samples for end in x.aminmax()]
        extremes += self._context.input_ranges.get(tensor.name, ())
        return encode_as_bytes(self._graph, tensor, samples[0].shape[1], extremes, self._centre)

    def _create_batches(self) -> TuningBatches:
        context = self._context
        samples: list[Feed] = [dict(sample) for sample in context.samples]
        if self._input_encoder is not None:
            for sample, frames in zip(samples, context.frames, strict=True):
                sample[self._input_encoder.name] = frames[self._input_encoder.name].astype(
                    np.float32
                )
        return TuningBatches(self._teacher.graph, context, samples)

    def _report_windows(self) -> None:
        input_encodings = [("in", self._input_encoder.encoding)] if self._input_encoder else []
        rows = [
            {
                "channel": f"{side} {index}",
                "from": float(tone_maps.knee.expand(torch.tensor(low))),
                "to": float(tone_maps.knee.expand(torch.tensor(high))),
            }
            for side, tone_maps in (
                *input_encodings,
                *(("out", encoder.tone_maps) for encoder in self._encodings.output_encoders),
            )
            if isinstance(tone_maps, ToneMaps)
            for index, (low, high) in enumerate(tone_maps.windows)
        ]
        if rows:
            self._context.tables["Tone map"] = rows


def _find_depth_outputs(graph: gs.Graph, name: str | None) -> list[gs.Variable]:
    by_name = {tensor.name: tensor for tensor in graph.outputs}
    if name is None:
        return [
            t for t in graph.outputs if edit.is_float(t) and is_map(edit.get_static_shape(t) or ())
        ]
    if name not in by_name:
        raise make_unknown_name_error("output", name, by_name)
    return [by_name[name]]


def _denormalize_output(ops: OnnxBackend, name: str, offset: float, ratio: OnnxTensor) -> None:
    """Undo the input's normalization on the output `name`, whose depth 0 is at -`offset`."""
    output = next(tensor for tensor in ops.graph.outputs if tensor.name == name)
    normalized = gs.Variable(f"{name}/normalised", output.dtype)
    output.inputs[0].outputs = [normalized]
    ratio = ratio.apply("Reshape", [-1, *[1] * (len(output.shape) - 1)])
    restored = (OnnxTensor(ops, normalized) + offset) * ratio - offset
    restored.tensor.inputs[0].outputs = [output]
