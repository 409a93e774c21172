"""Rows drawn from summaries, for the statistical tests that expect a sample of rows."""

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.scaling import Scale
from duckclust.features.profile import draw_unweighted_rows

INTEGER_TOLERANCE = 1e-9  # Per row. Above the rounding error of a mean of integers up to 100,000.


def draw_synthetic_rows(scale: Scale, entries: ClusterFeatures, max_count: int, seed: int) -> Array:
    """Returns an unweighted sample of the rows of scaled `entries`, assuming that each is normal in each column."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(entries.n))  # A systematic sample would follow any periodicity of the stored order.
    indices = order[draw_unweighted_rows(entries.n[order], max_count)]
    deviations = np.sqrt(entries.scatter[indices] / entries.n[indices, None])
    rows = entries.mean[indices] + deviations * random.standard_normal(deviations.shape)
    # In a column of integers, a mix of exact and continuous values would look like groups.
    sums = (entries.mean * scale.divisor + scale.offset) * entries.n[:, None]
    is_integer = (np.abs(sums - sums.round()) < INTEGER_TOLERANCE * entries.n[:, None]).all(0)
    is_integer &= np.ptp(sums / entries.n[:, None], axis=0) > 1 / 2  # Tiny values are all near the integer 0.
    return np.where(is_integer, ((rows * scale.divisor + scale.offset).round() - scale.offset) / scale.divisor, rows)
