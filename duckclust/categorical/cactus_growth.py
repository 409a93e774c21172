"""The kernels that grow one CACTUS region from a strongly connected pair of values."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel, to_runtime_int

MIN_RELATIVE_GAIN = 0.05  # A smaller gain in the objective, or in covered rows, does not justify a longer result.
MAX_READABLE_VALUES = 20  # A longer IN list is hard to read, so the score is penalized above this set size.
MAX_FINAL_GROWTH = 0.25  # Fraction by which a long set may still grow to become maximal; limits the added penalty.
EXCESS_EXPONENT = 6.0  # G alone would drop a tenth of the rows per added column, giving small regions with long rules.


class GrowthContext(NamedTuple):
    """The read-only data that all seeds use."""

    codes: Array  # Shape (columns, rows).
    row_major_codes: Array
    weights: Array
    offsets: Array  # Of each column's codes.
    neighbor_offsets: Array  # This and the next list the codes that are strongly connected with each code.
    neighbors: Array
    probabilities: Array  # By code.
    row_count: float
    min_values: int


class RegionState(NamedTuple):
    code_mask: Array
    set_sizes: Array
    set_probabilities: Array  # 0 for an unused column.
    neighbor_counts: Array  # For each code, the selected codes that are strongly connected with it.
    # Each column c in which a row fails adds column_count + c, so a single failure identifies its column.
    mismatches: Array
    # Scratch space. Two more entries than codes, for the negative ones.
    counts: Array
    deltas: Array
    rows: Array

    @classmethod
    def create_empty(cls, context: GrowthContext) -> RegionState:
        (column_count, row_count), code_count = context.codes.shape, len(context.probabilities)
        return cls(
            np.zeros(code_count, bool),
            np.zeros(column_count, np.int64),
            np.zeros(column_count),
            np.zeros(code_count, np.int64),
            np.zeros(row_count, np.int32),
            np.empty(code_count + 2),
            np.empty(code_count + 2, np.int32),
            np.empty((2, row_count), np.uint32),
        )


@nonallocating_kernel
def _count_required_neighbors(region: RegionState, column: int) -> int:
    """An unselected code is eligible if it is strongly connected with all the selected codes of other columns."""
    count = -region.set_sizes[column]
    for size in region.set_sizes:
        count += size
    return count


@nonallocating_kernel
def _extend_column(context: GrowthContext, region: RegionState, column: int, start: int, stop: int) -> None:
    """Selects the eligible codes from `start` to `stop`, which belong to `column`."""
    increment, required_count = len(context.codes) + column, _count_required_neighbors(region, column)
    deltas, mismatches, column_codes = region.deltas, region.mismatches, context.codes[column]
    for index in range(len(deltas)):
        deltas[index] = 0 if region.set_sizes[column] else increment
    for code in range(start, stop):
        if region.neighbor_counts[code] == required_count and not region.code_mask[code]:
            region.code_mask[code] = True
            deltas[code + 2] -= increment
            region.set_sizes[column] += 1
            region.set_probabilities[column] += context.probabilities[code]
            for index in range(context.neighbor_offsets[code], context.neighbor_offsets[code + 1]):
                region.neighbor_counts[context.neighbors[index]] += 1
    for row in range(len(mismatches)):
        mismatches[row] += deltas[np.uint32(column_codes[row] + 2)]


@nonallocating_kernel
def _count_candidate_codes(context: GrowthContext, region: RegionState) -> float:
    """Counts all codes of matching rows, and the failing code of rows that fail in one column. Returns the support."""
    codes, weights, mismatches, counts = context.row_major_codes, context.weights, region.mismatches, region.counts
    support, column_count, matching, failing = 0.0, codes.shape[1], region.rows[0], region.rows[1]
    matching_count = failing_count = np.uintp(0)
    for code in range(len(counts)):
        counts[code] = 0.0
    for row in range(len(mismatches)):  # Without branches, which would be unpredictable.
        matching[matching_count] = failing[failing_count] = row
        matching_count += np.uintp(mismatches[row] == 0)
        failing_count += np.uintp(np.uint32(mismatches[row] - column_count) < np.uint32(column_count))
    for row in matching[:matching_count]:
        support += weights[row]
        for column in range(column_count):
            counts[codes[row, column]] += weights[row]
    for row in failing[:failing_count]:
        counts[codes[row, np.uintp(mismatches[row] - column_count)]] += weights[row]
    return support


@nonallocating_kernel
def _sum_eligible_codes(context: GrowthContext, region: RegionState, column: int) -> tuple[int, float, float]:
    """Returns the number of the column's eligible codes, and the sums of their counts and of their probabilities."""
    code_count, support, probability, required_count = 0, 0.0, 0.0, _count_required_neighbors(region, column)
    for code in range(context.offsets[column], context.offsets[column + 1]):
        if region.neighbor_counts[code] == required_count and not region.code_mask[code]:
            code_count, support = code_count + 1, support + region.counts[code]
            probability += context.probabilities[code]
    return code_count, support, probability


@nonallocating_kernel
def _count_excess_values(set_size: int) -> int:
    return set_size - MAX_READABLE_VALUES if set_size > MAX_READABLE_VALUES else 0


@nonallocating_kernel
def _compute_objective(support: float, expected: float, excess_value_count: int) -> float:
    """Returns what greedy growth maximizes: `score_region`, weighted by the support in excess of expectation."""
    expected, penalty = expected + 1e-300, 1 + excess_value_count / MAX_READABLE_VALUES
    if support <= expected:
        return 0.0
    score = support * (math.log(support) - math.log(expected)) - (support - expected)
    return score / penalty * ((support - expected) / penalty) ** EXCESS_EXPONENT


@nonallocating_kernel
def _find_best_column(context: GrowthContext, region: RegionState) -> int:
    """Returns the best new column, or else the best used one to extend; -1 if no step gains enough."""
    support, expected, excess_count = _count_candidate_codes(context, region), context.row_count, to_runtime_int(0)
    for column in range(len(region.set_sizes)):
        expected *= region.set_probabilities[column] if region.set_sizes[column] else 1.0
        excess_count += _count_excess_values(region.set_sizes[column])
    best_objective = threshold = (1 + MIN_RELATIVE_GAIN) * _compute_objective(support, expected, excess_count)
    best, is_best_new = -1, False
    for column in range(len(region.set_sizes)):
        code_count, added_support, probability = _sum_eligible_codes(context, region, column)
        size = region.set_sizes[column]
        objective = _compute_objective(
            support + added_support if size else added_support,
            expected * (1 + probability / region.set_probabilities[column] if size else probability),
            excess_count + _count_excess_values(size + code_count) - _count_excess_values(size),
        )
        is_better = objective > best_objective if is_best_new == (size == 0) else size == 0
        if is_better and objective > threshold and code_count >= (1 if size else context.min_values):
            best, best_objective, is_best_new = column, objective, size == 0
    return best


@nonallocating_kernel
def grow_region(context: GrowthContext, region: RegionState, seed_codes: Array, max_steps: int) -> bool:
    """Adds `seed_codes`, then makes up to `max_steps` greedy steps. Returns True if the region is complete."""
    for code in seed_codes:
        column = to_runtime_int(0)
        while context.offsets[column + 1] <= code:
            column += 1
        _extend_column(context, region, column, code, code + 1)
    for _ in range(max_steps):
        column = _find_best_column(context, region)
        if column < 0:
            break
        _extend_column(context, region, column, context.offsets[column], context.offsets[column + 1])
    else:
        return False
    for column in range(len(region.set_sizes)):  # Makes each set maximal, unless it would become too long.
        size, code_count = region.set_sizes[column], _sum_eligible_codes(context, region, column)[0]
        if size and code_count and (size + code_count <= MAX_READABLE_VALUES or code_count <= size * MAX_FINAL_GROWTH):
            _extend_column(context, region, column, context.offsets[column], context.offsets[column + 1])
    return True
