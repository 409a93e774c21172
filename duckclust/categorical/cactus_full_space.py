"""The clustering phase of CACTUS (Ganti, Gehrke and Ramakrishnan, 1999), for clusters over all columns.

A set of values is a bitset: an integer with one bit per code. A projection is a cluster's set in one column.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import and_

import numpy as np

from duckclust.categorical.cactus_summaries import PairCounts
from duckclust.categorical.encoding import Domains
from duckclust.categorical.overlaps import count_overlaps
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.progress import track_progress

MAX_PROJECTIONS = 1000  # Per column. An intersection join is quadratic in this.
MAX_CANDIDATES = 2000  # Validation tests every source row against each candidate.
MAX_STEPS = 5_000_000  # Bitset operations in each of the two stages, whose worst case is exponential.


def _iterate_codes(bitset: int) -> Iterator[int]:
    while bitset:
        yield (code := bitset.bit_length() - 1)
        bitset ^= 1 << code


class CandidateSearch:
    """Generates candidate clusters from the strongly connected pairs. `limits_met` names the limits that it hit."""

    def __init__(self, strong_pairs: PairCounts, domains: Domains, kappa: int, min_values: int) -> None:
        self.domains, self.kappa, self.min_values = domains, kappa, min_values
        self.neighbor_sets = [self._to_bitset(codes) for codes in strong_pairs.to_adjacency_lists(domains.code_count)]
        spans = map(domains.get_code_slice, range(domains.column_count))
        self.column_sets = [(1 << span.stop) - (1 << span.start) for span in spans]
        self.limits_met: set[str] = set()
        self.remaining_steps = 0

    def find_candidates(self) -> Array:
        """Returns the regions whose sets are pairwise strongly connected, as masks over the codes."""
        projections_by_column = []
        for column in track_progress(range(self.domains.column_count), "projections"):
            projections_by_column.append(self._find_projections(column))
            if not projections_by_column[-1]:
                break
        self.remaining_steps = MAX_STEPS
        combinations = self._combine_projections(sorted(projections_by_column, key=len))
        regions = self._truncate_to_limit(combinations, MAX_CANDIDATES, "candidates")
        masks = np.zeros((len(regions), self.domains.code_count), bool)
        for mask, region in zip(masks, regions, strict=True):
            mask[list(_iterate_codes(region))] = True
        return masks

    def _to_bitset(self, codes: Array) -> int:
        raise_if_cancelled()
        mask = np.zeros(self.domains.code_count, bool)
        mask[codes] = True
        return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")

    def _find_siblings(self, bitset: int) -> int:
        """Returns the codes that are strongly connected with every code in `bitset`."""
        return reduce(and_, map(self.neighbor_sets.__getitem__, _iterate_codes(bitset)))

    def _find_projections(self, column: int) -> list[int]:
        """Returns the intersection join of the projections on `column` with respect to each other column."""
        joined = [self.column_sets[column]]
        for other in range(self.domains.column_count):
            if other != column and joined:
                self.remaining_steps = MAX_STEPS // self.domains.column_count**2 + MAX_PROJECTIONS
                sibling_sets = self._find_sibling_sets(column, other)
                extended = [self._find_siblings(siblings) & self.column_sets[column] for siblings in sibling_sets]
                joined = self._intersect_pairwise(joined, self._select_largest_sets(extended))
        return joined

    def _find_sibling_sets(self, column: int, other: int) -> list[int]:
        """Returns the siblings in column `other` of each distinguishing set: up to kappa values of `column`."""
        neighbor_sets = self.neighbor_sets[self.domains.get_code_slice(column)]
        single_value_sets = self._select_largest_sets(bitset & self.column_sets[other] for bitset in neighbor_sets)
        sibling_sets = frontier = single_value_sets
        for _ in range(self.kappa - 1):
            seen = set(sibling_sets)
            frontier = [
                bitset for bitset in self._intersect_pairwise(frontier, single_value_sets) if bitset not in seen
            ]
            sibling_sets = self._select_largest_sets(sibling_sets + frontier)
        return sibling_sets

    def _intersect_pairwise(self, first: list[int], second: list[int]) -> list[int]:
        return self._select_largest_sets(x & y for x in self._iterate_within_budget(first, len(second)) for y in second)

    def _select_largest_sets(self, bitsets: Iterable[int]) -> list[int]:
        """Returns up to MAX_PROJECTIONS distinct `bitsets` that have at least min_values codes, largest first."""
        eligible = (bitset for bitset in set(bitsets) if bitset.bit_count() >= self.min_values)
        ordered = sorted(eligible, key=lambda bitset: (-bitset.bit_count(), bitset))
        return self._truncate_to_limit(ordered, MAX_PROJECTIONS, "projections")

    def _combine_projections(self, projections_by_column: list[list[int]]) -> Iterator[int]:
        """Yields each union of one projection per column in which all projections are strongly connected."""
        if not projections_by_column:
            yield 0
            return
        first, *others = projections_by_column
        for projection in self._iterate_within_budget(first, sum(map(len, others))):
            unconnected = ~self._find_siblings(projection)
            compatible = [[bitset for bitset in bitsets if not bitset & unconnected] for bitsets in others]
            if all(compatible):
                yield from (projection | region for region in self._combine_projections(compatible))

    def _iterate_within_budget(self, bitsets: list[int], steps_per_item: int) -> Iterator[int]:
        """Yields `bitsets` until remaining_steps is exhausted, but always the first."""
        for index, bitset in enumerate(bitsets):
            raise_if_cancelled()
            if index and self.remaining_steps < 0:
                self.limits_met.add("steps")
                return
            self.remaining_steps -= steps_per_item + 1
            yield bitset

    def _truncate_to_limit(self, bitsets: Iterable[int], max_count: int, limit_name: str) -> list[int]:
        """Returns the first `max_count` of `bitsets`, and records `limit_name` if there are more."""
        selected: list[int] = []
        for bitset in bitsets:
            if len(selected) == max_count:
                self.limits_met.add(limit_name)
                break
            selected.append(bitset)
        return selected


def is_maximal(code_masks: Array) -> Array:
    """Returns, for each of the distinct regions in `code_masks`, whether no other region contains it."""
    overlaps = count_overlaps(code_masks, np.ones(code_masks.shape[1]))
    return (overlaps == overlaps.diagonal()[:, None]).sum(1) == 1
