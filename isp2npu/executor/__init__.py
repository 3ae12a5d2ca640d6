"""A differentiable torch executor of ONNX graphs, for calibration and training."""

from isp2npu.executor.interpreter import Executor, evaluate_function, is_differentiable
from isp2npu.executor.operators import POINTWISE_DILATION, apply_recurrence
from isp2npu.executor.settings import configure_torch
from isp2npu.executor.tensors import to_array, to_tensor

__all__ = [
    "POINTWISE_DILATION",
    "Executor",
    "apply_recurrence",
    "configure_torch",
    "evaluate_function",
    "is_differentiable",
    "to_array",
    "to_tensor",
]
