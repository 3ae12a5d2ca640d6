"""Function-preserving transforms that make a graph easier to quantize.

The target has one scale for each activation tensor, so a narrow channel next to a wide one loses
precision. Equalization rescales channels wherever weights can absorb the change. Channel groups
give separate scales where a lookup table prevents that, and channel duplication adds precision to
the most sensitive channels. `channel_dependencies` finds the channels that must change together.
"""
