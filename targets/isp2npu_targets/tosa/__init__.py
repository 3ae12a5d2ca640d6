"""The TOSA 1.0 emitter: one file for each accelerator segment, for batch 1 and a fixed size.

Each operator's TOSA form is in its module of `isp2npu_targets.operators`.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from isp2npu.backend import Emission, Emulator, Segment
from isp2npu.config.profile import Target
from isp2npu.support.errors import InputError
from isp2npu.support.schema import Schema
from isp2npu.support.typing import Feed
from isp2npu_targets.ir import QuantizedGraph
from isp2npu_targets.tosa import vela
from isp2npu_targets.tosa.diagnosis import diagnose_rejection
from isp2npu_targets.tosa.emit import TracedModel, serialize_segment


class _Options(Schema):
    vela: str | None = None
    """The accelerator configuration for which Vela, if it is installed, estimates the cost."""


class TosaEmitter:
    """The `isp2npu.backend.Emitter` that a profile selects with `[emit.tosa]`."""

    def __init__(self, target: Target, options: Mapping[str, Any]):
        """Validate `options` and the arithmetic of `target`.

        Raises:
            InputError: An option is invalid, tosa-tools is not installed, or TOSA cannot express
                the profile's arithmetic.
        """
        self._options = _Options.parse(options, f"{target.name}: emit.tosa")
        self._arithmetic = target.arithmetic
        if find_spec("tosa_tools") is None:
            raise InputError(
                f"{target.name} writes TOSA, which needs the tosa extra. In the checkout, run "
                "pip install '.[tosa]', or '.[vela]' to get Arm's cycle estimates too."
            )
        if (
            target.activations.bits != 8
            or target.arithmetic.multiplier_bits != 32
            or target.arithmetic.rounding == "half-even"
        ):
            raise InputError(
                f"{target.name}: TOSA output needs 8-bit activations, multiplier_bits = 32, and "
                "half-up or double rounding."
            )

    def emit(self, emulator: Emulator[QuantizedGraph], example: Feed) -> Emission:
        """Serialize each segment at the size of `example`, and compile it with Vela if possible."""
        model = TracedModel.trace(emulator, self._arithmetic, example)
        segments = {
            ".tosa" if len(emulator.segments) == 1 else f".{index}.tosa": segment
            for index, segment in enumerate(emulator.segments)
        }
        emission = Emission(
            {suffix: serialize_segment(model, segment) for suffix, segment in segments.items()}
        )
        if self._options.vela and find_spec("ethosu") and segments:
            _add_vela_results(emission, model, segments, self._options.vela)
        return emission


def _add_vela_results(
    emission: Emission, model: TracedModel, segments: Mapping[str, Segment], configuration: str
) -> None:
    """Add Vela's cost estimate to `emission`, or a failure for each file that Vela rejects."""
    summaries = []
    for suffix, segment in segments.items():
        try:
            summaries.append(vela.run_vela(emission.files[suffix], configuration))
        except vela.VelaError as error:
            emission.failures.append(
                f"Vela did not compile the {suffix} file for {configuration} ({error}). "
                + diagnose_rejection(model, segment, configuration)
            )
    if not emission.failures:
        emission.figures[f"Vela, {configuration}"] = vela.estimate_cost(summaries)
