"""`train visionisp`."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import isp2npu
from helpers.camera_data import (
    MEAN_STD,
    NORMALIZATION,
    generate_frames,
)
from helpers.graph_builder import build_classifier
from isp2npu.data.noise import add_noise
from isp2npu_models.training import loop
from isp2npu_models.visionisp.store import StoredFrontEnd

TRAIN_COMMAND = (
    f"train visionisp model.onnx --data images {MEAN_STD} --steps 16 --batch 4 --threads 1"
)


def test_training_lowers_loss_and_weights_compile(shell):
    spec = "visionisp:bits=2,mosaic=1,expander=0"
    phases = json.loads(
        shell(f"{TRAIN_COMMAND} --pass {spec} --finetune -o w.safetensors --json").stdout
    )["phases"]
    assert (
        all(p["after"] <= p["before"] for p in phases) and phases[0]["after"] < phases[0]["before"]
    )
    assert bool(StoredFrontEnd.read(Path("w.safetensors")).backbone) == (
        phases[-1]["after"] < phases[-1]["before"]
    )
    command = f"compile model.onnx --calib images {MEAN_STD} --pass visionisp:weights=w.safetensors"
    assert spec in shell(command).stdout


def test_interrupted_run_resumes_to_identical_weights(shell, monkeypatch):
    command = f"{TRAIN_COMMAND} --pass visionisp:bits=2 --finetune"
    shell(f"{command} -o whole.safetensors")
    compute_gradients, calls = loop._PhaseRunner._compute_gradients, iter(range(100))

    def interrupt_step(runner, step):
        compute_gradients(runner, step)
        if next(calls) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop._PhaseRunner, "_compute_gradients", interrupt_step)
    shell(f"{command} -o resumed.safetensors", 130)
    assert not Path("resumed.safetensors").exists()
    assert "other settings" in shell(f"{command} --seed 1 -o resumed.safetensors", 2).stderr
    shell(f"{command} -o resumed.safetensors")
    assert next(calls) == 17 and not list(Path().glob("*.checkpoint"))
    assert Path("resumed.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


def test_denoiser_trains_on_noisy_and_clean_pairs(shell):
    Path("noisy").mkdir()
    for path in Path("images").iterdir():
        pixels = add_noise(np.asarray(Image.open(path)), 0.02, 255, np.random.default_rng(0))
        Image.fromarray(pixels).save(f"noisy/{path.stem}.bmp")
    command = f"train visionisp model.onnx --data noisy --clean images {MEAN_STD} --steps 36 -o d"
    phases = json.loads(shell(f"{command} --json").stdout)["phases"]
    assert [p["phase"] for p in phases] == ["denoiser on pixels", "denoiser"]
    assert phases[0]["after"] < 0.9 * phases[0]["before"]


def test_custom_loss_receives_labels():
    received_labels = []

    def loss(outputs, labels):
        received_labels.extend(labels)
        return torch.nn.functional.cross_entropy(*outputs.values(), torch.tensor(labels))

    settings = {"loss": loss, "labels": [7] * 12, "steps": 12, **NORMALIZATION}
    result = isp2npu.train("visionisp", build_classifier(), generate_frames(12, 16, 16), **settings)
    assert set(received_labels) == {7} and result.phases[-1]["after"] < result.phases[-1]["before"]
