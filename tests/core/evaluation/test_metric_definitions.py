import numpy as np
import pytest

from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.evaluation.tasks.classification import ClassAccumulator


def test_snr_and_kl_match_their_definitions():
    random = np.random.default_rng(0)
    expected = random.normal(size=(4, 50)) + np.arange(4)[:, None]
    actual = expected + 0.1 * random.normal(size=expected.shape)
    accumulator, from_logits, from_probabilities = (
        ErrorAccumulator(),
        ClassAccumulator(),
        ClassAccumulator(),
    )
    for row in zip(expected, actual, strict=True):
        accumulator.add(*row)
    assert accumulator.snr == pytest.approx(
        10 * np.log10(expected.var() / np.mean((actual - expected) ** 2))
    )
    assert accumulator.max_abs_error == np.abs(actual - expected).max()
    expected_probabilities, actual_probabilities = (
        np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (expected, actual)
    )
    from_logits.add(expected, actual)
    from_probabilities.add(expected_probabilities, actual_probabilities)
    assert [from_logits.kl, from_probabilities.kl] == pytest.approx(
        [
            (expected_probabilities * np.log(expected_probabilities / actual_probabilities))
            .sum(1)
            .mean()
        ]
        * 2
    )
    accumulator.add(expected, np.full_like(expected, np.nan))
    assert accumulator.snr < 0
