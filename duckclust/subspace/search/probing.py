"""The k-nearest-neighbor search over either layout.

A query scans its most relevant cells first, which sets its threshold, and then the other cells that it cannot prune.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.task_context import get_thread_count
from duckclust.subspace.search.box_layout import BoxLayout
from duckclust.subspace.search.box_scan import BoxScanner
from duckclust.subspace.search.code_layout import CodeLayout
from duckclust.subspace.search.code_scan import CodeScanner
from duckclust.subspace.search.neighbor_heap import NeighborHeaps, decode_scores, finalize_heaps

MAX_BATCH_QUERIES = 512  # Larger batches reuse a leaf more often, but their codes would outgrow the L2 cache.
MIN_BATCH_QUERIES = 8  # Keeps a search with few queries on one thread, without the cost of scheduling.
MIN_BATCH_TERMS = 2_000_000  # Distance terms, if nothing is pruned. Does the same for a small index.
TERMS_PER_ROUND = 8_000_000_000  # Distance terms between two cancellation checks, if nothing is pruned.
KTH_SCORE_FEATURE = 3  # Its index in the result of `CellRanking.get_features`.

type Layout = BoxLayout | CodeLayout


class Scanner(Protocol):
    """The state of one batch of queries. A probe mask has the shape (cells, queries)."""

    initial_probes: int
    heaps: NeighborHeaps
    cell_costs: Array  # Like a probe mask. The lower a cost, the more relevant the cell.
    cell_spreads: Array  # A measure of each cell's extent, in the unit of the costs.
    cost_unit: float  # Converts costs to a unit that updates do not change.
    score_offset: float  # What a score has in addition to a cost.
    cycle_count: float  # An estimate from counted work, which does not depend on the machine's speed.

    def find_cells_in_range(self) -> Array: ...

    def scan_cells(self, probe_mask: Array, first_cell: int) -> None: ...


class Approximation(NamedTuple):
    """What a search may skip among the first `cell_count` cells, or all. The default is an exact search."""

    cell_count: int | None = None
    probes: int | None = None
    priority_limit: float | None = None
    weights: Sequence[float] = ()  # Of the features of a `CellRanking`.


EXACT = Approximation()


class CellRanking(NamedTuple):
    """What tells whether a query needs a cell, beside the cell's cost."""

    costs: Array
    query_features: Array  # Each query's lowest and mean cost, and its k-th score after the initial cells.
    cell_spreads: Array
    unit: float

    def get_features(self, cells: Array) -> Array:
        """Returns the cost and the features of each query's `cells`, with shape (queries, cells, features)."""
        costs, query_features = self.costs[cells, np.arange(len(cells))[:, None]], self.query_features.T[:, :, None]
        return np.stack(np.broadcast_arrays(costs, *query_features, self.cell_spreads[cells]), axis=-1) * self.unit

    def find_cells_within(self, weights: Sequence[float], priority_limit: float) -> Array:
        """Returns a probe mask. A query that lacks k rows so far gets every cell."""
        with np.errstate(invalid="ignore", over="ignore"):
            limits = priority_limit / self.unit - np.einsum("ij,j->i", self.query_features, np.array(weights[:-1]))
            limits = np.where(np.isfinite(limits), limits, np.inf).astype(self.costs.dtype)
        return self.costs + (weights[-1] * self.cell_spreads[:, None]).astype(self.costs.dtype) <= limits


def create_scanner(layout: Layout, queries: Array, k: int) -> Scanner:
    queries = np.require(queries, np.float64, ["C", "W"])
    return BoxScanner(layout, queries, k) if isinstance(layout, BoxLayout) else CodeScanner(layout, queries, k)


@nonallocating_kernel
def _fill_lowest_costs(costs: Array, cell_sizes: Array, lowest_costs: Array, lowest_cells: Array) -> None:
    """Keeps each query's lowest costs of non-empty cells, in ascending order."""
    last = lowest_costs.shape[0] - 1
    for cell in range(len(costs)):
        for query in range(costs.shape[1] if cell_sizes[cell] else 0):
            cost, position = costs[cell, query], last
            if cost < lowest_costs[last, query]:
                while position and cost < lowest_costs[position - 1, query]:
                    lowest_costs[position, query] = lowest_costs[position - 1, query]
                    lowest_cells[position, query] = lowest_cells[position - 1, query]
                    position -= 1
                lowest_costs[position, query], lowest_cells[position, query] = cost, cell


def select_cells(costs: Array, cell_sizes: Array, probes: int, k: int) -> Array:
    """Returns a probe mask of the `probes` lowest-cost cells, extended until they contain `k` rows."""
    ascending_sizes = np.sort(cell_sizes[cell_sizes > 0])
    if probes >= len(ascending_sizes) or k >= ascending_sizes.sum():
        return np.ones(costs.shape, bool)
    shape = max(probes, int(np.searchsorted(ascending_sizes.cumsum(), k)) + 1), costs.shape[1]
    cells, probe_mask = np.zeros(shape, np.int32), np.zeros(costs.shape, bool)
    _fill_lowest_costs(costs, cell_sizes, np.full(shape, np.inf, costs.dtype), cells)
    is_required = cell_sizes[cells].cumsum(0) - cell_sizes[cells] < k
    probe_mask[cells, np.arange(shape[1])] = is_required | (np.arange(shape[0]) < probes)[:, None]
    return probe_mask


class BatchSearch:
    """Scans each query's initial cells when it is created, and the others in `scan_other_cells`."""

    def __init__(self, layout: Layout, queries: Array, k: int, approximation: Approximation = EXACT) -> None:
        self.leaves, self.k, self.approximation = layout.leaves, k, approximation
        self.scanner = scanner = create_scanner(layout, queries, k)
        self.cell_sizes = layout.leaves.count_cell_rows()[: approximation.cell_count]
        self.costs = scanner.cell_costs[: approximation.cell_count]
        probes = min(scanner.initial_probes, approximation.probes or scanner.initial_probes)
        self.initial_mask = select_cells(self.costs, self.cell_sizes, probes, k)
        self._scan_cells(self.initial_mask)

    def _scan_cells(self, probe_mask: Array) -> None:
        max_cell_rows = int(np.diff(self.leaves.leaf_offsets).max()) * self.leaves.leaf_size
        for cells in split_range(len(probe_mask), TERMS_PER_ROUND // (self.scanner.heaps.queries.size * max_cell_rows)):
            raise_if_cancelled()
            self.scanner.scan_cells(probe_mask[cells], cells.start)

    @cached_property
    def _cost_summaries(self) -> tuple[Array, Array]:
        lowest_costs = self.costs.min(0, initial=np.inf, where=self.cell_sizes[:, None] > 0)
        return lowest_costs, self.costs.mean(0, np.float64)

    def describe_cells(self, kth_scores: Array) -> CellRanking:
        scanner = self.scanner
        query_features = np.column_stack([*self._cost_summaries, kth_scores - scanner.score_offset])
        return CellRanking(self.costs, query_features, scanner.cell_spreads[: len(self.costs)], scanner.cost_unit)

    def scan_other_cells(self) -> None:
        (_, probes, priority_limit, weights), heaps = self.approximation, self.scanner.heaps
        probe_mask = self.scanner.find_cells_in_range()
        skippable_mask = probe_mask[: len(self.costs)]
        skippable_mask &= ~self.initial_mask
        if probes is not None:
            skippable_mask &= select_cells(self.costs, self.cell_sizes, probes, self.k)
        if priority_limit is not None:
            ranking = self.describe_cells(decode_scores(heaps.approximate_keys[:, 0]))
            skippable_mask &= ranking.find_cells_within(weights, priority_limit)
        self._scan_cells(probe_mask)


def find_nearest_rows(
    layout: Layout, queries: Array, k: int, approximation: Approximation = EXACT
) -> tuple[Array, Array]:
    """Returns the slots and distances of each query's `k` nearest rows. Requires a query, and `k` rows to return.

    A query's result does not depend on the others in its batch.
    """

    def search_slice(batch: slice) -> tuple[Array, Array]:
        (search := BatchSearch(layout, queries[batch], k, approximation)).scan_other_cells()
        finalize_heaps(layout.leaves, heaps := search.scanner.heaps)
        return heaps.slots, heaps.distances

    min_size = max(MIN_BATCH_QUERIES, MIN_BATCH_TERMS // layout.leaves.points.size)
    batch_size = min(max(-(-len(queries) // get_thread_count()), min_size), MAX_BATCH_QUERIES)
    slots, distances = zip(*parallel_map(search_slice, split_range(len(queries), batch_size)), strict=True)
    return np.concatenate(slots), np.concatenate(distances)
