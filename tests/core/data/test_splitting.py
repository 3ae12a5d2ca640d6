import pytest

from isp2npu.data.splitting import shuffle_indices, split_dataset


@pytest.mark.parametrize(("item_count", "expected_count"), [(2, 1), (23, 2), (24, 3), (100, 4)])
def test_validation_size_is_clamped(item_count, expected_count):
    indices = shuffle_indices(item_count, seed=1)
    split = split_dataset(indices, validation_divisor=8, max_validation_count=4)
    assert len(split.validation) == expected_count
    assert split.validation + split.training == indices
    assert sorted(indices) == list(range(item_count))


def test_single_item_is_in_both_sets():
    split = split_dataset(["a"], validation_divisor=8, max_validation_count=4)
    assert split.training == split.validation == ["a"]
