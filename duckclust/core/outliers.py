"""The outlier score: the fraction of fitted rows that were nearer to their cluster."""

from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel

QUANTILE_STEP = 0.005  # Bounds the error of an interpolated score, with about 200 stored points.
# Even steps, then finer ones in the far tail, where outliers must be distinguished.
_QUANTILES = np.concatenate([np.arange(200) / 200, 1 - np.geomspace(0.004, 0.00001, 12), [1.0]])


class OutlierScale(NamedTuple):
    """Points of the piecewise linear map from a distance to the fraction of fitted rows that were strictly nearer."""

    distances: Array
    fractions: Array

    @classmethod
    def fit(cls, distances: Array, weights: Array) -> OutlierScale:
        is_finite = np.isfinite(distances)
        value_weights: Array
        if len(weights) and weights.min() == weights.max():  # Counting needs no argsort, which is several times slower.
            values, value_weights = np.unique(distances[is_finite], return_counts=True)
        else:
            values, value_indices = np.unique(distances[is_finite], return_inverse=True)
            value_weights = np.bincount(value_indices, weights[is_finite])
        fractions = (np.cumsum(value_weights) - value_weights) / value_weights.sum()
        if len(values) <= len(_QUANTILES):
            return cls(values, fractions)
        knots = np.searchsorted(fractions, _QUANTILES, side="right") - 1
        # The curve jumps after a distance that many rows share, so the next distance is a knot too.
        after_ties = knots[value_weights[knots] > QUANTILE_STEP * value_weights.sum()] + 1
        knots = np.unique(np.minimum(np.concatenate([knots, after_ties]), len(values) - 1))
        return cls(values[knots], fractions[knots])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> OutlierScale:
        return cls(np.array(stored["distances"], float), np.array(stored["shares"], float))

    def to_json(self) -> dict[str, Any]:
        return {"distances": self.distances.tolist(), "shares": self.fractions.round(7).tolist()}

    def compute_scores(self, distances: Array) -> Array:
        scores = np.empty(len(distances))
        interpolate_scores(self.distances, self.fractions, distances, np.empty(len(distances), np.uint32), scores)
        return scores


@nonallocating_kernel
def interpolate_scores(knots: Array, fractions: Array, distances: Array, lower_knots: Array, scores: Array) -> None:
    """Like `np.interp`, with 1 past the last knot. All rows' binary searches advance together, without branches."""
    remaining = last = len(knots) - 1
    for row in range(len(distances)):
        lower_knots[row] = 0
    while remaining > 1:
        half = remaining // 2
        midpoints = knots[half:]
        for row in range(len(distances)):
            lower_knots[row] += half * (midpoints[lower_knots[row]] <= distances[row])
        remaining -= half
    for row in range(len(distances)):
        distance, lower = distances[row], lower_knots[row]
        if last < 0 or not distance <= knots[last]:
            scores[row] = 1.0
        elif distance <= knots[0]:
            scores[row] = fractions[0]
        else:
            position = (distance - knots[lower]) / (knots[lower + 1] - knots[lower])
            scores[row] = fractions[lower] + (fractions[lower + 1] - fractions[lower]) * position
