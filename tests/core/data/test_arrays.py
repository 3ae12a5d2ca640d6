import numpy as np

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.graph.source import InputSpec


def read_inputs(shape, data, **preprocessing):
    reader = SampleReader(
        [InputSpec("x", np.dtype(np.float32), shape)], Preprocessing(**preprocessing)
    )
    return [feed["x"] for feed in reader.read_samples(data)]


def test_arrays_load_with_and_without_batch_axis():
    values = np.arange(24.0).reshape(4, 2, 3)
    for data in (values, values[:, None], list(values), iter(values[:, None]), {"x": values}):
        assert np.array_equal(np.concatenate(read_inputs((1, 2, 3), data)), values)
    assert [batch.shape for batch in read_inputs((3, 2, 3), values)] == [(3, 2, 3)] * 2
