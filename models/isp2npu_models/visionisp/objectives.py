"""The losses of a front end: on the backbone's features for the clean frame, or on its pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn
from torch.nn import functional

from isp2npu.data.sensor import Sensor
from isp2npu.executor import to_tensor
from isp2npu_models.training import losses
from isp2npu_models.training.trainable_graph import TrainableGraph, list_weighted_nodes
from isp2npu_models.visionisp.camera import get_input_transform
from isp2npu_models.visionisp.dataset import Batch
from isp2npu_models.visionisp.front_end import FrontEnd

type Loss = Callable[[dict[str, Tensor], list[Any]], Tensor]
"""A user's loss, from the backbone's outputs for a batch and the labels of its samples."""

_CHROMA_WEIGHT = 0.25
"""The weight of chroma errors, which harm networks less than luma errors do."""
_TUNED_FRACTION = 0.6
"""The leading fraction of layers that is fine-tuned. A front end disturbs those most."""
_DISTILLATION_WEIGHT = 1.0
"""The weight of the distillation loss, which regularizes a user's loss on few samples."""


class Objectives(nn.Module):
    """A front end and its backbone. Each public method returns a loss for one batch."""

    def __init__(
        self, front_end: FrontEnd, graph: gs.Graph, camera: tuple[str, Sensor], finetune: bool,
        device: str,
    ):  # fmt: skip
        """Put `front_end` before the input of `graph` that `camera` names and describes."""
        super().__init__()
        layers = list_weighted_nodes(graph)
        tuned = layers[: round(len(layers) * _TUNED_FRACTION)] if finetune else []
        self.front_end = front_end.to(device)
        self.backbone = TrainableGraph(graph, tuned, device, autocast=True)
        self._name, self._sensor = camera
        self._outputs, self._features = (
            losses.list_float_outputs(graph),
            losses.select_feature_maps(graph),
        )
        matrix, offset = (
            torch.from_numpy(part).to(device) for part in get_input_transform(self._sensor)
        )
        self._input_transform, self._device = (matrix, offset), device

    def compute_denoiser_pixel_loss(self, batch: Batch) -> Tensor:
        """Return the RMS error of the denoised frame, which trains for PSNR."""
        denoised, bits = self.front_end.denoise(batch.frames.to(self._device), self._sensor.bits)
        clean = batch.clean.to(self._device) / (1 << self._sensor.bits)
        return functional.mse_loss(denoised / (1 << bits), clean).sqrt()

    def compute_denoiser_feature_loss(self, batch: Batch) -> Tensor:
        """Return the paper's L1 distance between the feature maps of denoised and clean frames."""
        denoised, bits = self.front_end.denoise(batch.frames.to(self._device), self._sensor.bits)
        names = self._features or self._outputs
        actual = self._run_backbone(
            self._preprocess(denoised / (1 << bits - 8)), batch, names, original=True
        )
        return losses.compute_normalized_error(
            actual, self._run_teacher(batch, names), names, power=1
        )

    def compute_link_pixel_loss(self, batch: Batch) -> Tensor:
        """Return the RMS error of the decoded link. It is cheap, as it needs no backbone."""
        actual = self.front_end(batch.clean.to(self._device), self._sensor.bits, denoise=False)
        clean = batch.clean.to(self._device) / (1 << self._sensor.bits - 8)
        errors = (actual - self._resize_and_convert(clean, actual.shape[2:])) / 64
        luma = errors.mean(1, keepdim=True)
        return (luma.square().mean() + _CHROMA_WEIGHT * (errors - luma).square().mean()).sqrt()

    def compute_task_loss(
        self, batch: Batch, loss: Loss | None, labels: Sequence[Any] | None
    ) -> Tensor:
        """Return the distillation loss through the backbone, plus the user's `loss` if given."""
        frames, front_end = batch.frames.to(self._device), self.front_end
        # A small labelled set must not update the link's running mean.
        front_end.train(self.training and loss is None)
        size = (frames.shape[2], frames.shape[3])
        link = front_end.encode(frames, size, self._sensor.bits) - front_end.centre
        actual = self._run_backbone(
            front_end.decode(link, size, self._input_transform), batch, self._features
        )
        expected = self._run_teacher(batch, self._features)
        distillation_loss = losses.compute_distillation_loss(
            actual, expected, self._outputs, self._features
        )
        if loss is None:
            return distillation_loss
        outputs = {name: actual[name].float() for name in self._outputs}
        batch_labels = [] if labels is None else [labels[index] for index in batch.indices]
        return loss(outputs, batch_labels) + _DISTILLATION_WEIGHT * distillation_loss

    def _resize_and_convert(self, rgb: Tensor, size: Sequence[int]) -> Tensor:
        if rgb.shape[2:] != tuple(size):
            rgb = functional.interpolate(rgb, tuple(size), mode="bicubic", antialias=True).clamp(
                0, 255
            )
        if len(self._sensor.mean) == 3:
            return rgb
        return functional.conv2d(
            rgb, torch.from_numpy(self._sensor.colour_matrix).to(rgb)[..., None, None]
        )

    def _preprocess(self, rgb: Tensor) -> Tensor:
        """Return the backbone's input for a frame in 0..255, without any front end."""
        pixels = self._resize_and_convert(
            rgb, self._sensor.get_spatial_size(self._sensor.model_shape)
        )
        return functional.conv2d(
            pixels, self._input_transform[0][..., None, None], self._input_transform[1]
        )

    def _run_backbone(
        self, values: Tensor, batch: Batch, names: list[str], original: bool = False
    ) -> dict[str, Tensor]:
        feed = {name: to_tensor(other, self._device) for name, other in batch.other_inputs.items()}
        feed[self._name] = values.movedim(1, self._sensor.channel_axis)
        return self.backbone(feed, names, original)

    def _run_teacher(self, batch: Batch, names: list[str]) -> dict[str, Tensor]:
        with torch.no_grad():
            clean = batch.clean.to(self._device) / (1 << self._sensor.bits - 8)
            return self._run_backbone(self._preprocess(clean), batch, names, original=True)
