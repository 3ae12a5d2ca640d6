"""The single-node conformance cases of ONNX's backend test suite."""

import warnings
from functools import cache


@cache
def load_node_test_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)
