"""Exports classifiers and runs the other quantizers, in an environment without isp2npu.

peers.py export TIMM_OR_HUB_NAME OUT.onnx
peers.py nncf|aimet|onnxruntime MODEL.onnx IMAGES SETTINGS_JSON OUT.onnx
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_MIN_OPSET = 13
"""Per-channel QuantizeLinear needs this opset."""


def export_classifier(name: str, output: str) -> None:
    """Export a pretrained classifier from timm, or from the Hugging Face Hub if `name` has a /."""
    import torch

    if "/" in name:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")
    else:
        import timm

        model = timm.create_model(name, pretrained=True)
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, 3, 224, 224),),
        output,
        dynamo=False,
        opset_version=17,
        input_names=["input"],
        output_names=["logits"],
        dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
    )


def load_image(path: Path, settings: dict) -> np.ndarray:
    """Return an image as a normalized batch of one, preprocessed according to `settings`."""
    image = Image.open(path).convert("L" if settings["grey"] else "RGB")
    height, width = settings["size"]
    if settings["resize"] == "letterbox":
        scale = min(height / image.height, width / image.width)
        resized = image.resize((round(image.width * scale), round(image.height * scale)))
        image = Image.new("RGB", (width, height), (114, 114, 114))
        image.paste(resized)
    pixels = np.atleast_3d(np.asarray(image.resize((width, height))))
    pixels = pixels[..., ::-1] if settings["bgr"] else pixels
    values = (pixels - np.float32(settings["mean"])) / np.float32(settings["std"])
    return np.ascontiguousarray((values if settings["nhwc"] else values.transpose(2, 0, 1))[None])


def quantize_with_nncf(model: Any, feeds: list[dict], output: str) -> None:
    """Run NNCF with its mixed preset, and without the overflow fix."""
    import nncf
    import onnx

    options = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    quantized = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        advanced_parameters=options,
    )
    onnx.save(quantized, output)


def quantize_with_aimet(model: Any, feeds: list[dict], output: str) -> None:
    """Run AIMET's quantization simulation with TF-enhanced ranges, and export it as QDQ."""
    import onnx
    from aimet_onnx import QuantizationSimModel

    simulation = QuantizationSimModel(
        model, quant_scheme="tf_enhanced", config_file="htp_v73", dummy_input=feeds[0]
    )
    simulation.compute_encodings(feeds)
    onnx.save(simulation.to_onnx_qdq(), output)


def quantize_with_onnxruntime(model: Any, feeds: list[dict], output: str) -> None:
    """Run onnxruntime's static quantizer, with per-channel weights and uint8 activations."""
    import onnx
    from onnxruntime import quantization

    class FeedReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(feeds)

        def get_next(self) -> dict | None:
            return next(self.remaining, None)

    prepared_path = f"{output}.prepared.onnx"
    onnx.save(model, prepared_path)
    quantization.quant_pre_process(prepared_path, prepared_path, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared_path,
        output,
        FeedReader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


QUANTIZERS = {
    "nncf": quantize_with_nncf,
    "aimet": quantize_with_aimet,
    "onnxruntime": quantize_with_onnxruntime,
}


def quantize_model(
    tool: str, model_path: str, image_directory: str, settings_json: str, output: str
) -> None:
    """Quantize a model with one of `QUANTIZERS`, calibrated on all of `image_directory`."""
    import onnx

    model, settings = onnx.load(model_path), json.loads(settings_json)
    if model.opset_import[0].version < _MIN_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    constants = {tensor.name for tensor in model.graph.initializer}
    input_name = next(value.name for value in model.graph.input if value.name not in constants)
    paths = sorted(Path(image_directory).iterdir())
    QUANTIZERS[tool](model, [{input_name: load_image(path, settings)} for path in paths], output)


if __name__ == "__main__":
    os.environ.setdefault("NNCF_CI", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if sys.argv[1] == "export":
        export_classifier(*sys.argv[2:])
    else:
        quantize_model(*sys.argv[1:])
