"""The solver for equalization scales: it minimizes a sum of squared products of p-norms.

The objective is F(s) = sum over terms of (product over the term's norms of ||v||_p)^2, where each
element of v is a coefficient times a ratio of two scales. F is convex in log(s), because the
logarithm of each norm is a log-sum-exp of linear functions.

The derivative of F with respect to log(s[k]) is 2 * (increase[k] - decrease[k]). Each element of a
norm gets the fraction |v|^p / ||v||_p^p of its term's value, and increase[k] and decrease[k] sum
those of the elements that have s[k] in the numerator and in the denominator. The two are equal at
the optimum, so each iteration multiplies s[k] by a small power of decrease[k] / increase[k].
"""

from typing import NamedTuple

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.transforms.channel_dependencies import FIXED_CLASS

MAX_NORM_ORDER = 6.0
"""The order of the p-norm that approximates a maximum over channels.

Higher is closer to the maximum, but converges more slowly, and leaves less headroom in channels of
low sensitivity.
"""
_DAMPING = MAX_NORM_ORDER + 4
"""The inverse of the update's exponent. Higher converges more slowly, and lower can oscillate.

The ratio of a p-norm's derivative to a 2-norm's varies as the scale to the power p + 2.
"""
_ITERATION_COUNT = 40
"""More iterations converge further along long chains of layers, and take longer."""
_MAX_LOG_SCALE = np.log(2.0**14)
"""Bounds each |log(s)|. Higher equalizes more extreme channels, but amplifies inactive ones."""
_MIN_EXPONENT = -200
"""The floor on the arguments of exp, which prevents underflow."""


class ScaledNorm(NamedTuple):
    """The p-norm of `coefficients * scales[numerator] / scales[denominator]`.

    Attributes:
        order: The p of the norm.
        coefficients: A vector of non-negative values.
        numerator: The class index for each coefficient. The scale of `FIXED_CLASS` is 1.
        denominator: The same, for the scale that divides it.
    """

    order: float
    coefficients: Array
    numerator: Array | int = FIXED_CLASS
    denominator: Array | int = FIXED_CLASS


type NoiseTerm = list[ScaledNorm]
"""The noise from one quantization scale, which is the square of the product of these norms."""


def solve_log_scales(terms: list[NoiseTerm], class_count: int) -> Array:
    """Return the natural logarithm of each class's scale that minimizes the sum of `terms`."""
    # The elements of all norms are concatenated, and reduced by segment.
    norms = [norm for term in terms for norm in term]
    term_by_norm = np.repeat(np.arange(len(terms)), [len(term) for term in terms])
    lengths = np.array([norm.coefficients.size for norm in norms])
    norm_by_element, starts = np.repeat(np.arange(len(norms)), lengths), lengths.cumsum() - lengths
    orders = np.array([norm.order for norm in norms])
    coefficients = np.concatenate([norm.coefficients for norm in norms]).astype(np.float64)
    log_coefficients = np.log(coefficients + 1e-30)
    numerators = np.concatenate(
        [np.broadcast_to(norm.numerator, norm.coefficients.shape) for norm in norms]
    )
    denominators = np.concatenate(
        [np.broadcast_to(norm.denominator, norm.coefficients.shape) for norm in norms]
    )

    log_scales = np.zeros(class_count)
    for _ in range(_ITERATION_COUNT):
        log_elements = log_coefficients + log_scales[numerators] - log_scales[denominators]
        log_powers = log_elements * orders[norm_by_element]
        # A log-sum-exp gives each norm, and the sum of their logarithms each term.
        maxima = np.maximum.reduceat(log_powers, starts)
        powers = np.exp(np.maximum(log_powers - maxima[norm_by_element], _MIN_EXPONENT))
        power_sums = np.add.reduceat(powers, starts)
        log_terms = np.bincount(term_by_norm, 2 * (maxima + np.log(power_sums)) / orders)
        relative_terms = np.exp(np.maximum(log_terms - log_terms.max(), _MIN_EXPONENT))

        contributions = powers * (relative_terms[term_by_norm] / power_sums)[norm_by_element]
        decrease = np.bincount(denominators, contributions, class_count) + 1e-300
        increase = np.bincount(numerators, contributions, class_count) + 1e-300
        log_scales = log_scales + np.log(decrease / increase) / _DAMPING
        log_scales = log_scales.clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        log_scales[FIXED_CLASS] = 0
    return log_scales
