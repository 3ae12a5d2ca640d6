"""The accuracy of the shipped front ends."""

import numpy as np
import pytest

import isp2npu
from helpers.camera_data import build_identity_model, generate_frames
from isp2npu.data.noise import add_noise
from isp2npu_models.visionisp.store import SHIPPED_WEIGHTS, StoredFrontEnd

REFERENCE_SNR = {
    "bits2": (16.1, 10.6),
    "bits2-scale2": (15.9, 10.6),
    "bits3": (22.1, 16.6),
    "bits4": (22.1, 22.7),
    "bits4-grey": (21.3, 21.2),
    "bits4-scale2": (22.3, 22.6),
    "bits4-scale2-restore": (13.6, 13.0),
    "bits8-scale2": (33.3, 38.8),
    "noise02": (7.8, 6.1),
    "noise06": (4.2, 1.8),
    "noise12": (3.0, -0.5),
    "noise18": (2.6, -1.6),
}
"""Pixel SNR in dB with the shipped weights, and with a plain resize and shift.

The front ends are trained for a backbone's features. On pixels, those that hold their initial
values (bits4, bits4-scale2 and bits8-scale2) are below the plain link.
"""
TOLERANCE_DB = 0.3
PLAIN_LINK = ",denoise=false,vltm=false,scaler=resize,mosaic=1,expander=0"


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_WEIGHTS.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_shipped_and_plain_links_match_reference_snr(path):
    design = StoredFrontEnd.read(path).design
    size = (96, 96) if design.restore or design.scale == 1 else (192, 192)
    model = build_identity_model((1, 1 if design.grey else 3, 96, 96))
    clean = generate_frames(6, *size)
    noisy = add_noise(clean, design.noise, 255, np.random.default_rng(0))

    def measure_snr(spec):
        result = isp2npu.compile(model, calib=noisy, passes=[spec], std=1, min_snr=-99)
        return isp2npu.verify(model, result.model, clean, noise=design.noise).outputs[0].snr

    actual = measure_snr(design.spec), measure_snr(design.spec + PLAIN_LINK)
    assert actual == pytest.approx(REFERENCE_SNR[path.stem], abs=TOLERANCE_DB)
