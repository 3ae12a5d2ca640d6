"""Two interchangeable backends, so that each block's arithmetic is written once.

`TorchBackend` computes it with gradients, for training. `OnnxBackend` writes it as ONNX nodes, for
compilation. Signals are NCHW. Integer signals are int32 in a graph, and floats with integer values
in torch.
"""

from typing import Any

from isp2npu_models.backends.onnx_backend import OnnxBackend, OnnxTensor
from isp2npu_models.backends.torch_backend import TORCH_BACKEND, TorchBackend, round_ste

__all__ = [
    "TORCH_BACKEND",
    "Backend",
    "OnnxBackend",
    "OnnxTensor",
    "Signal",
    "TorchBackend",
    "round_ste",
]

type Backend = TorchBackend | OnnxBackend
type Signal = Any
"""A torch Tensor or an OnnxTensor. Both have + - * / **, abs, slicing, `clamp` and `relu`."""
