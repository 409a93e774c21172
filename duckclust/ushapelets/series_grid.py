"""Assigns readings to the steps of regular series: one series for each id, or for each id and period."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.ragged import compute_offsets
from duckclust.ushapelets.grid_step import MAX_TICKS, GridStep

MAX_STEPS = 1_000_000  # Limits one series to 8 MB, so that too small a step is an error and does not use all memory.
MAX_EMPTY_STEPS = 100_000_000  # Limits the missing values in one block of series to 800 MB.


class SeriesLayout(NamedTuple):
    """The series of a block of ids, ordered by id and time, and stored contiguously."""

    ids: Array
    start_times: Array
    first_steps: Array  # Each series' first step, counted from its id's origin.
    lengths: Array
    last_steps: Array  # Each series' last step that `stop` allows, counted from its id's origin.
    reading_indices: Array  # For each selected reading, the index of its step in the contiguous series.
    selection: Array | slice  # The readings from `start` through `stop`.


def _reduce_by_id(function: np.ufunc, ids: Array, values: Array, initial: float, id_count: int) -> Array:
    results = np.full(id_count, initial, values.dtype)
    function.at(results, ids, values)
    return results


def _check_size(lengths: Array, reading_count: int) -> None:
    if lengths.max(initial=0) > MAX_STEPS or lengths.sum() - reading_count > MAX_EMPTY_STEPS:
        raise InputError(
            f"a series would have {lengths.max():,} steps, above the limit of {MAX_STEPS:,} or nearly all empty; "
            "use a longer step, or narrow start and stop"
        )


class SeriesGrid(NamedTuple):
    step: GridStep
    split: GridStep | None  # A whole number of steps, with the same coordinates.
    start: Array | None  # One time.
    stop: Array | None

    def compute_layout(self, ids: Array, times: Array) -> SeriesLayout:
        """`ids` count from 0, and each up to the largest has a reading."""
        step, id_count = self.step, int(ids.max()) + 1
        origins, origin_times = self._compute_origins(ids, times, id_count)
        coordinates = step.to_coordinates(times)
        steps = step.compute_step_indices(coordinates, origins[:1] if (origins == origins[0]).all() else origins[ids])
        if self.stop is None:
            last_steps = (
                np.full(id_count, MAX_TICKS) if self.split else _reduce_by_id(np.maximum, ids, steps, -1, id_count)
            )
        else:
            last_steps = step.compute_step_indices(step.to_coordinates(self.stop), origins)
        selection: Array | slice = slice(None)
        if self.stop is not None or steps.min() < 0:
            selection = (steps >= 0) & (steps <= last_steps[ids])
        ids, steps = ids[selection], steps[selection]
        if not self.split:
            _check_size(lengths := np.maximum(last_steps + 1, 0), len(ids))
            indices, first_steps = compute_offsets(lengths)[ids] + steps, np.zeros(id_count, np.int64)
            return SeriesLayout(np.arange(id_count), origin_times, first_steps, lengths, last_steps, indices, selection)
        if self.split.unit == "months" != step.unit:
            periods = self.split.compute_step_indices(coordinates[selection], origins[ids])
        else:
            periods = steps // round(self.split.length / step.length)
        series_ids, series_periods, series_indices = _find_distinct_pairs(ids, periods)
        starts, ends = (self.split.add_steps(origins[series_ids], series_periods + shift) for shift in (0, 1))
        if self.split.unit == "months" != step.unit:
            first_steps, lengths = (starts - origins[series_ids]) // step.length, (ends - starts) // step.length
        else:
            lengths = np.full(len(series_ids), round(self.split.length / step.length))
            first_steps = series_periods * lengths
        _check_size(lengths, len(ids))
        indices = (compute_offsets(lengths)[:-1] - first_steps)[series_indices] + steps
        start_times = step.to_times(starts)
        return SeriesLayout(series_ids, start_times, first_steps, lengths, last_steps[series_ids], indices, selection)

    def _compute_origins(self, ids: Array, times: Array, id_count: int) -> tuple[Array, Array]:
        """Returns the coordinate and the time at which each id's grid begins."""
        if self.start is not None:
            first_times = self.start.repeat(id_count)
        else:
            first_times = _reduce_by_id(np.minimum, ids, times, times.max(), id_count)
            if self.split or not (self.step.is_inferred or self.step.unit == "number"):
                origins = (self.split or self.step).floor_times(first_times)
                return origins, self.step.to_times(origins)
        return self.step.to_coordinates(first_times), first_times


def _find_distinct_pairs(ids: Array, periods: Array) -> tuple[Array, Array, Array]:
    """Returns the ids and periods of the distinct pairs in ascending order, and each reading's index among them."""
    period_count = int(periods.max(initial=0)) + 1
    pair_count = period_count * (int(ids.max(initial=0)) + 1)
    if pair_count >= MAX_TICKS:
        raise InputError(f"an id's readings span {period_count:,} periods; use a longer split, or set start and stop")
    keys = ids * period_count + periods
    if pair_count <= len(keys):  # The usual case, in which a table replaces the sort.
        is_present = np.bincount(keys) > 0
        distinct_keys, indices = np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[keys]
    else:
        distinct_keys, indices = np.unique(keys, return_inverse=True)
    return *np.divmod(distinct_keys, period_count), indices
