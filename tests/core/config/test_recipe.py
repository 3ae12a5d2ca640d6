import json
from pathlib import Path

import pytest

from isp2npu.pipeline.pass_specs import merge_passes, resolve_pass
from isp2npu_passes.quantize import Quantize


@pytest.mark.parametrize(
    ("base", "overrides", "expected"),
    [
        (["visionisp"], ["quantize:groups=1"], ["visionisp", "quantize:groups=1"]),
        (["visionisp:bits=2,scale=2"], ["visionisp:bits=3"], ["visionisp:bits=3,scale=2.0"]),
        (["quantize:groups=2", "split16"], ["quantize"], ["quantize:groups=2", "split16"]),
        (["quantize:groups=2"], [Quantize(refit=False)], ["quantize:refit=False"]),
        (["split16"], ["split16:bits=9", "split16:bits=10"], ["split16:bits=9", "split16:bits=10"]),
    ],
)
def test_passes_are_merged_by_name(base, overrides, expected):
    assert [str(resolve_pass(spec)) for spec in merge_passes(base, overrides)] == expected


def test_pass_flag_keeps_passes_of_recipe(shell):
    Path("recipe.toml").write_text('passes = ["visionisp"]\nmean = 120\nstd = 60\nsamples = 12')
    result = shell("compile model.onnx --recipe recipe.toml --pass quantize:groups=1 --json")
    assert "visionisp" in json.loads(result.stdout)["passes"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", "hpu"])
@pytest.mark.parametrize("command", ["compile model.onnx", "train depth --generated 2 -o net"])
def test_unusable_device_is_named(shell, command, device):
    assert f"Cannot use the device '{device}'" in shell(f"{command} --device {device}", 2).stderr
