"""Compares each cluster's columns with those of the whole source."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.models.formatting import YEAR_RANGE, format_time
from duckclust.plot.features import CategoricalFeature, Feature, NumericFeature
from duckclust.plot.formatting import format_rounded, format_share
from duckclust.plot.sampling import Sample

MAX_PROFILE_ROWS = 7  # Per cluster; three cards then fit on a printed page.
MAX_BASKET_ITEMS = 6  # A basket is usually the only column.
QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
AXIS_QUANTILES = (0.01, 0.99)  # Of the source; an axis also extends to each cluster's whiskers.
SHARE_DEVIATION = 0.4  # That of a typical indicator. Dividing by each value's own would favor rare values.
CLOCK_SPAN_DAYS = 7  # Times that span less are shown with their time of day.


class ProfileRow(NamedTuple):
    name: str
    category: str | None
    value: str  # The median, or the category's share.
    overall_value: str
    # Fractions of the axis: the five QUANTILES of a number, or the one share of a category.
    positions: list[float]
    overall_positions: list[float]
    summary: str  # The chart as text.


class Profiles:
    """`scores[name][cluster]` is the difference from the source's mean, in its standard deviations."""

    def __init__(self, sample: Sample, features: list[Feature]) -> None:
        self.features, self.weights = features, sample.weights
        self.numbers, self.groups = np.unique(sample.random.clusters, return_inverse=True)
        self._shares = {
            each.name: self._compute_shares(each) for each in features if isinstance(each, CategoricalFeature)
        }
        self._axes: dict[str, tuple[Array, Array]] = {}
        self.scores = {
            feature.name: dict(zip(self.numbers.tolist(), self._score_feature(feature).tolist(), strict=True))
            for feature in features
        }

    def _compute_shares(self, feature: CategoricalFeature) -> tuple[Array, Array]:
        """Returns each value's share of the rows of each cluster, and of all rows."""
        shape = len(self.numbers), len(feature.labels)
        cells = self.groups[feature.row_indices] * shape[1] + feature.codes
        counts = np.bincount(cells, self.weights[feature.row_indices], shape[0] * shape[1]).reshape(shape)
        return counts / np.bincount(self.groups, self.weights)[:, None], counts.sum(0) / self.weights.sum()

    def _score_feature(self, feature: Feature) -> Array:
        if isinstance(feature, CategoricalFeature):
            shares, overall = self._shares[feature.name]
            return (shares - overall).max(1, initial=0) / SHARE_DEVIATION
        deviations = feature.standardize(self.weights)
        counts = np.bincount(self.groups, np.isfinite(deviations))
        return np.bincount(self.groups, np.nan_to_num(deviations)) / counts.clip(1)

    def rank_features(self, clusters: list[int], limit: int) -> list[Feature]:
        """Returns the features in which `clusters` differ most from the source; in column order if all fit."""
        if len(self.features) <= limit:
            return self.features
        return sorted(
            self.features,
            key=lambda feature: -sum(round(self.scores[feature.name].get(cluster, 0), 2) ** 2 for cluster in clusters),
        )[:limit]

    def build_rows(self, cluster: int) -> list[ProfileRow]:
        """Returns the profile of a cluster that has rows."""
        group = int(np.searchsorted(self.numbers, cluster))
        rows: list[ProfileRow] = []
        for feature in self.rank_features([cluster], MAX_PROFILE_ROWS):
            if isinstance(feature, CategoricalFeature):
                rows += self._compare_categories(feature, group)
            else:
                rows += self._compare_numbers(feature, group)
        return rows

    def _compare_categories(self, feature: CategoricalFeature, group: int) -> Iterator[ProfileRow]:
        all_shares, overall = self._shares[feature.name]
        shares = all_shares[group]
        # Frequency decides between values whose excess is about equal, as all are in a single cluster.
        for code in np.argsort(overall - 1.1 * shares, kind="stable")[: MAX_BASKET_ITEMS if feature.is_basket else 1]:
            if shares[code] > 0:
                value, overall_value = format_share(shares[code]), format_share(overall[code])
                summary = f"{value} of this cluster, {overall_value} of all rows"
                label = feature.labels[code]
                yield ProfileRow(feature.name, label, value, overall_value, [shares[code]], [overall[code]], summary)

    def _compare_numbers(self, feature: NumericFeature, group: int) -> Iterator[ProfileRow]:
        if not len(values := feature.values[~np.isnan(feature.values) & (self.groups == group)]):
            return
        (overall, limits), quantiles = self._get_axis(feature), np.quantile(values, QUANTILES)
        points = feature.compress(np.concatenate([limits, quantiles, overall]))
        positions = ((points[2:] - points[0]) / span if (span := points[1] - points[0]) else np.full(10, 0.5)).tolist()
        low, median, high, overall_low, overall_median, overall_high = (
            self.format_value(feature, value) for value in (*quantiles[1:4], *overall[1:4])
        )
        summary = f"middle half: {low} to {high} in this cluster, {overall_low} to {overall_high} in all rows"
        yield ProfileRow(feature.name, None, median, overall_median, positions[:5], positions[5:], summary)

    def format_value(self, feature: NumericFeature, value: float) -> str:
        """Formats a median or a mean with the precision that the range of `feature` calls for."""
        low, high = self._get_axis(feature)[1]
        if feature.is_temporal:
            is_date = high - low >= CLOCK_SPAN_DAYS or not (low % 1 or high % 1)
            return format_time(value, is_date)
        # A narrow range far from 0 needs more digits.
        text = format_rounded(value, 3 + int(np.log10(max(abs(value) / ((high - low) or np.inf), 1))))
        return text.replace(",", "") if YEAR_RANGE[0] <= low <= high <= YEAR_RANGE[1] else text

    def _get_axis(self, feature: NumericFeature) -> tuple[Array, Array]:
        if feature.name not in self._axes:
            self._axes[feature.name] = self._fit_axis(feature)
        return self._axes[feature.name]

    def _fit_axis(self, feature: NumericFeature) -> tuple[Array, Array]:
        """Returns the source's QUANTILES, and axis limits that all clusters share."""
        if not (is_present := ~np.isnan(feature.values)).any():
            return np.zeros(len(QUANTILES)), np.zeros(2)
        values, groups = feature.values[is_present], self.groups[is_present]
        order = np.argsort(values)
        weights = self.weights[is_present][order]
        # With equal weights this is np.quantile, which has no linear interpolation for weighted values.
        ranks = weights.cumsum() - weights / 2 - weights[0] / 2
        overall = np.interp(np.array([*QUANTILES, *AXIS_QUANTILES]) * ranks[-1], ranks, values[order])
        parts = np.split(values, np.flatnonzero(np.diff(groups)) + 1)
        bounds = np.concatenate([overall, *(np.quantile(part, [QUANTILES[0], QUANTILES[-1]]) for part in parts)])
        return overall[: len(QUANTILES)], np.array([bounds.min(), bounds.max()])
