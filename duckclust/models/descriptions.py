"""Describes each cluster by the features in which it differs most from the whole table."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.models.cluster_sample import ClusterSample
from duckclust.models.formatting import YEAR_RANGE, format_alternatives, format_number, format_time, round_to_unit
from duckclust.models.profiles import MIN_DAYS_FOR_DATES, ClusterProfiles

MAX_TERMS = 3  # Fits in a column of a printed table.
MIN_CONTRAST = 0.08  # That of a shift by 0.4 standard deviations of the table. A smaller one is no distinction.
MIN_RELATIVE_CONTRAST = 0.1  # Of the first term's. A weaker one adds words, and no distinction.
MIN_SHIFT = (
    0.6  # In standard deviations of the table. A cluster that is nearer to the middle is described by its range.
)
MIN_VALUE_SHARE = 0.1  # Of a cluster. A rarer value does not describe it, however rare it is elsewhere.
MIN_VALUE_LIFT = 1.25  # A value's share in the cluster, over that in the table.
UNITS_PER_DEVIATION = 5  # A number is rounded to a fifth of the table's standard deviation, or finer.
MAX_VALUES = 3  # In one term.


class Contrasts(NamedTuple):
    """How each cluster differs from the table."""

    overall: Array  # The scaled mean of each dimension, and its standard deviation.
    deviations: Array
    shifts: Array  # Shape (clusters, dimensions), in `deviations`.
    scores: Array  # Shape (clusters, features): a divergence in nats, in which being narrow counts little.
    frequencies: list[Array]  # For each category, the table's share of each value.
    value_masks: list[Array]  # For each category, the values that describe each cluster.

    @classmethod
    def compute(cls, profiles: ClusterProfiles, sample: ClusterSample) -> Contrasts:
        fractions = sample.sizes / sample.sizes.sum()
        overall = np.einsum("k,kj->j", fractions, sample.centers)
        deviations = np.sqrt(np.einsum("k,kj->j", fractions, (sample.centers - overall) ** 2 + sample.spreads**2))
        divisors = np.where(deviations > 1e-12 * np.abs(overall), deviations, np.inf)
        shifts, narrowing = (sample.centers[1:] - overall) / divisors, (deviations - sample.spreads[1:]) / divisors
        scores, frequencies, value_masks = [shifts**2 / 2 + np.maximum(narrowing, 0) ** 2 / 4], [], []
        for category in profiles.categories:
            shares, frequency = category.shares, np.einsum("k,kv->v", fractions[1:], category.shares)
            lifts = shares / np.maximum(frequency, 1e-300)
            gains = shares * np.log(np.maximum(lifts, 1)) * (shares >= MIN_VALUE_SHARE) * (lifts >= MIN_VALUE_LIFT)
            gains[gains < np.sort(gains)[:, -min(MAX_VALUES, len(frequency)), None]] = 0
            scores.append(gains.sum(1, keepdims=True))
            frequencies.append(frequency)
            value_masks.append(gains > 0)
        return cls(overall, deviations, shifts, np.hstack(scores), frequencies, value_masks)

    def rank_features(self, count: int) -> Array:
        """Returns each cluster's `count` features with the highest scores."""
        return np.argsort(-self.scores, axis=1, kind="stable")[:, :count].copy()


def _describe_share(name: str, values: str, own_share: float, overall_share: float) -> str:
    return f"{name} is {values} ({own_share:.0%}; overall {overall_share:.0%})"


def describe_clusters(profiles: ClusterProfiles, sample: ClusterSample, contrasts: Contrasts) -> list[str]:
    if len(profiles.centers) == 1 and not sample.sizes[0]:
        return ["all rows"]
    scale, is_flag = profiles.scale, sample.is_flag
    centers = np.vstack([sample.centers[1:], contrasts.overall])
    with np.errstate(over="ignore"):
        typical = scale.inverse_transform(centers)
        units = scale.inverse_transform(centers + contrasts.deviations / UNITS_PER_DEVIATION) - typical
    is_year = ~((sample.quantiles < YEAR_RANGE[0]) | (sample.quantiles > YEAR_RANGE[1])).any((0, 1))

    def format_value(value: float, cluster: int, j: int) -> str:
        """Keeps a unit of the dimension, and two digits of a value that is not near 0."""
        value, unit = float(value), float(units[cluster, j])
        return format_number(round_to_unit(value, min(unit, max(abs(value), unit / 10) / 10)), is_year[j])

    def describe_dimension(cluster: int, j: int) -> str:
        name, shift = profiles.get_feature_name(j), contrasts.shifts[cluster, j]
        _, low, _, high, _ = sample.quantiles[:, cluster + 1, j].tolist()
        if math.isnan(low):  # No sampled row of the cluster has a value.
            low = high = typical[cluster, j]
        if name in profiles.temporal_columns:
            is_date = units[cluster, j] * UNITS_PER_DEVIATION >= MIN_DAYS_FOR_DATES
            texts = [format_time(days, is_date) for days in (low, high)]
        elif is_flag[j]:
            shares = np.clip(typical[[cluster, -1], j] if shift > 0 else 1 - typical[[cluster, -1], j], 0, 1)
            return _describe_share(name, profiles.format_flag(j, bool(shift > 0)), *shares)
        elif abs(shift) >= (MIN_SHIFT if low < high else MIN_SHIFT / 3):  # One value is no range.
            own, overall = (format_value(typical[row, j], row, j) for row in (cluster, -1))
            return f"{'high' if shift > 0 else 'low'} {name} ({own}; overall {overall})"
        else:
            texts = [format_value(value, cluster, j) for value in (low, high)]
        return f"{name} about {texts[0]}" if texts[0] == texts[1] else f"{name} {texts[0]} to {texts[1]}"

    def describe_category(cluster: int, index: int) -> str:
        name, values, all_shares, _ = profiles.categories[index]
        shares, codes = all_shares[cluster], np.flatnonzero(contrasts.value_masks[index][cluster])
        codes = codes[np.argsort(-shares[codes], kind="stable")[:MAX_VALUES]]
        own, overall = shares[codes].sum(), contrasts.frequencies[index][codes].sum()
        return _describe_share(name, format_alternatives([values[code] for code in codes]), own, overall)

    def describe_cluster(cluster: int, features: list[int]) -> str:
        scores = contrasts.scores[cluster]
        threshold = max(MIN_CONTRAST, MIN_RELATIVE_CONTRAST * scores[features[0]])
        terms = [
            describe_dimension(cluster, j) if j < profiles.width else describe_category(cluster, j - profiles.width)
            for j in features
            if scores[j] >= threshold
        ]
        return ", ".join(terms) or "near the overall average"

    return [describe_cluster(*pair) for pair in enumerate(contrasts.rank_features(MAX_TERMS).tolist())]
