"""Number formatting shared by the terminal output and the HTML report."""

from typing import Any


def format_value(value: Any) -> str:
    """Format a table cell.

    Integers and floats from 1000 up get thousands separators, smaller floats get four significant
    digits, and None becomes an empty string.
    """
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def format_number(value: float | None, format_spec: str) -> str | None:
    """Format `value` with `format_spec`, and pass None through."""
    return None if value is None else format(value, format_spec)
