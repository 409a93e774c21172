"""Undoes coarse rounding, which would make each value of a column a cluster of its own."""

import numpy as np
lazy from scipy.spatial import KDTree

from duckclust.core import Array
from duckclust.core.scaling import Scale

MIN_LEVELS = 5  # A column with fewer values is a flag or a code, whose values are real groups.
MAX_PROBES = 64  # Points whose median neighbor distance stands for the sample's.


def _find_step(values: Array) -> float:
    """Returns the spacing of a column whose values lie mostly on a regular grid, or 0."""
    steps = np.diff(np.unique(values))
    if len(steps) < MIN_LEVELS - 1:
        return 0.0
    step = np.quantile(steps, 0.5, method="lower")
    return float(step) if np.isclose(steps, step, rtol=1e-3, atol=0).mean() > 0.5 else 0.0


def dither_coarse_columns(scaled: Array, scale: Scale, neighbor_count: int, seed: int) -> Array:
    """Spreads values over their rounding step, where that is no less than the distance to `neighbor_count` points."""
    points = scale.inverse_transform(scaled)
    steps = np.array([_find_step(values) for values in points.T])
    if not steps.any():
        return scaled
    probes = slice(None, None, -(-len(points) // MAX_PROBES))
    radius = np.median(KDTree(scaled).query(scaled[probes], [min(neighbor_count, len(points))])[0])
    scaled_steps = (scale.transform(points[probes] + steps) - scaled[probes]).max(0)
    is_coarse = (steps > 0) & (scaled_steps >= 0.999 * radius)  # The factor allows for floating-point error.
    offsets = steps * (np.random.default_rng(seed).random(points.shape) - 0.5)
    return np.where(is_coarse, scale.transform(points + offsets), scaled)
