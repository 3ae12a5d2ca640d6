"""The reasons for which partitioning assigns a node to the host."""

from enum import StrEnum

type HostAssignments = dict[str, str]
"""`Context.host`: the reason for each node that is not on the accelerator, by node name."""


class HostReason(StrEnum):
    """A built-in reason for running a node on the host. Its value is the text that users see.

    `Context.host` also holds plain strings: reasons that name an operator or a limit, and those of
    users' passes. Code that depends on a reason compares members by identity, so the wording of a
    value never affects partitioning.
    """

    RECIPE_OVERRIDE = "the recipe sets host = true for this node"

    # Operator support.
    NON_FLOAT_DATA = "it operates on shapes, indices or a data type other than float32"
    CONSTANT_DATA = "all of its data inputs are constant"
    INFINITE_CONSTANT = "it has a constant input that is not finite"
    PRELU_SLOPES = "PRelu's slopes are not constants of magnitude at most 127"
    CONVOLUTION_RANK = "the accelerator supports only 1-D and 2-D convolutions"
    RESIZE_MODE = "the accelerator supports only basic nearest and linear Resize"
    RESIZE_RANK = "a linear Resize on the accelerator needs an input of rank 4"

    # Dynamic range.
    MASKED_SOFTMAX = "masked Softmax logits have too wide a range for one 8-bit scale"
    RESIDUAL_STREAM = "it is a residual sum whose consumers are all on the host"
    SIZE_DEPENDENT = "its range grows with the input size, so any fixed scale would saturate"

    # Post-processing.
    DECODING = "it decodes outputs whose ranges differ too much for one 8-bit scale"
    PROBABILITIES = "output probabilities need more than 8 bits of precision"
    DOWNSTREAM_OF_HOST = "it is downstream of a host node, and no learned layer follows it"
    UPSTREAM_OF_HOST = "it is elementwise and feeds only host nodes, where it is more precise"

    # Partition boundaries.
    NO_MACS = "its subgraph is adjacent to host nodes and has no MACs to justify a round trip"
    UNQUANTIZED_INDEX_INPUT = "it computes indices from a tensor that is not on the accelerator"
    LINK_CENTRING = "it centres the link's integer values, which need no requantization"
    OPTIMIZER_BARRIER = "it is a copy that stops onnxruntime from moving the quantization boundary"
