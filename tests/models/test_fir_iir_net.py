"""The FIR-IIR encoder-decoder network."""

import torch

from isp2npu_models.fir_iir_net import FirIirNet


def test_fir_iir_net_has_the_published_size_and_accepts_any_frame_size():
    network = FirIirNet(6, 6)
    assert 45_000 < sum(parameter.numel() for parameter in network.parameters()) < 55_000
    assert network(torch.zeros(1, 6, 37, 53)).shape == (1, 6, 37, 53)
