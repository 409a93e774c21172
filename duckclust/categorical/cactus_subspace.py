"""CACTUS clusters in subspaces: regions of strongly connected values, grown greedily from the best-scoring pairs.

G is the significance score of `core.regions`: about -ln of the probability of a support under independence.
"""

import math
from collections.abc import Callable, Iterator
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from duckclust.categorical.cactus_growth import (
    MAX_READABLE_VALUES,
    MIN_RELATIVE_GAIN,
    GrowthContext,
    RegionState,
    grow_region,
)
from duckclust.categorical.cactus_summaries import IndependenceModel, PairCounts, iterate_descending
from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.core.regions import compute_poisson_score
from duckclust.core.task_context import get_task_context

SEEDS_PER_CLUSTER = 30  # Bounds the search time; many seeds grow into the same region or into none.
MIN_SEED_LIMIT = 300  # So that a small max_clusters selects among as many regions as the default of 10.
MAX_CONSECUTIVE_FAILURES = 40  # Seeds come best first, so after a run of failures the rest are unlikely to succeed.
INVERSE_SIGNIFICANCE_LEVEL = 100  # The conventional 1% level, here per table.
SEED_BLOCK_SIZE = 4096  # Amortizes numpy's overhead; cancellation is checked between blocks.
MIN_PARALLEL_ROWS = 20_000  # With a smaller sample, the kernels are short and threads only contend for the GIL.
SEEDS_PER_THREAD = 4  # Grown in one dispatch. More would grow more seeds that an earlier region then covers.
MAX_PARALLEL_SEEDS = 32  # Likewise.
CELLS_PER_CALL = 50_000_000  # Rows x columns x steps: tens of milliseconds between checks for cancellation.


class GrownRegion(NamedTuple):
    code_mask: Array
    set_sizes: Array
    row_mask: Array  # Over the sampled rows.
    support: float
    expected_support: float


def score_region(support: Array | float, expected_support: Array | float, set_sizes: Array) -> Array:
    """Returns G divided by the length penalty. The last axis of `set_sizes` has the value count of each column."""
    penalty = 1 + np.maximum(set_sizes / MAX_READABLE_VALUES - 1, 0).sum(-1)
    return compute_poisson_score(support, expected_support) / penalty


def compute_significance_threshold(set_sizes: Array, domains: Domains) -> float:
    """Returns the G that some region with these set sizes reaches in under 1% of independent tables."""
    threshold = math.log(INVERSE_SIGNIFICANCE_LEVEL)
    for (start, stop), set_size in zip(pairwise(domains.offsets.tolist()), set_sizes.tolist(), strict=True):
        if set_size:
            size = stop - start
            log_subset_count = math.lgamma(size + 1) - math.lgamma(set_size + 1) - math.lgamma(size - set_size + 1)
            threshold += log_subset_count + math.log(len(set_sizes) * set_size * (set_size + 1))
    return threshold


class _Seed(NamedTuple):
    a: int
    b: int
    score: float


def _iterate_seeds(pairs: PairCounts, scores: Array) -> Iterator[_Seed]:
    """Yields the pairs, best first. Only a block at a time becomes Python objects, as few of millions are needed."""
    for order in iterate_descending(scores):
        for block in split_range(len(order), SEED_BLOCK_SIZE):
            raise_if_cancelled()
            columns = (column[order[block]].tolist() for column in (pairs.a, pairs.b, scores))
            yield from map(_Seed, *columns, strict=True)


def _grow_seeds(
    context: GrowthContext, seeds: Iterator[_Seed], is_uncovered: Callable[[_Seed], bool]
) -> Iterator[tuple[_Seed, GrownRegion]]:
    """Yields each seed that is uncovered at its turn, and its region. Growing the next ones early changes nothing."""
    max_steps = max(CELLS_PER_CALL // (context.codes.size + len(context.probabilities)), 1)

    def grow_seed(seed: _Seed) -> tuple[_Seed, GrownRegion]:
        state, seed_codes = RegionState.create_empty(context), np.array([seed.a, seed.b])
        while not grow_region(context, state, seed_codes, max_steps):
            raise_if_cancelled()
            seed_codes = seed_codes[:0]
        row_mask = state.mismatches == 0
        support = float(context.weights.compress(row_mask).sum())
        expected_support = context.row_count * math.prod(filter(None, state.set_probabilities.tolist()))
        return seed, GrownRegion(state.code_mask, state.set_sizes, row_mask, support, expected_support)

    thread_count = get_task_context().thread_count if len(context.weights) >= MIN_PARALLEL_ROWS else 1
    window_size = min(SEEDS_PER_THREAD * thread_count, MAX_PARALLEL_SEEDS) if thread_count > 1 else 1
    for window in batched(filter(is_uncovered, seeds), window_size, strict=False):
        raise_if_cancelled()
        grown_seeds = parallel_map(grow_seed, window) if window_size > 1 else map(grow_seed, window)
        yield from (grown for grown in grown_seeds if is_uncovered(grown[0]))


def grow_regions(
    rows: EncodedRows,
    domains: Domains,
    strong_pairs: PairCounts,
    independence: IndependenceModel,
    min_values: int,
    max_clusters: int,
    has_min_support: Callable[[GrownRegion], bool],
) -> tuple[list[GrownRegion], bool]:
    """Returns the distinct significant regions, and whether the search stopped at its limit on seeds."""
    adjacency = strong_pairs.to_adjacency_matrix(domains.code_count)
    context = GrowthContext(
        rows.codes,
        np.ascontiguousarray(rows.codes.T),
        rows.weights,
        domains.offsets,
        adjacency.indptr.astype(np.int64),
        adjacency.indices.astype(np.int32, copy=False),
        independence.probabilities,
        float(independence.row_count),
        min_values,
    )
    scores = independence.score_pairs(strong_pairs)
    attempt_bits = [0] * domains.code_count  # Bit i is set if the region of attempt i contains the code.
    seeds = _iterate_seeds(strong_pairs, scores)
    grown_seeds = _grow_seeds(context, seeds, lambda seed: not attempt_bits[seed.a] & attempt_bits[seed.b])
    regions: dict[bytes, GrownRegion] = {}
    is_covered, failure_count = np.zeros(len(rows.weights), bool), 0
    for attempt in track_progress(range(max(SEEDS_PER_CLUSTER * max_clusters, MIN_SEED_LIMIT)), "regions"):
        if failure_count == MAX_CONSECUTIVE_FAILURES or (grown := next(grown_seeds, None)) is None:
            return list(regions.values()), False
        (seed, region), failure_count = grown, failure_count + 1
        for code in region.code_mask.nonzero()[0].tolist():
            attempt_bits[code] |= 1 << attempt
        threshold = compute_significance_threshold(region.set_sizes, domains)
        is_significant = compute_poisson_score(region.support, region.expected_support) > threshold
        if is_significant and has_min_support(region) and min(filter(None, region.set_sizes.tolist())) >= min_values:
            regions[region.code_mask.tobytes()] = region
            # An insignificant seed mostly grows into covered rows again, which counts as a failure.
            new_count = np.count_nonzero(region.row_mask & ~is_covered)
            has_new_rows = new_count > MIN_RELATIVE_GAIN * np.count_nonzero(region.row_mask)
            if has_new_rows or seed.score > 2 * math.log(domains.code_count):
                is_covered, failure_count = is_covered | region.row_mask, 0
    return list(regions.values()), True
