"""Suggestions for reducing the quantization error of a layer."""

from isp2npu.evaluation.layer_errors import LayerError
from isp2npu.runtime.compiled_model import CompiledModel

_NEGLIGIBLE_ERROR_SNR = 30
"""In dB. A layer above this has only the rounding error that is normal at 8 bits."""
_MAX_SUGGESTIONS = 3


def get_layer_advice(layer: LayerError, compiled: CompiledModel) -> str:
    """Return the first few suggestions that apply to `layer` and the recipe of `compiled`."""
    metadata = compiled.metadata
    recipe, profile = metadata.recipe, metadata.profile
    if layer.snr > _NEGLIGIBLE_ERROR_SNR:
        return "None: this is the normal rounding error of 8-bit quantization."
    has_camera = any(sensor.kind == "camera" for sensor in metadata.sensors.values())
    has_fir_iir = any(name.startswith("fir-iir:") for name in recipe.passes)
    is_applicable = {
        "specify the input normalization with --mean and --std": metadata.scaling_is_assumed,
        "calibrate on representative samples with --calib": recipe.calib is None,
        "train the front end on your images, with --finetune": has_camera,
        "give fir-iir a larger budget": has_fir_iir,
        "--effort max": recipe.effort != "max",
        "set it to 16 bits, under [nodes] in a recipe": profile.activations.other_bits == 16,
        "run it on the host, under [nodes] in a recipe": True,
    }
    suggestions = [text for text, applies in is_applicable.items() if applies]
    return f"Try: {'; '.join(suggestions[:_MAX_SUGGESTIONS])}."
