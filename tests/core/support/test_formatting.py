"""Number formatting for tables."""

import pytest

from isp2npu.support.formatting import format_value


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1234567, "1,234,567"), (-1234.6, "-1,235"), (0.123456, "0.1235"), (None, ""), ("a", "a")],
)
def test_format_value(value, expected):
    assert format_value(value) == expected
