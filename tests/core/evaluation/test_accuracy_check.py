"""The accuracy check that ends a compilation."""

import onnx
import pytest

import isp2npu
from helpers.evaluation_models import (
    build_detector,
    build_mask_model,
    compile_fast,
    generate_images,
)
from helpers.graph_builder import GraphBuilder, build_classifier, generate_feeds


@pytest.mark.parametrize("build_model", [build_detector, build_mask_model])
def test_validation_set_without_objects_is_extended_with_calibration_samples(build_model):
    model = build_model()
    check = compile_fast(model, generate_images(32, 2)).check
    assert check.passed and (check.samples, check.extra_samples) == (2, 2)
    (failure,) = compile_fast(model, generate_images(12, 0)).check.failures
    assert "finds nothing in the samples" in failure


def test_dynamic_size_with_a_front_end_is_checked(shell):
    builder = GraphBuilder((1, 3, "h", "w"))
    onnx.save(builder.model(builder.conv(builder.x, 3, 4)), "dynamic.onnx")
    options = "--calib images --std 255 --size 16,16 --pass visionisp -o out.onnx"
    assert "SNR is" in shell(f"compile dynamic.onnx {options} --min-snr 150", 1).stderr
    shell("verify dynamic.onnx out.onnx --data images --min-snr 3")


def test_changed_interface_fails_unless_accepted():
    class Rename(isp2npu.Pass):
        def run(self, graph, context):
            graph.outputs[0].name = "scores"

    model = build_classifier()
    assert not compile_fast(model, generate_feeds(model), passes=[Rename()]).passed
    assert compile_fast(model, generate_feeds(model), passes=[Rename()], min_snr=0).passed
