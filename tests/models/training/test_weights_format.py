import json

import numpy as np
import pytest
import safetensors.numpy

import isp2npu
from isp2npu_models.training.weights import read_weights


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format": 99, "kind": "added"}, "Upgrade"),
        ({"kind": "depth"}, "does not hold"),
        ([], "does not hold"),
    ],
)
def test_weights_version_is_checked_before_kind(header, message, tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({"w": np.zeros(1)}, path, {"isp2npu": json.dumps(header)})
    with pytest.raises(isp2npu.InputError, match=message):
        read_weights(path, "depth")
