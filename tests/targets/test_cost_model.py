from isp2npu_targets import cost_model


def test_only_wide_layers_require_block_aligned_groups():
    assert cost_model.get_group_alignment(47) == 1
    assert cost_model.get_group_alignment(48) == cost_model.CHANNEL_BLOCK_SIZE


def test_horizontal_fusion_requires_saved_reads_to_exceed_slicing_cost():
    assert cost_model.is_horizontal_fusion_profitable(4, input_size=100, output_size=100)
    assert not cost_model.is_horizontal_fusion_profitable(3, input_size=100, output_size=100)
