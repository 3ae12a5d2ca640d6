"""The consistency of the operator trait table."""

import onnx
import pytest

from isp2npu.graph import op_traits
from isp2npu.graph.op_traits import Trait, select_ops


def test_every_listed_operator_is_an_onnx_operator_or_internal():
    unknown = {op_type for op_type in op_traits.OP_TRAITS if not onnx.defs.has(op_type)}
    assert unknown - {"Swish"} == {op_traits.TABLE, op_traits.RECURRENCE}  # Swish needs opset 24.


@pytest.mark.parametrize(
    ("trait", "implied_trait"),
    [
        (Trait.OPT_IN, Trait.ACCELERATOR),
        (Trait.SHARED_SCALE, Trait.ACCELERATOR),
        (Trait.FUSES_ACTIVATION, Trait.ACCELERATOR),
        (Trait.INDEX_OUTPUT, Trait.ACCELERATOR),
        (Trait.WEIGHTED, Trait.MAC),
        (Trait.RESHAPE, Trait.REARRANGEMENT),
        (Trait.REARRANGEMENT, Trait.DATA_MOVEMENT),
        (Trait.DATA_MOVEMENT, Trait.SHARED_SCALE),
        (Trait.UNARY_FUNCTION, Trait.ELEMENTWISE),
    ],
)
def test_trait_implies_more_general_trait(trait, implied_trait):
    assert select_ops(trait) <= select_ops(implied_trait)


@pytest.mark.parametrize("trait", [Trait.SHARED_SCALE, Trait.FUSES_ACTIVATION, Trait.WEIGHTED])
def test_index_operators_have_no_trait_that_needs_an_output_scale(trait):
    assert not select_ops(Trait.INDEX_OUTPUT | trait)


def test_shared_scale_operators_do_not_fuse_activations():
    assert not select_ops(Trait.SHARED_SCALE | Trait.FUSES_ACTIVATION)
