"""The accuracy of third-party models, against the values stored in references.toml.

The tests that compile need the benchmarks' data directory in ISP2NPU_DATA. The classifiers also
need the ONNX files that benchmarks/accuracy.py exports to ISP2NPU_WORK (default build/benchmarks).
"""

import os
import tomllib
from pathlib import Path

import pytest

import isp2npu
from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.evaluation.tasks.classification import ClassAccumulator
from isp2npu.graph.session import Session
from isp2npu.graph.source import get_input_specs, read_model

ROOT = Path(__file__).parents[1]
REFERENCES = tomllib.loads((ROOT / "tests/references.toml").read_text("utf-8"))
TOLERANCES = REFERENCES["tolerances"]
IMAGENET_PREPROCESSING = {
    "mean": (123.675, 116.28, 103.53),
    "std": (58.395, 57.12, 57.375),
    "size": (224, 224),
    "resize": "stretch",
}


def read_readme_kl():
    """Return the isp2npu column of the README's KL table, by model."""
    paragraphs = (ROOT / "README.md").read_text("utf-8").split("\n\n")
    (table,) = (text for text in paragraphs if text.startswith("| Model | isp2npu |"))
    rows = (line.split("|")[1:3] for line in table.splitlines()[2:])
    return {name.strip(): float(kl) for name, kl in rows}


def measure_kl(model_path, compiled_model, image_directory):
    """Return the mean KL divergence of `compiled_model` in a default onnxruntime session."""
    model = read_model(model_path)
    reader = SampleReader(get_input_specs(model), Preprocessing(**IMAGENET_PREPROCESSING))
    float_session, session = Session(model), Session(compiled_model, default_kernels=True)
    predictions = ClassAccumulator()
    for feed in reader.read_samples(image_directory):
        predictions.add(float_session(feed)["logits"], session(feed)["logits"])
    return predictions.kl


@pytest.mark.parametrize("name", REFERENCES["models"])
def test_output_snr_matches_reference(real_data, name):
    reference = REFERENCES["model_defaults"] | REFERENCES["models"][name]
    entry = tomllib.loads((real_data / "onnx/models.toml").read_text())[name]
    model_path = real_data / f"onnx/{name}.onnx"
    result = isp2npu.compile(
        model_path,
        calib=real_data / "coco/images/train",
        samples=reference["sample_count"],
        effort=reference["effort"],
        threads=1,
        bgr=entry["channels"] == "bgr",
        **{key: entry[key] for key in ("mean", "std", "size")},
    )
    assert result.passed and not result.warnings
    assert result.after.host_round_trips == reference["host_round_trips"]
    images = sorted((real_data / "flickr/images").iterdir())[: reference["scored_count"]]
    verification = isp2npu.verify(model_path, result.model, images, threads=1)
    assert verification.passed and verification.layers
    snr = {score.name: score.snr for score in verification.outputs}
    assert snr == pytest.approx(reference["snr"], abs=TOLERANCES["snr_db"])


def test_readme_kl_table_equals_references():
    assert read_readme_kl() == {
        reference["readme_name"]: reference["kl"]
        for reference in REFERENCES["classifiers"].values()
        if "readme_name" in reference
    }


@pytest.mark.parametrize("name", REFERENCES["classifiers"])
def test_classifier_kl_matches_reference(real_data, name):
    model_path = Path(os.environ.get("ISP2NPU_WORK", ROOT / "build/benchmarks")) / f"{name}.onnx"
    if not model_path.exists():
        pytest.skip(f"{model_path} does not exist; benchmarks/accuracy.py exports it")
    result = isp2npu.compile(
        model_path, "int8-npu", calib=real_data / "imagenet/calib", **IMAGENET_PREPROCESSING
    )
    assert result.passed
    kl = measure_kl(model_path, result.model, real_data / "imagenet/val")
    assert kl == pytest.approx(REFERENCES["classifiers"][name]["kl"], rel=TOLERANCES["kl_relative"])
