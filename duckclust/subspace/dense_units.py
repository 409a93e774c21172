"""Depth-first search for a grid's maximal dense units, so that a unit of k dimensions costs k² steps, not 2^k."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.subspace.bitmaps import count_common_bits, count_set_bits, intersect_bitmaps, unpack_bits

MAX_UNITS = 20_000  # Every search step is checked against all units so far, so time grows quadratically.
WORDS_PER_ROUND = 50_000_000  # Bitmap words processed between two cancellation checks.
MAX_ROUNDS = 600  # Turns an exponential search into an error after 3e10 words.


class _SearchStack(NamedTuple):
    """Level k describes the unit that consists of `intervals[:k]`."""

    intervals: Array
    row_bitmaps: Array
    min_counts: Array
    candidates: Array  # The intervals that extend the unit to another dense unit.
    next_candidates: Array  # The index of the first unvisited candidate.
    candidate_counts: Array


@inline_kernel
def _is_subsumed(unit_bitmaps: Array, unit_count: int, intervals: Array, extra_intervals: Array) -> bool:
    """Returns whether a recorded unit contains all of `intervals` and `extra_intervals`."""
    for word in range((unit_count + 63) // 64):
        unit_bits = -1
        for group in (intervals, extra_intervals):
            for interval in group:
                unit_bits &= unit_bitmaps[interval, word]
                if not unit_bits:
                    break
        if unit_bits:
            return True
    return False


@nonallocating_kernel
def _resume_search(
    bitmaps: Array,
    min_counts: Array,
    dimensions: Array,
    stack: _SearchStack,
    unit_bitmaps: Array,
    level: int,
    unit_count: int,
) -> tuple[int, int]:
    """Runs one round, and returns the new `level` (-1 when finished) and `unit_count`.

    Bit u of `unit_bitmaps[i]` is set if maximal unit u contains interval i.
    """
    word_count = 0
    while level >= 0 and word_count < WORDS_PER_ROUND and unit_count <= MAX_UNITS:
        candidates = stack.candidates[level, stack.next_candidates[level] : stack.candidate_counts[level]]
        word_count += (len(candidates) + 1) * bitmaps.shape[1] + unit_count // 8
        if len(candidates) == 0 or _is_subsumed(unit_bitmaps, unit_count, stack.intervals[:level], candidates):
            level -= 1
            continue
        stack.next_candidates[level] += 1
        stack.intervals[level] = added = candidates[0]
        level += 1
        row_bitmap, min_count = stack.row_bitmaps[level], max(stack.min_counts[level - 1], min_counts[added])
        intersect_bitmaps(stack.row_bitmaps[level - 1], bitmaps[added], row_bitmap)
        candidate_count = 0
        for other in candidates:
            if dimensions[other] == dimensions[added]:
                continue
            if count_common_bits(row_bitmap, bitmaps[other]) >= max(min_count, min_counts[other]):
                stack.candidates[level, candidate_count] = other
                candidate_count += 1
        stack.min_counts[level] = min_count
        stack.next_candidates[level], stack.candidate_counts[level] = 0, candidate_count
        if candidate_count == 0 and not _is_subsumed(unit_bitmaps, unit_count, stack.intervals[:level], candidates[:0]):
            for interval in stack.intervals[:level]:
                unit_bitmaps[interval, unit_count // 64] |= 1 << (unit_count % 64)
            unit_count += 1
    return level, unit_count


def find_maximal_units(bitmaps: Array, min_counts: Array, dimensions: Array, error_hint: str) -> list[Array]:
    """Returns the dense units that are not projections of others, each as ascending interval indices.

    The three arrays have one entry per interval. A unit is dense if its row count reaches all its `min_counts`.
    """
    row_counts = count_set_bits(bitmaps)
    # Small intervals first: their branches end soonest, which leaves a large cluster's intervals in one branch.
    by_row_count = np.argsort(row_counts, kind="stable")
    dense_intervals = by_row_count[row_counts[by_row_count] >= min_counts[by_row_count]]
    depth = len(np.unique(dimensions[dense_intervals])) + 1
    shapes = [depth, (depth, bitmaps.shape[1]), depth, (depth, len(dense_intervals)), depth, depth]
    stack = _SearchStack(*(np.zeros(shape, np.int64) for shape in shapes))
    stack.row_bitmaps[0], stack.candidates[0], stack.candidate_counts[0] = -1, dense_intervals, len(dense_intervals)
    unit_bitmaps = np.zeros((len(bitmaps), MAX_UNITS // 64 + 1), np.int64)
    level = unit_count = 0
    for _ in range(MAX_ROUNDS):
        raise_if_cancelled()
        level, unit_count = _resume_search(bitmaps, min_counts, dimensions, stack, unit_bitmaps, level, unit_count)
        if unit_count > MAX_UNITS:
            raise InputError(f"the grid has over {MAX_UNITS} maximal dense units; {error_hint}")
        if level < 0:
            masks = (*unpack_bits(unit_bitmaps[:, [word]], 64).T for word in range((unit_count + 63) // 64))
            return [np.flatnonzero(mask) for mask in masks][:unit_count]
    raise InputError(f"the grid has too many dense units to search; {error_hint}")
