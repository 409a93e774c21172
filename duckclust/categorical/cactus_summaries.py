"""The CACTUS summaries: strongly connected values of different columns, and similar values of one column."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from duckclust.categorical.encoding import Domains
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.regions import compute_poisson_score

MIN_EXCESS_DEVIATIONS = 1.5  # Poisson standard deviations. Rare pairs would often pass alpha alone by noise.
PAIR_BLOCK_SIZE = 250_000  # Tens of milliseconds of numpy, between two checks for cancellation.


class PairCounts(NamedTuple):
    """counts[i] rows contain both of the codes a[i] < b[i]."""

    a: Array
    b: Array
    counts: Array

    def take_pairs(self, indices: Array | slice) -> PairCounts:
        return PairCounts(self.a[indices], self.b[indices], self.counts[indices])

    def map_blocks(self, function: Callable[[PairCounts], Array]) -> Array:
        """Returns an elementwise `function` of the pairs."""
        blocks = split_range(max(len(self.a), 1), PAIR_BLOCK_SIZE)
        return np.concatenate(parallel_map(function, [self.take_pairs(block) for block in blocks]))

    def to_symmetric_matrix(self, code_count: int, entries: Array) -> sparse.csr_array:
        upper = sparse.csr_array((entries, (self.a, self.b)), shape=(code_count, code_count))
        raise_if_cancelled()
        return upper + upper.T

    def to_adjacency_matrix(self, code_count: int) -> sparse.csr_array:
        return self.to_symmetric_matrix(code_count, np.ones(len(self.a), np.int32))

    def to_adjacency_lists(self, code_count: int) -> list[Array]:
        adjacency = self.to_adjacency_matrix(code_count)
        return np.split(adjacency.indices, adjacency.indptr[1:-1])


class IndependenceModel(NamedTuple):
    """Expected row counts under the null hypothesis that the columns are independent."""

    row_count: float
    probabilities: Array  # By code: its frequency, or 1 / its column's value count if is_uniform.
    alpha: float
    is_uniform: bool

    def estimate_pair_counts(self, pairs: PairCounts) -> Array:
        return self.row_count * self.probabilities[pairs.a] * self.probabilities[pairs.b]

    def estimate_region_support(self, code_mask: Array, domains: Domains) -> float:
        set_probabilities = domains.sum_by_column(self.probabilities * code_mask)
        return float(self.row_count * set_probabilities[set_probabilities > 0].prod())

    def score_pairs(self, pairs: PairCounts) -> Array:
        return pairs.map_blocks(lambda block: compute_poisson_score(block.counts, self.estimate_pair_counts(block)))

    def _is_strong(self, pairs: PairCounts) -> Array:
        expected = self.estimate_pair_counts(pairs)
        threshold = self.alpha * expected
        if not self.is_uniform:
            threshold = np.maximum(threshold, expected + MIN_EXCESS_DEVIATIONS * np.sqrt(expected))
        # The factor stops rounding error from passing a count that equals the threshold.
        return pairs.counts > threshold * (1 + 1e-12)

    def select_strong_pairs(self, pairs: PairCounts) -> PairCounts:
        """Returns the inter-attribute summary: the strongly connected `pairs`, sorted by code."""
        indices = np.flatnonzero(pairs.map_blocks(self._is_strong))
        keys = (pairs.a[indices] * len(self.probabilities) + pairs.b[indices]).astype(np.uint64)
        raise_if_cancelled()
        entries = np.sort(keys << 32 | indices.view(np.uint64))  # Several times faster than argsort.
        raise_if_cancelled()
        return pairs.take_pairs(entries.astype(np.uint32))


def iterate_descending(scores: Array) -> Iterator[Array]:
    """Yields the stable descending order of `scores` in parts, each of which is sorted only when requested."""
    stride, upper = PAIR_BLOCK_SIZE // 100, np.inf
    for lower in [*np.sort(scores[::stride])[::-1][100::100], -np.inf]:
        raise_if_cancelled()
        indices = np.flatnonzero((scores > lower) & (scores <= upper))
        yield indices[np.argsort(-scores[indices], kind="stable")]
        upper = lower


def count_common_neighbors(adjacency: sparse.csr_array, domains: Domains, column: int, via: int) -> PairCounts:
    """Returns the intra-attribute summary: per pair of values of `column`, their common neighbors in column `via`."""
    codes, via_codes = domains.get_code_slice(column), domains.get_code_slice(via)
    common = adjacency[codes, via_codes] @ adjacency[via_codes, codes]
    common.sort_indices()
    a, b = np.repeat(np.arange(codes.start, codes.stop), np.diff(common.indptr)), common.indices + codes.start
    return PairCounts(a, b, common.data).take_pairs(a < b)
