"""The geometry of the trainable vision scaler."""

from isp2npu_models.visionisp.scalers import compute_sampling_points, split_scale_factor


def test_stride_pattern_matches_paper():
    assert (compute_sampling_points(20, 8) + 1).tolist()[:7] == [1, 4, 6, 9, 11, 14, 16]
    assert split_scale_factor(8, 7) == [4, 2] and split_scale_factor(6, 7) == [6]
