"""Calibration statistics: the ranges and sensitivities of the float tensors.

`collection.collect_statistics` is the entry point, and `objective` defines sensitivity.
"""
