"""Summary units: the source's units, or their logarithms in the columns with a positive `log_units`.

Summaries are not standardized, so that writing and reading them is lossless.
"""

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.scaling import MAX_MAGNITUDE, Scale


def create_unit_scale(log_units: Array) -> Scale:
    return Scale("auto", np.zeros(len(log_units)), np.ones(len(log_units)), log_units)


def to_summary_units(log_units: Array, points: Array) -> Array:
    return create_unit_scale(log_units).transform(points) if log_units.any() else points


def from_summary_units(log_units: Array, points: Array) -> Array:
    return create_unit_scale(log_units).inverse_transform(points) if log_units.any() else points


def compress_features(log_units: Array, features: ClusterFeatures) -> ClusterFeatures:
    """Estimates the features of the rows' logarithms, in the columns with a positive `log_units`.

    It assumes that each feature's rows are log-normal, and is exact for equal rows.
    """
    if not len(columns := np.flatnonzero(log_units)):
        return features
    n, mean, scatter = features.n[:, None], features.mean.copy(), features.scatter.copy()
    magnitudes, units = np.abs(mean[:, columns]), log_units[columns]
    variances = np.log1p(scatter[:, columns] / n / (units + magnitudes) ** 2)
    mean[:, columns] = np.copysign(np.maximum(np.log1p(magnitudes / units) - variances / 2, 0), mean[:, columns])
    scatter[:, columns] = variances * n
    return ClusterFeatures(features.n, mean, scatter)


def scale_features(scale: Scale, features: ClusterFeatures) -> ClusterFeatures:
    """Returns `features` in the scaled units in which distances are measured, without any time dimension."""
    width = len(scale.divisor)
    mean, scatter = features.mean[:, :width], features.scatter[:, :width]
    return ClusterFeatures(features.n, (mean - scale.offset) / scale.divisor, scatter / scale.divisor**2)


def require_finite_square(scale: Scale, max_magnitude: float) -> None:
    """Raises InputError if squaring could overflow. A later batch can far exceed the values that fixed `scale`."""
    if not scale.log_units.all() and max_magnitude > MAX_MAGNITUDE * min(scale.divisor.min(), 1):
        raise InputError(
            f"the value {max_magnitude:g} is too large to square; filter it out, or fit with scale := 'log'"
        )
