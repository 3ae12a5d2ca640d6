"""Validated settings: target profiles, recipes and preprocessing."""
