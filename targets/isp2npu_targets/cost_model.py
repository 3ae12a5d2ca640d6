"""Cost heuristics for the graph transforms that trade accelerator time for accuracy.

They are rough, and the same for every target. Each transform compares costs only with others in
the same unit:

- Channel groups add operators but no multiply-accumulates (MACs), provided that each group is a
  multiple of the channel block: `get_group_alignment`.
- Channel duplication adds MACs and memory traffic, both counted in MACs: `estimate_tensor_cost`
  and `estimate_weighted_layer_cost`.
- Horizontal fusion replaces repeated reads of an input with slices of an output, both counted in
  elements read: `is_horizontal_fusion_profitable`.
"""

CHANNEL_BLOCK_SIZE = 16
"""The number of channels that an accelerator processes at once. A partial block costs a full one.

A smaller value gives the transforms finer choices, but leaves MAC units idle on wider hardware.
"""
_MIN_ALIGNED_CHANNELS = 48
"""Layers with fewer channels may be split at any channel.

A higher value gives more layers the split with the least noise, and pads more partial blocks.
"""
_TRANSFER_COST = 16
"""The cost of reading or writing one element, in MACs.

A higher value moves channel duplication away from large feature maps, to layers with more MACs.
"""
_SLICE_COST = 2
"""The cost of slicing a tensor, in reads of that tensor. A higher value fuses fewer layers."""


def get_group_alignment(channel_count: int) -> int:
    """Return the multiple of channels at which a layer of `channel_count` outputs may be split."""
    return CHANNEL_BLOCK_SIZE if channel_count >= _MIN_ALIGNED_CHANNELS else 1


def estimate_tensor_cost(element_count: int) -> int:
    """Return the cost, in MACs, of writing an activation tensor once and reading it once."""
    return 2 * _TRANSFER_COST * element_count


def estimate_weighted_layer_cost(weight_count: int, position_count: float) -> float:
    """Return the cost, in MACs, of reading each weight once and using it at every position."""
    return weight_count * (position_count + _TRANSFER_COST)


def is_horizontal_fusion_profitable(group_count: int, input_size: int, output_size: int) -> bool:
    """Return whether one convolution followed by slices costs less than one for each group.

    Args:
        group_count: The number of convolutions, each of which reads the same input.
        input_size: The element count of that input.
        output_size: The element count of all their outputs together.
    """
    return (group_count - 1) * input_size > _SLICE_COST * output_size
