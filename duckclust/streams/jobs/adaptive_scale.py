"""A scale that follows all the rows of a stream, and changes only when it is clearly wrong."""

from typing import Protocol

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.robust_scaling import fit_column_scale
from duckclust.core.scaling import Scale
from duckclust.features.encoder import SCALE_SAMPLE_ROWS
from duckclust.features.profile import draw_unweighted_rows
from duckclust.features.sentinel_imputation import find_sentinels, impute_sentinels
from duckclust.streams.extreme_rows import deflate_scale, trim_entries
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.summary_scaling import from_summary_units, require_finite_square, to_summary_units

MAX_DIVISOR_RATIO = 1.5  # Far above the sampling error of a typical first batch, whose scale therefore stays.
MIN_DOMINANCE = 10  # Extreme rows are discounted if they multiply a deviation by this much; a long tail does not.
MIN_RELATIVE_DEVIATION = 1e-14  # Below it, a deviation is the rounding error of a constant column.
MIN_VARIANCE_GROWTH = 1.1  # Within one block, to test extreme rows again before the row count has doubled.
MAX_SUMMARY_POINTS = 4096  # Estimates a deviation to about 1%.


def sample_features(scale: Scale, points: Array, weights: Array) -> ClusterFeatures:
    """Returns a systematic sample of `points` with their total weight, in summary units."""
    step = -(-len(points) // MAX_SUMMARY_POINTS)
    sample_weights = weights[::step] * (weights.sum() / weights[::step].sum())
    return ClusterFeatures.from_points(to_summary_units(scale.log_units, points[::step]), sample_weights)


def _sum_features(features: ClusterFeatures) -> ClusterFeatures:
    return features.sum_by_group(np.zeros(len(features.n), np.int64), 1)


def discount_extreme_rows(
    scale: Scale, features: ClusterFeatures, is_tested: Array, min_inflation: float = MIN_DOMINANCE
) -> Scale:
    """Returns `scale` without the effect of a few extreme rows. `features` summarize the rows that it was fitted on."""
    # `features` may be a sample that misses the extreme rows, so every column of `is_tested` is compared.
    trimmed = trim_entries(scale, features, is_tested)._replace(extreme_columns=is_tested)
    return deflate_scale(scale, trimmed, min_inflation=min_inflation)


def add_logarithms(scale: Scale, is_tested: Array, points: Array, weights: Array) -> Scale:
    """Returns `scale` with a logarithm for each skewed, linear column of `is_tested`. Its moments stay to be fitted."""
    sample, log_units = points[draw_unweighted_rows(weights, SCALE_SAMPLE_ROWS)], scale.log_units.copy()
    for index in np.flatnonzero(is_tested & (log_units == 0)):
        log_units[index] = fit_column_scale(sample[:, index], 0).log_unit
    is_unchanged = np.array_equal(log_units, scale.log_units)
    return scale if is_unchanged else Scale("auto", scale.offset, scale.divisor, log_units)


class Summary(Protocol):
    """The summaries of a stream's rows."""

    scale: Scale

    def get_features(self) -> ClusterFeatures:
        """Returns them in the summary units of `scale`."""

    def set_scale(self, scale: Scale) -> None: ...


class ScaleTracker:
    """Adapts the scale of `summary` to the rows of one batch, and records its decisions in `columns`.

    Extreme rows never invalidate a scale. With scale 'auto', they do not determine a new one either.
    """

    def __init__(self, summary: Summary, columns: StreamColumns, compresses_skew: bool = True) -> None:
        self.summary, self.columns, self.compresses_skew = summary, columns, compresses_skew
        self.total: ClusterFeatures | None = None

    def _get_counted_points(self) -> tuple[Array, Array]:
        n, mean, _ = self.summary.get_features()
        return from_summary_units(self.summary.scale.log_units, mean), n

    def impute_points(self, points: Array) -> Array:
        """Returns `points` without sentinel codes."""
        is_tested, known = self.columns.options.is_adjustable, self.columns.sentinels
        self.columns = self.columns.add_sentinels(find_sentinels(points, is_tested, known, self._get_counted_points))
        return impute_sentinels(points, self.columns.sentinels, self._get_counted_points)

    def adapt_scale(self, points: Array, weights: Array, max_magnitude: float) -> None:
        """Sets the scale in which to add `points`, which may be empty."""
        scale, options = self.summary.scale, self.columns.options
        require_finite_square(scale, max_magnitude)
        if not options.is_standardized.any():
            return
        total = self.total or _sum_features(self.summary.get_features())
        # Skew is tested again whenever the row count passes a power of two, which amortizes the cost.
        has_doubled = int(total.n[0] + weights.sum()).bit_length() > int(total.n[0]).bit_length()
        if is_compressed := has_doubled and self._compress_skewed_columns(points, weights):
            scale, total = self.summary.scale, _sum_features(self.summary.get_features())
        summary_points = to_summary_units(scale.log_units, points)
        added = ClusterFeatures.from_groups(summary_points, np.zeros(len(points), np.int64), 1, weights)
        [n], [mean], [scatter] = self.total = total.add(added)
        divisor, deviations = options.remove_weights(scale).divisor, np.sqrt(scatter / n)
        is_measured = options.is_standardized & (deviations > MIN_RELATIVE_DEVIATION * np.abs(mean))
        deviations = np.where(is_measured, deviations, divisor)
        is_too_small, is_too_large = deviations > MAX_DIVISOR_RATIO * divisor, divisor > MAX_DIVISOR_RATIO * deviations
        # Where earlier extreme rows explain the difference, repeating the test below would double an update's time.
        has_grown = scatter * total.n[0] > MIN_VARIANCE_GROWTH * total.scatter[0] * n
        was_too_small = total.scatter[0] > (MAX_DIVISOR_RATIO * divisor) ** 2 * total.n[0]
        is_too_small &= has_grown | ~was_too_small | has_doubled | (not len(points))
        if not (is_compressed or (is_too_small | is_too_large).any()):
            return
        features = self.summary.get_features()
        if len(points):
            features = ClusterFeatures.concatenate([features, sample_features(scale, points, weights)])
        adapted = options.replace_moments(scale, mean, deviations)
        if not (is_compressed or is_too_large.any()):
            trimmed = discount_extreme_rows(adapted, features, options.is_standardized, min_inflation=1).divisor
            if not (trimmed > MAX_DIVISOR_RATIO * divisor).any():
                return
        adapted = options.apply_weights(discount_extreme_rows(adapted, features, options.is_auto))
        require_finite_square(adapted, max_magnitude)
        self.summary.set_scale(adapted)

    def _compress_skewed_columns(self, points: Array, weights: Array) -> bool:
        """Gives a logarithm to each column that has become skewed. Returns False if there is none."""
        if not self.compresses_skew or not (is_tested := self.columns.options.is_adjustable).any():
            return False
        means, counts = self._get_counted_points()
        all_points, all_weights = np.vstack([means, points]), np.append(counts, weights)
        if (scale := add_logarithms(self.summary.scale, is_tested, all_points, all_weights)) is self.summary.scale:
            return False
        self.columns = self.columns.mark_skewed_columns(scale)
        is_new = scale.log_units != self.summary.scale.log_units
        self.summary.set_scale(
            scale._replace(offset=np.where(is_new, 0, scale.offset), divisor=np.where(is_new, 1, scale.divisor))
        )
        return True
