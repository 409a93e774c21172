"""Learns a rule for each cluster of a model with centers, and measures it."""

import math
import sys
from typing import Any

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.ragged import compute_offsets
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.models.cluster_sample import ClusterSample, LabeledRows
from duckclust.models.descriptions import Contrasts
from duckclust.models.profiles import ClusterProfiles
from duckclust.models.rule_search import (
    BIN_COUNT,
    BLOCK_ROWS,
    MAX_CONDITIONS,
    Conditions,
    RuleSearch,
    count_matches,
    fill_bins,
    find_conditions,
    find_gaps,
)

MAX_RULE_CLUSTERS = 200  # Time grows with the square of k, and nobody reads more rules.
MAX_CANDIDATES = 8  # Features per cluster, those in which it differs most. Twice what a rule can use.
MAX_OTHER_ROWS = 2400  # The drawn rows of the other clusters are thinned to this many, which bounds the time.
MIN_OTHER_DRAWS = 32  # For each other cluster, however many there are. With fewer, a rule misses its overlap with one.
BOUND_TOLERANCE = 0.02  # Of a cluster's central 80%. Moving a bound this far to round it costs under 1% of the rows.
TIME_STEPS = SECONDS_PER_DAY, 3600, 60, 1

type Rule = dict[str, Any]
"""`conditions`, `precision` and `recall`. A condition has `feature`, and `low` and `high` or else `codes`."""


def learn_rules(
    profiles: ClusterProfiles, labeled: LabeledRows, sample: ClusterSample, contrasts: Contrasts
) -> list[Rule]:
    """Learns on `sample`, and measures on all of `labeled`. `conditions` is None for a cluster without rows."""
    search = _ClusterRuleSearch(profiles, sample)
    rules = [search.find_rule(*pair) for pair in enumerate(contrasts.rank_features(MAX_CANDIDATES).tolist(), 1)]
    counts = _count_matches(profiles, labeled, [conditions or [] for conditions in rules])
    return [
        {
            "conditions": conditions,
            "precision": hits / matches if size and matches else None,
            "recall": min(hits / size, 1.0) if size else None,
        }
        for conditions, matches, hits, size in zip(rules, *counts.tolist(), sample.sizes[1:].tolist(), strict=True)
    ]


class _ClusterRuleSearch:
    def __init__(self, profiles: ClusterProfiles, sample: ClusterSample) -> None:
        self.profiles, self.sample = profiles, sample
        feature_count, group_count, self.draw_count = sample.values.shape
        all_rows = np.arange(group_count * self.draw_count, dtype=np.uint32).reshape(group_count, -1)
        self.values, self.scaled = sample.values.reshape(-1, all_rows.size), sample.scaled.reshape(-1, all_rows.size)
        stride = min(math.ceil(all_rows.size / MAX_OTHER_ROWS), max(self.draw_count // MIN_OTHER_DRAWS, 1))
        self.all_rows, others = all_rows, all_rows[sample.sizes > 0, ::stride]
        self.other_groups = np.repeat(np.flatnonzero(sample.sizes), others.shape[1])
        self.other_weights = sample.sizes[self.other_groups] / others.shape[1]
        count, row_count = min(MAX_CANDIDATES, feature_count), self.draw_count + others.size
        bin_count = 1 + max([BIN_COUNT, *(len(category.values) for category in profiles.categories)])
        self.search = RuleSearch(
            np.append(all_rows[0], others),
            np.empty(row_count),
            np.zeros(row_count),
            np.empty((count, row_count), np.uint16),
            np.empty(count, np.int64),
            np.empty(count, bool),
            np.empty(row_count, np.uint8),
            np.empty(row_count + 1, np.uint32),
            np.empty((2, bin_count)),
            np.empty((MAX_CONDITIONS + 1, bin_count), bool),
        )

    def find_rule(self, group: int, candidates: list[int]) -> list[dict[str, Any]] | None:
        raise_if_cancelled()
        search, sample, width = self.search, self.sample, self.profiles.width
        if not sample.sizes[group]:
            return None
        count = self.draw_count
        search.rows[:count] = self.all_rows[group]
        search.weights[:count] = search.member_weights[:count] = sample.sizes[group] / count
        search.weights[count:] = self.other_weights * (self.other_groups != group)
        for index, j in enumerate(candidates):
            size = 0 if j < width else len(self.profiles.categories[j - width].values)
            search.bin_counts[index], search.is_ordered[index] = size or BIN_COUNT, not size
            if size:
                fill_bins(self.values[j], search.rows, 0.0, 1.0, size, search.bins[index])
            else:
                fill_bins(
                    self.scaled[j],
                    search.rows,
                    sample.centers[group, j],
                    sample.spreads[group, j],
                    0,
                    search.bins[index],
                )
        selected = np.full(MAX_CONDITIONS, -1)
        find_conditions(search, sample.sizes[group], selected)
        conditions = [
            self._read_condition(group, slot, index, candidates[index])
            for slot, index in enumerate(selected.tolist())
            if index >= 0
        ]
        # A range without a bound would only exclude missing values.
        return [condition for condition in conditions if len(condition) > 1]

    def _read_condition(self, group: int, slot: int, index: int, j: int) -> dict[str, Any]:
        if j >= self.profiles.width:
            codes = np.flatnonzero(self.search.masks[slot, : self.search.bin_counts[index]])
            return {"feature": j, "codes": codes.tolist()}
        below, first, last, above = find_gaps(self.search, slot, index, self.values[j])
        quantiles = self.sample.quantiles[:, group, j].tolist()
        tolerance = BOUND_TOLERANCE * min(quantiles[3] - quantiles[2], quantiles[2] - quantiles[1]) * 2
        is_temporal = (name := self.profiles.get_feature_name(j)) in self.profiles.temporal_columns
        condition = {
            key: _choose_bound(*gap, tolerance, is_temporal)
            for key, gap in [("low", (below, first)), ("high", (last, above))]
            if math.isfinite(gap[0]) and math.isfinite(gap[1])
        }
        if (
            len(condition) == 2
            and not is_temporal
            and all(map(float.is_integer, [below, first, last, above, *quantiles]))
        ):
            condition["is_integer"] = True
        if condition and self.sample.is_flag[j] and name not in self.profiles.text_columns:
            value = float("low" in condition)
            if not self.profiles.is_list:  # The predicate is then an equality.
                condition = {"low": value, "high": math.nextafter(value, 2)}
            condition["is_flag"] = True
        return {"feature": j, **condition}


def _choose_bound(lower: float, upper: float, tolerance: float, is_temporal: bool) -> float:
    """Returns a round number above `lower` and at most `upper`, or within `tolerance` of a narrow gap."""
    middle, radius = lower / 2 + upper / 2, max(upper / 4 - lower / 4, tolerance * (upper - lower < tolerance))
    if upper - lower == 1 and upper.is_integer() and radius < 1:
        return upper
    if is_temporal:
        bounds = [round(middle * SECONDS_PER_DAY / step) * step / SECONDS_PER_DAY for step in TIME_STEPS]
    else:
        digits = -math.floor(math.log10(max(radius, 1e-300)))
        bounds = [round(middle, digits + offset) + 0.0 for offset in (-2, -1, 0)]
    return next((bound for bound in bounds if abs(bound - middle) <= radius and (bound > lower or tolerance)), upper)


def _count_matches(profiles: ClusterProfiles, labeled: LabeledRows, rules: list[list[dict[str, Any]]]) -> Array:
    flat, code_offsets = [*rule for rule in rules], profiles.code_offsets
    features = sorted({condition["feature"] for condition in flat})
    accepted_codes = np.zeros((len(flat), 2 + code_offsets[-1]), bool)
    for accepted, condition in zip(accepted_codes, flat, strict=True):
        if "codes" in condition:
            accepted[2 + code_offsets[condition["feature"] - profiles.width] :][condition["codes"]] = True
    conditions = Conditions(
        compute_offsets([*map(len, rules)]),
        np.array([features.index(condition["feature"]) for condition in flat], np.int64),
        np.array(features, np.int64),
        # The lower default excludes -infinity, as the predicate does.
        np.array([[item.get("low", -sys.float_info.max), item.get("high", np.inf)] for item in flat]).reshape(-1, 2),
        accepted_codes,
    )
    counts, block = np.zeros((2, len(rules))), np.empty((len(features) + 1, BLOCK_ROWS))
    count_matches(conditions, *labeled.rows, labeled.weights, labeled.labels, block, counts)
    return counts
