"""Compile float ONNX vision and depth models for 8-bit neural accelerators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isp2npu.support.telemetry import disable_telemetry

if TYPE_CHECKING:
    from isp2npu.api.compilation import Compilation, compile
    from isp2npu.api.inference import run
    from isp2npu.api.inspection import inspect, passes, targets
    from isp2npu.api.verification import verify
    from isp2npu.config.profile import Target
    from isp2npu.config.recipe import Recipe
    from isp2npu.demonstration import demo
    from isp2npu.evaluation.results import Verification
    from isp2npu.pipeline.base import Pass
    from isp2npu.pipeline.context import Context
    from isp2npu.runtime.compiled_model import CompiledModel
    from isp2npu.support.errors import InputError, PassError
    from isp2npu.training import Training, train

__all__ = [
    "Compilation",
    "CompiledModel",
    "Context",
    "InputError",
    "Pass",
    "PassError",
    "Recipe",
    "Target",
    "Training",
    "Verification",
    "compile",
    "demo",
    "inspect",
    "passes",
    "run",
    "targets",
    "train",
    "verify",
]

disable_telemetry()

# The names are imported lazily, so that `isp2npu --help` imports neither numpy nor onnx.
_EXPORTS_BY_MODULE = {
    "api.compilation": ("Compilation", "compile"),
    "api.inference": ("run",),
    "api.inspection": ("inspect", "passes", "targets"),
    "api.verification": ("verify",),
    "config.profile": ("Target",),
    "config.recipe": ("Recipe",),
    "demonstration": ("demo",),
    "evaluation.results": ("Verification",),
    "pipeline.base": ("Pass",),
    "pipeline.context": ("Context",),
    "runtime.compiled_model": ("CompiledModel",),
    "support.errors": ("InputError", "PassError"),
    "training": ("Training", "train"),
}


def __getattr__(name: str) -> Any:
    """Import a public name on first access."""
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"isp2npu.{module}"), name)
    raise AttributeError(f"module 'isp2npu' has no attribute {name!r}")
