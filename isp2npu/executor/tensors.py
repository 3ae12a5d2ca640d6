"""Conversion between numpy arrays and torch tensors."""

import torch
from torch import Tensor

from isp2npu.support.typing import Array


def to_tensor(value: Array | Tensor, device: str = "cpu") -> Tensor:
    """Return `value` on `device`, in channels-last memory format if its rank is 4.

    The result shares memory with `value` where possible.
    """
    if not isinstance(value, Tensor):
        is_shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        value = torch.from_numpy(value if is_shareable else value.copy())
    value = value.to(device)
    return value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value


def to_array(value: Tensor) -> Array:
    """Return `value` as a contiguous array. numpy has no bfloat16, so that becomes float32."""
    value = value.detach().cpu().contiguous()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
