"""Constants of the additive noise model, which range estimation and the transforms share.

Rounding with a scale s is modelled as independent noise, uniform over an interval of length s. A
channel of sensitivity h then adds h * s^2 / 12 to the relative noise power at the outputs, and the
contributions of all channels and tensors add up.
"""

UNIFORM_VARIANCE_DIVISOR = 12
"""Uniform noise over an interval of length s has the variance s^2 / 12."""
GPTQ_NOISE_FRACTION = 0.3
"""The fraction of the weights' rounding noise that is assumed to remain after GPTQ.

Higher makes the transforms favour the precision of weights over that of activations.
"""
