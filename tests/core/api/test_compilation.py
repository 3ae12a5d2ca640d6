"""`compile` as a Python function."""

import json

import isp2npu
from helpers.graph_builder import build_classifier, compile_model


def test_interface_change_skips_accuracy_check():
    class Rename(isp2npu.Pass):
        def run(self, graph, context):
            graph.outputs[0].name = "scores"

    result = compile_model(build_classifier(), passes=[Rename()])
    assert (
        result.model.graph.output[0].name == "scores" and "not checked" in result.check.warnings[0]
    )


def test_to_dict_excludes_model_and_artifacts():
    result = compile_model(build_classifier(), effort="fast")
    result.artifacts[".bin"] = b"content"
    assert not {"model", "artifacts"} & json.loads(json.dumps(result.to_dict())).keys()
