"""STIRR (Gibson, Kleinberg and Raghavan, 1998): weights on values, iterated until related values agree in sign.

A basin is the paper's term for a vector with one weight per code.
"""

import math
from collections.abc import Callable

import numpy as np

from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.progress import track_progress

CONVERGENCE_TOLERANCE = 1e-7  # On weights of at most 1. Trades digits of accuracy for iterations.
MIN_NORM = 1e-9  # A smaller Gram-Schmidt residual is rounding error, which must not be scaled up to unit length.
DAMPING = 0.5  # Weight of the previous basins. Stops signs from oscillating; below 1, so it cannot cancel an update.

type BasinUpdate = Callable[[Array], Array]
"""Maps a basin to its value in the next iteration."""


def _combine_other_columns(operation: np.ufunc, identity: float, terms: Array) -> Array:
    """Returns, for each column, `operation` reduced over the `terms` of all other columns."""
    prefixes, suffixes = np.full(terms.shape, identity), np.full(terms.shape, identity)
    for column in range(1, len(terms)):
        prefixes[column] = operation(prefixes[column - 1], terms[column - 1])
        suffixes[-column - 1] = operation(suffixes[-column], terms[-column])
    return operation(prefixes, suffixes)


def make_nonlinear_update(rows: EncodedRows, combine: str, p: float) -> BasinUpdate:
    """Returns the update for `combine` = 'product', 'sp' or 'max', which needs rows and not just pair counts."""

    def update_basin(basin: Array) -> Array:
        identity = float(combine == "product")
        terms = np.append(basin / (np.abs(basin).max() or 1), [identity, identity])
        if combine == "product":
            combined = _combine_other_columns(np.multiply, 1.0, terms[rows.codes])
        elif combine == "max":
            high, low = (_combine_other_columns(ufunc, 0.0, terms[rows.codes]) for ufunc in (np.maximum, np.minimum))
            combined = np.where(high >= -low, high, low)
        else:
            powers = _combine_other_columns(np.add, 0.0, (terms**p)[rows.codes])
            combined = np.copysign(np.abs(powers) ** (1 / p), powers)
        return np.bincount(rows.codes.ravel() + 2, (combined * rows.weights).ravel(), len(terms))[2:]

    return update_basin


@nonallocating_kernel
def _orthonormalize_basin(basins: Array, index: int, offsets: Array) -> None:
    basin = basins[index]
    for column in range(len(offsets) - 1):
        codes, max_magnitude, square_sum = range(offsets[column], offsets[column + 1]), 0.0, 0.0
        for code in codes:
            max_magnitude = max(max_magnitude, abs(basin[code]))
        for code in codes:
            basin[code] /= max_magnitude if max_magnitude else 1.0
        for previous in range(index):
            product = 0.0
            for code in codes:
                product += basin[code] * basins[previous, code]
            for code in codes:
                basin[code] -= product * basins[previous, code]
        for code in codes:
            square_sum += basin[code] * basin[code]
        norm = math.sqrt(square_sum)
        for code in codes:
            basin[code] /= norm if norm > MIN_NORM else math.inf


def _orthonormalize_basins(basins: Array, domains: Domains) -> Array:
    """Applies Gram-Schmidt in place within each column. A column with too few values for a basin gets zeros there."""
    for index in range(len(basins)):
        raise_if_cancelled()
        _orthonormalize_basin(basins, index, domains.offsets)
    return basins


def compute_basins(update: BasinUpdate, domains: Domains, basin_count: int, max_iterations: int, seed: int) -> Array:
    """Returns weights of shape (basin_count, codes). In each basin, the weight of largest magnitude is positive."""
    basins = np.random.default_rng(seed).random((basin_count, domains.code_count))
    basins[0] = 1
    _orthonormalize_basins(basins, domains)
    for _ in track_progress(range(max_iterations), "iterations"):
        updated = _orthonormalize_basins(
            np.array([update(basin) for basin in track_progress(list(basins), "basins")]), domains
        )
        previous, basins = basins, _orthonormalize_basins(updated + DAMPING * basins, domains)
        if np.abs(basins - previous).max() < CONVERGENCE_TOLERANCE:
            break
    signs = np.sign(basins[np.arange(basin_count), np.abs(basins).argmax(1)])
    return basins * signs[:, None] + 0.0  # Adding zero turns -0 into 0.
