"""An ONNX graph as a torch module whose weights can be fine-tuned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from isp2npu.executor import Executor, to_array
from isp2npu.graph import batching, edit, op_traits
from isp2npu.support.typing import Array

MAX_POLE = 0.99
"""The largest magnitude of an IIR pole. Closer to 1, the filter amplifies rounding noise."""

_RECURRENCE_UPDATE_SCALE = 0.2
"""The update scale of IIR coefficients, which have no weight RMS to go by."""
_MAX_MOMENT_ROWS = 4096
"""Positions sampled per batch for the input's second moments. More are slower."""
_FULL_RATE_FAN_IN = 50
"""The largest fan-in that takes the full learning rate. Larger filters take less."""
_WHITENING_DAMPING = 0.3
"""A fraction of the mean eigenvalue. It bounds updates along directions of low variance."""

TensorHook = Callable[[str, Tensor], Tensor]


def list_weighted_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the convolutions and Gemms of `graph` whose weights and bias are constant."""
    return [
        node
        for node in graph.nodes
        if edit.get_op_type(node) in op_traits.WEIGHTED_OPS
        and len(node.inputs) == 3
        and len(edit.get_variable_inputs(node)) == 1
    ]


def autocast_bfloat16(device: str, enabled: bool) -> AbstractContextManager[None]:
    """Return a context that computes in bfloat16 if `enabled` and if `device` supports it.

    That about halves the time of dense convolutions.
    """
    device_type = torch.device(device).type
    if device_type == "cpu":
        is_supported = any(torch.cpu.get_capabilities().get(f) for f in ("avx512_bf16", "amx_bf16"))
    else:
        is_supported = device_type == "cuda" and torch.cuda.is_bf16_supported()
    return torch.autocast(
        device_type if is_supported else "cpu", torch.bfloat16, enabled=enabled and is_supported
    )


class TrainableGraph(nn.Module):
    """Runs a graph in torch, with trainable updates to the constants of chosen nodes.

    Each parameter is an update in units of its output channel's weight RMS, so that one learning
    rate suits every layer.
    """

    def __init__(
        self,
        graph: gs.Graph,
        tuned: Sequence[gs.Node] = (),
        device: str = "cpu",
        outputs: Iterable[gs.Tensor] | None = None,
        autocast: bool = False,
    ):
        """Wrap `graph`, giving each tuned node its own copy of shared constants.

        Args:
            graph: A float graph. `write_back` stores the tuned constants in it.
            tuned: The nodes whose constant inputs are trained.
            device: The torch device.
            outputs: The tensors to compute, by default the graph's outputs.
            autocast: Whether to compute in bfloat16 where the device supports it.
        """
        super().__init__()
        self._tuned_inputs = [(node, n) for node in tuned for n in range(1, len(node.inputs))]
        for node, index in self._tuned_inputs:
            edit.set_input(node, index, node.inputs[index].values)
        edit.cleanup_graph(graph)
        self.graph = graph
        self._executor, self._autocast = Executor(graph, outputs, device), autocast
        self._can_stack = batching.can_stack(self._executor.nodes)
        self._batch_size = (edit.get_static_shape(graph.inputs[0]) or [1])[0] or 1
        self._original = dict(self._executor.constants)
        self._names = [node.inputs[index].name for node, index in self._tuned_inputs]
        self._poles = [node.inputs[1].name for node in tuned if node.op == op_traits.RECURRENCE]
        self._update_scales = [
            _compute_update_scale(node, index).to(device) for node, index in self._tuned_inputs
        ]
        self.changes = nn.ParameterList(torch.zeros_like(self._original[n]) for n in self._names)
        self._whiteners: dict[str, Tensor] = {}

    @torch.no_grad()
    def precondition(self, feeds: Sequence[Mapping[str, Tensor]]) -> None:
        """Express each convolution's update in the whitened basis of its input on `feeds`.

        Input channels are correlated. Adam moves every weight by a similar amount, which along a
        direction of high variance changes the output many times more than along the others. This is
        related to the input factor of K-FAC (Martens and Grosse, 2015), but is estimated once.
        """
        input_of_weights = {
            node.inputs[1].name: node.inputs[0].name
            for node, _ in self._tuned_inputs
            if node.op == "Conv" and node.attrs.get("group", 1) == 1
        }
        moments: dict[str, Any] = dict.fromkeys(input_of_weights.values(), 0)

        def accumulate_moments(name: str, value: Tensor) -> Tensor:
            if name in moments:
                rows = value.movedim(1, -1).flatten(0, -2)
                # On the CPU, because some devices have no float64.
                rows = rows[:: len(rows) // _MAX_MOMENT_ROWS | 1].cpu().double()
                moments[name] += rows.T @ rows
            return value

        for feed in feeds:
            self(feed, hook=accumulate_moments)
        for index, (node, _) in enumerate(self._tuned_inputs):
            if node.inputs[1].name in input_of_weights:
                # Whitening leaves spatial correlation, whose effect grows with the fan-in.
                self._update_scales[index] *= (
                    min(_FULL_RATE_FAN_IN / node.inputs[1].values[0].size, 1) ** 0.5
                )
        for weights, name in input_of_weights.items():
            eigenvalues, eigenvectors = torch.linalg.eigh(moments[name])
            gains = (eigenvalues / (eigenvalues.mean() + 1e-300) + _WHITENING_DAMPING).rsqrt()
            self._whiteners[weights] = (
                ((eigenvectors * gains) @ eigenvectors.T).float().to(self._executor.device)
            )

    def compute_constants(self) -> dict[str, Tensor]:
        """Return the current value of each tuned constant, by tensor name."""
        constants = {}
        for name, change, scale in zip(self._names, self.changes, self._update_scales, strict=True):
            if name in self._whiteners:
                change = (change.movedim(1, -1) @ self._whiteners[name]).movedim(-1, 1)
            constants[name] = self._original[name] + change * scale
        return constants | {
            name: constants[name].clamp(-MAX_POLE, MAX_POLE) for name in self._poles
        }

    def forward(
        self,
        feed: Mapping[str, Tensor],
        extra_outputs: Sequence[str] = (),
        original: bool = False,
        hook: TensorHook | None = None,
    ) -> dict[str, Tensor]:
        """Run the graph on `feed`, and return its outputs by name.

        Args:
            feed: The inputs, with any number of samples on the first axis.
            extra_outputs: Intermediate tensors to return as well.
            original: Whether to use the constants without their updates.
            hook: Called with each tensor's name and value. Its result replaces the value.
        """
        self._executor.constants = self._original | ({} if original else self.compute_constants())

        def run_batch(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
            intermediates = {}

            def record_tensor(name: str, value: Tensor) -> Tensor:
                value = hook(name, value) if hook else value
                if name in extra_outputs:
                    intermediates[name] = value
                return value

            with autocast_bfloat16(self._executor.device, self._autocast):
                return self._executor(batch, record_tensor) | intermediates

        if self._can_stack:
            return run_batch(feed)
        starts = range(0, len(next(iter(feed.values()))), self._batch_size)
        results = [
            run_batch({name: x[n : n + self._batch_size] for name, x in feed.items()})
            for n in starts
        ]
        return {
            name: torch.cat([torch.atleast_1d(result[name]) for result in results])
            for name in results[0]
        }

    def get_tuned_values(self) -> list[tuple[gs.Node, int, Array]]:
        """Return the node, the input index and the current value of each tuned constant."""
        values = map(to_array, self.compute_constants().values())
        return [
            (node, index, new)
            for (node, index), new in zip(self._tuned_inputs, values, strict=True)
        ]

    def write_back(self) -> None:
        """Store the tuned constants in the graph."""
        for node, index, values in self.get_tuned_values():
            edit.set_input(node, index, values)


def _compute_update_scale(node: gs.Node, index: int) -> Tensor:
    """Return the change in input `index` of `node` that a parameter of 1 stands for."""
    if node.op not in op_traits.WEIGHTED_OPS:
        return torch.tensor(_RECURRENCE_UPDATE_SCALE)
    weights, bias = (tensor.values for tensor in node.inputs[1:])
    if node.op == "ConvTranspose":
        rms = np.sqrt(np.square(weights).mean(keepdims=True))
    else:
        rms = np.sqrt(np.square(weights).mean(tuple(range(1, weights.ndim)), keepdims=True))
    if index == 2:
        rms = np.minimum(rms.reshape(-1) * weights[0].size ** 0.5, np.abs(bias) + bias.std())
    return torch.tensor(rms, dtype=torch.float32)
