import numpy as np
from PIL import Image

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.graph.source import InputSpec

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read_inputs(shape, data, **preprocessing):
    reader = SampleReader(
        [InputSpec("x", np.dtype(np.float32), shape)], Preprocessing(**preprocessing)
    )
    return [feed["x"] for feed in reader.read_samples(data)]


def test_normalization_channel_order_layout_and_resize_mode(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB_IMAGE).save(path)
    (channels_last,) = read_inputs((1, 6, 8, 3), path, mean=(1, 2, 3), std=2, bgr=True)
    assert np.array_equal(channels_last[0], (RGB_IMAGE[..., ::-1] - np.array([1, 2, 3])) / 2)
    (cropped,) = read_inputs((1, 3, 6, 6), path, std=1, resize="crop")
    assert np.array_equal(cropped[0], RGB_IMAGE[:, 1:7].transpose(2, 0, 1))
    (letterboxed,) = read_inputs((1, 3, 8, 8), path, std=1, resize="letterbox")
    assert (
        np.array_equal(letterboxed[0, :, :6], RGB_IMAGE.transpose(2, 0, 1))
        and (letterboxed[0, :, 6:] == 114).all()
    )
    assert read_inputs((None, 1, None, None), path, std=1)[0].shape == (1, 1, 6, 8)
