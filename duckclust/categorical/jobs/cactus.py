"""The job behind `cactus_fit`, and its model."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckclust.categorical.cactus_full_space import CandidateSearch, is_maximal
from duckclust.categorical.cactus_subspace import (
    GrownRegion,
    compute_significance_threshold,
    grow_regions,
    score_region,
)
from duckclust.categorical.cactus_summaries import IndependenceModel, PairCounts
from duckclust.categorical.encoding import MISSING, Domains
from duckclust.categorical.jobs.code_scans import MatchCounter, scan_codes
from duckclust.categorical.jobs.codebook import Codebook
from duckclust.categorical.jobs.column_inference import ColumnSelection
from duckclust.categorical.jobs.model import (
    CategoricalModel,
    ValueMaps,
    build_categorical_model_table,
    build_value_maps,
)
from duckclust.categorical.jobs.pair_summaries import StrengthSettings, summarize_pairs
from duckclust.categorical.region_matching import RegionMatcher, label_by_first_region
from duckclust.categorical.rule_learning import MIN_VALUE_FRACTION
from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.regions import compute_poisson_score, select_nonredundant_regions
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.models.prediction import Labeler
from duckclust.models.regions import Matcher
lazy from duckclust.categorical.jobs.export import build_cactus_expression
lazy from duckclust.models.export.writer import SqlWriter

MIN_MARGINAL_LIFT = 1.5  # Support over expectation. In a large table, a far smaller lift is significant but not useful.
MAX_CLUSTERS = 1000  # Labeling tests each row against every region.
MAX_KAPPA = 20  # Each increment adds one intersection join per pair of columns.
DEFAULT_MAX_CLUSTERS = 10  # With subspace, where regions are ranked: few enough to read.
DEFAULT_MIN_SUPPORT = 0.01  # With subspace, which otherwise finds many significant but tiny regions.
SAMPLE_SUPPORT_TOLERANCE = 0.8  # A sample may underestimate a support; validation applies the exact threshold.
SPARE_CANDIDATES = 10  # Beyond max_clusters, to replace regions that fail validation.


class CactusSettings(NamedTuple):
    expect: str
    alpha: float
    kappa: int
    subspace: bool
    min_values: int
    min_support: float
    max_clusters: int
    seed: int

    @classmethod
    def from_call(cls, call: Call) -> CactusSettings:
        strength, subspace = StrengthSettings.from_call(call), call.get_boolean("subspace")
        default_support, default_count = (
            (DEFAULT_MIN_SUPPORT, DEFAULT_MAX_CLUSTERS) if subspace else (0.0, MAX_CLUSTERS)
        )
        return cls(
            *strength,
            call.get_integer("kappa", maximum=MAX_KAPPA),
            subspace,
            call.get_integer("min_values"),
            call.get_number("min_support", minimum=0) if call.is_set("min_support") else default_support,
            call.get_integer("max_clusters", maximum=MAX_CLUSTERS) if call.is_set("max_clusters") else default_count,
            call.get_seed(),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the header's `settings`. The keys are part of the stored format."""
        return {
            "expect": self.expect,
            "alpha": self.alpha,
            "kappa": self.kappa,
            "subspace": self.subspace,
            "min_values": self.min_values,
            "min_support": self.min_support,
            "max_clusters": self.max_clusters,
            "seed": self.seed,
        }

    def compute_support_threshold(self, expected: Array | float, row_count: int) -> Array:
        """Returns the minimum support of a region, lowered slightly so that rounding error cannot reject a tie."""
        lift = self.alpha if self.expect == "uniform" else max(self.alpha, MIN_MARGINAL_LIFT)
        return np.maximum(lift * expected, self.min_support * (row_count if self.min_support < 1 else 1)) * (1 - 1e-12)


def fit_cactus(call: Call) -> Job[Table | None]:
    settings = CactusSettings.from_call(call)
    value_counts, independence, strong_pairs = yield from summarize_pairs(
        call, StrengthSettings(settings.expect, settings.alpha)
    )
    selection = value_counts.selection
    codebook, domains = selection.codebook, selection.codebook.domains
    find_candidates = _find_subspace_candidates if settings.subspace else _find_full_space_candidates
    candidates, limits_met = find_candidates(selection, independence, strong_pairs, settings)
    selected = np.empty(0, int)
    if len(candidates):  # The paper's validation phase.
        matcher = RegionMatcher.from_masks(candidates, domains)
        matches = (yield from scan_codes(selection, partial(MatchCounter, matcher))).compact()
        support = matches.compute_supports(len(candidates))
        expected = np.array([independence.estimate_region_support(region, domains) for region in candidates])
        set_sizes = np.array([domains.sum_by_column(region) for region in candidates])
        scores = score_region(support, expected, set_sizes)
        is_valid = (support > 0) & (
            support >= settings.compute_support_threshold(expected, selection.sample.used_count)
        )
        if settings.subspace or not independence.is_uniform:
            null_support = expected * _estimate_presence_lifts(selection, candidates)
            is_valid &= compute_poisson_score(support, null_support) > [
                compute_significance_threshold(sizes, domains) for sizes in set_sizes
            ]
        selected = np.flatnonzero(is_valid)
        if settings.subspace:
            selected = selected[
                select_nonredundant_regions(
                    scores[selected],
                    lambda i: matches.get_group_mask(selected[i]),
                    matches.counts,
                    settings.max_clusters,
                )
            ]
        else:
            selected = selected[is_maximal(candidates[selected])]
            limits_met |= {"max_clusters"} if len(selected) > settings.max_clusters else set()
            selected = selected[np.argsort(-scores[selected], kind="stable")[: settings.max_clusters]]
    if not len(selected):
        if limits_met - {"seeds"}:
            raise InputError(
                f"the search reached its limit on {' and '.join(sorted(limits_met))} before it found a cluster; "
                "raise alpha or min_values, or use subspace := true"
            )
        return None

    sizes = matches.count_first_matches(selected)
    formatter = codebook.create_formatter(call)
    predicates = [codebook.format_rule(formatter, region)[0] for region in candidates[selected]]
    descriptions = [
        codebook.describe_rule(_remove_rare_values(candidates[index], value_counts.counts, support[index], domains))
        for index in selected
    ]
    header = {**value_counts.header, "settings": settings.to_json(), "limits_met": sorted(limits_met)}
    table = {
        "support": support[selected],
        "expected": expected[selected],
        "region": build_value_maps(codebook, [np.flatnonzero(region) for region in candidates[selected]]),
        "predicate": predicates,
        "description": descriptions,
        "n": sizes,
    }
    return build_categorical_model_table("cactus", header, sizes, table)


def _remove_rare_values(region: Array, counts: Array, support: float, domains: Domains) -> Array:
    """Drops the values that hardly any row has, unless a column has no others."""
    common = region & (counts >= MIN_VALUE_FRACTION * support)
    return np.where(domains.sum_by_column(common)[domains.column_by_code] > 0, common, region)


def _estimate_presence_lifts(selection: ColumnSelection, regions: Array) -> Array:
    """Returns how much of each region's lift comes from its columns being NULL in the same rows; at least 1."""
    domains, sample = selection.codebook.domains, selection.sample
    is_flag = np.diff(domains.offsets) == 1  # Its NULL is a value.
    has_gaps = np.array([bool(decision.missing_count) for decision in selection.decisions[: domains.column_count]])
    lifts = np.ones(len(regions))
    if (has_gaps & ~is_flag).sum() > 1:
        is_present = selection.codebook.encode_rows(sample.rows) != MISSING
        fractions = np.average(is_present, 1, sample.weights)
        for index, region in enumerate(regions):
            raise_if_cancelled()
            columns = (domains.sum_by_column(region) > 0) & has_gaps & ~is_flag
            lifts[index] = np.average(is_present[columns].all(0), weights=sample.weights) / fractions[columns].prod()
    return np.maximum(lifts, 1)


def _find_subspace_candidates(
    selection: ColumnSelection, independence: IndependenceModel, strong_pairs: PairCounts, settings: CactusSettings
) -> tuple[Array, set[str]]:
    """Returns the candidates as masks over the codes, and the names of the limits that the search reached."""
    rows = selection.encode_sample(selection.sample.weights)
    tolerance = 1 if selection.sample.is_complete else SAMPLE_SUPPORT_TOLERANCE

    def has_min_support(region: GrownRegion) -> bool:
        threshold = settings.compute_support_threshold(region.expected_support, selection.sample.used_count)
        return bool(region.support >= tolerance * threshold)

    domains = selection.codebook.domains
    regions, is_truncated = grow_regions(
        rows, domains, strong_pairs, independence, settings.min_values, settings.max_clusters, has_min_support
    )
    scores = np.array([score_region(region.support, region.expected_support, region.set_sizes) for region in regions])
    selected = select_nonredundant_regions(
        scores, lambda i: regions[i].row_mask, rows.weights, settings.max_clusters + SPARE_CANDIDATES
    )
    return np.array([regions[i].code_mask for i in selected]), {"seeds"} if is_truncated else set()


def _find_full_space_candidates(
    selection: ColumnSelection, _: IndependenceModel, strong_pairs: PairCounts, settings: CactusSettings
) -> tuple[Array, set[str]]:
    search = CandidateSearch(strong_pairs, selection.codebook.domains, settings.kappa, settings.min_values)
    return search.find_candidates(), search.limits_met


class CactusModel(CategoricalModel):
    has_regions = True

    def read_shares(self) -> tuple[dict[str, list[str]], Array]:
        stored = ValueMaps(self.model.get_column("region"))
        return stored.values, stored.count_codes(self.model.header, [1.0] * len(stored.maps))

    def get_rules(self) -> Table:
        """Returns the rules table. Precision is below 1 where a region of higher precedence labels matching rows."""
        model = self.model
        return {
            **{name: model.get_column(name) for name in ("cluster", "predicate", "description")},
            "rule_precision": model.get_floats("n") / model.get_floats("support"),
            "rule_recall": np.where(model.get_floats("n") > 0, 1.0, np.nan),
        }

    def create_labeler(self, call: Call) -> Labeler:
        codebook, matcher = self._read_regions(call)
        return codebook.compile_labeler(label_by_first_region, matcher, self.cluster_numbers, has_distances=False)

    def build_expression(self, writer: SqlWriter) -> str:
        regions = ValueMaps(self.model.get_column("region"))
        return build_cactus_expression(writer, self.model.header, regions, self.cluster_numbers[:-1].tolist())

    def create_matcher(self, call: Call) -> Matcher:
        codebook, matcher = self._read_regions(call)
        return lambda rows: matcher.match_rows(codebook.encode_rows(rows))

    def _read_regions(self, call: Call) -> tuple[Codebook, RegionMatcher]:
        """The matcher has the regions in order of precedence."""
        stored = ValueMaps(self.model.get_column("region"))
        codebook = Codebook.from_model(self.model.header, stored.values, call)
        all_codes = np.arange(codebook.domains.code_count)
        code_masks = np.array(
            [np.isin(all_codes, codes) for codes in stored.to_code_lists(codebook, self.model.header)]
        )
        return codebook, RegionMatcher.from_masks(code_masks, codebook.domains)
