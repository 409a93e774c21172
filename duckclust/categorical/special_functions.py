"""The few functions of `scipy.special` that a mixture needs. Importing that module takes longer than a small fit."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel


@nonallocating_kernel
def _apply_log_gamma(values: Array) -> None:
    for index in range(len(values)):
        values[index] = math.lgamma(values[index])


def compute_log_gamma(values: Array | float) -> Array:
    result = np.array(values, np.float64, order="C")
    _apply_log_gamma(result.reshape(-1))
    return result


def multiply_by_log(values: Array) -> Array:
    """Returns x ln x, which is 0 for x = 0."""
    return values * np.log(np.where(values == 0, 1.0, values))


@lru_cache(maxsize=4)  # Each column of a table without NULLs has the same count.
def compute_normal_quantiles(count: int) -> Array:
    """Returns the standard normal quantiles of (i + 0.5) / `count`, in ascending order."""
    return np.fromiter(map(NormalDist().inv_cdf, ((np.arange(count) + 0.5) / count).tolist()), float, count)
