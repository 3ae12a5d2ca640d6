"""Selection of the activations' scales and zero points.

`range_estimation.compute_activation_params` is the entry point.
"""
