"""Small float networks, trained and exported with plain torch, as inputs for the passes."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

type Batch = tuple[Tensor, Tensor, Tensor | float]
"""Inputs, targets, and the weight of each element's error."""

_LARGE_KERNEL_INIT_GAIN = 0.03
"""Training does not remove the noise of a large random initialization from a large kernel."""


def build_conv_stack(*channel_counts: int, kernel_size: int = 3) -> nn.Sequential:
    """Return convolutions with ReLUs between them, and no skip connection."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(channel_counts):
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
        gain = 1 if kernel_size == 3 else _LARGE_KERNEL_INIT_GAIN
        nn.init.kaiming_normal_(convolution.weight).data *= gain
        layers += [convolution, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class UNet(nn.Module):
    """A U-Net with one input and one output channel."""

    def __init__(self, channel_counts: tuple[int, ...] = (16, 24, 32)):
        """Create one resolution level for each of `channel_counts`."""
        super().__init__()
        self.encoder = nn.ModuleList(
            build_conv_stack(in_channels, out_channels, out_channels)
            for in_channels, out_channels in pairwise((1, *channel_counts))
        )
        self.decoder = nn.ModuleList(
            build_conv_stack(in_channels + out_channels, out_channels)
            for in_channels, out_channels in pairwise(channel_counts[::-1])
        )
        self.head = nn.Conv2d(channel_counts[0], 1, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """Map a batch [N, 1, H, W] to one of the same shape."""
        skips: list[Tensor] = []
        for block in self.encoder:
            x = block(functional.max_pool2d(x, 2) if skips else x).relu()
            skips.append(x)
        for block, skip in zip(self.decoder, skips[-2::-1], strict=True):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1)).relu()
        return self.head(x)


def train_network(
    path: Path,
    create_network: Callable[[], nn.Module],
    draw_batch: Callable[[np.random.Generator], Batch],
    step_count: int,
    learning_rate: float = 2e-3,
) -> Path:
    """Train a network with a weighted L1 loss and export it to `path`, unless that file exists."""
    if path.exists():
        return path
    torch.manual_seed(0)
    network, random = create_network(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=step_count, pct_start=0.1
    )
    for _ in range(step_count):
        inputs, targets, weights = draw_batch(random)
        optimizer.zero_grad()
        ((network(inputs) - targets).abs() * weights).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
    return export_network(network, (1, *inputs.shape[1:]), path)


def export_network(network: nn.Module, shape: tuple[int, ...], path: Path) -> Path:
    """Export `network` to the ONNX file `path`, with a dynamic batch size, height and width."""
    torch.onnx.export(
        network.eval(),
        (torch.zeros(shape),),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={name: {0: "batch", 2: "height", 3: "width"} for name in ("x", "y")},
    )
    return path
