"""The VisionISP blocks in order, from the camera's frame over the link to the backbone's input."""

import torch
from torch import Tensor, nn

from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal
from isp2npu_models.visionisp.denoiser import Denoiser
from isp2npu_models.visionisp.filters import reduce_bit_depth, to_bytes
from isp2npu_models.visionisp.link_codec import Expander, LinkEncoder
from isp2npu_models.visionisp.options import Design
from isp2npu_models.visionisp.scalers import (
    FeatureExtractor,
    Size,
    resize_antialiased,
    split_scale_factor,
)
from isp2npu_models.visionisp.vltm import OUTPUT_BITS, Vltm, compute_luma, shift_bit_depth


class FrontEnd(nn.Module):
    """The front end as a torch module: `FrontEnd(Design.of({"bits": 2}))(frames)`.

    Frames are NCHW RGB floats that hold the sensor's raw values. The result is RGB in 0..255.
    """

    def __init__(self, design: Design):
        """Create the untrained blocks that `design` asks for."""
        super().__init__()
        self.design = design
        self.denoiser = Denoiser(design.noise or 0.01) if design.denoise else None
        self.vltm = Vltm(design.curve) if design.vltm else None
        factors = split_scale_factor(design.scale, design.kernel) if design.has_tvs else []
        self.features = nn.ModuleList(FeatureExtractor(design, factor) for factor in factors)
        colours = 1 if design.grey else 3
        groups = colours if design.fusion == "grouped" else 1
        self.fusions = nn.ModuleList(
            LinkEncoder(design.features, 3, 8, groups=groups) for _ in factors[1:]
        )
        if factors:
            self.fusions.append(
                LinkEncoder(
                    design.features, colours, design.bits, design.mosaic, 0, groups, design.packed
                )
            )
        elif design.mosaic > 1:
            self.fusions.append(
                LinkEncoder(colours, colours, design.bits, design.mosaic, 1, 1, design.packed)
            )
        self.expander = Expander(design)

    def compute_link_size(self, frame_size: Size) -> Size:
        """Return the link's height and width for a frame of `frame_size`."""
        return _downscale_size(frame_size, self.design.scale)

    def forward(self, frames: Tensor, bits: int = 8, denoise: bool = True) -> Tensor:
        """Encode and decode `frames` of `bits` bits. `denoise=False` skips the denoiser."""
        size = (frames.shape[2], frames.shape[3])
        colours = 1 if self.design.grey else 3
        identity = torch.eye(colours).to(frames), torch.zeros(colours).to(frames)
        frames, bits = self.denoise(frames, bits) if denoise else (frames, bits)
        return self.decode(
            self._encode_denoised(frames, size, bits, TORCH_BACKEND) - self.centre, size, identity
        )

    @property
    def centre(self) -> int:
        """The midpoint of the link's values, which the accelerator subtracts."""
        return 1 << self.design.bits - 1

    def denoise(self, x: Signal, bits: int, ops: Backend = TORCH_BACKEND) -> tuple[Signal, int]:
        """Return the denoised frame and its bit depth. Without a denoiser, both are unchanged."""
        if self.denoiser is None:
            return x, bits
        with ops.name_scope("denoiser"):
            working_bits = max(bits, OUTPUT_BITS)
            return self.denoiser(
                shift_bit_depth(ops, x, bits, working_bits), working_bits, ops
            ), working_bits

    def encode(
        self, frames: Signal, size: Size, bits: int = 8, ops: Backend = TORCH_BACKEND
    ) -> Signal:
        """Run the ISP's blocks, and return the link's values, from 0 to 2 ** design.bits - 1."""
        denoised, bits = self.denoise(frames, bits, ops)
        return self._encode_denoised(denoised, size, bits, ops)

    def _encode_denoised(self, x: Signal, size: Size, bits: int, ops: Backend) -> Signal:
        design, link = self.design, self.compute_link_size(size)
        if self.vltm is not None:
            with ops.name_scope("vltm"):
                x, bits = self.vltm(x, bits, ops), OUTPUT_BITS
        if design.has_tvs:
            x = to_bytes(ops, x, bits)
            factors = split_scale_factor(design.scale, design.kernel)
            for index, factor in enumerate(factors):
                out_size = link if index == len(factors) - 1 else _downscale_size(size, factor)
                with ops.name_scope(f"tvs{index}"):
                    x = self.features[index](ops, x, size, out_size)
                    with ops.name_scope("fusion"):
                        x, size = self.fusions[index](ops, x, out_size), out_size
            return x
        if design.grey:
            x = compute_luma(ops, x)
        if link != size:
            with ops.name_scope("resize"):
                x, bits = resize_antialiased(ops, to_bytes(ops, x, bits), size, link), 8
        with ops.name_scope("mosaic" if self.fusions else "shift"):
            if self.fusions:
                return self.fusions[0](ops, to_bytes(ops, x, bits), link)
            return reduce_bit_depth(ops, x, bits, design.bits)

    def decode(
        self,
        centred: Signal,
        frame_size: Size,
        input_transform: tuple[Tensor, Tensor],
        ops: Backend = TORCH_BACKEND,
    ) -> Signal:
        """Run the accelerator's part. `Expander.forward` describes `input_transform`."""
        link = self.compute_link_size(frame_size)
        with ops.name_scope("expander"):
            return self.expander(
                ops, centred, link, frame_size if self.design.restore else link, input_transform
            )


def _downscale_size(size: Size, factor: float) -> Size:
    return max(round(size[0] / factor), 1), max(round(size[1] / factor), 1)
