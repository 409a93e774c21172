"""A stream's present, which advances only on enough evidence, so that rows from a wrong clock cannot age its periods.

Rows after the present are counted like any others. They are *pending* until later rows either continue from them, as
after a real silence, or continue from the present.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.time_spans import TimeSpan, find_spans, keep_dominant_gap, merge_spans
from duckclust.streams.time_grid import DAY, Time, TimeType

EXTREME_TIME_COUNT = 4096  # The times kept at each end of a batch. Selecting them costs little beside reading it.
# Up to the larger of these, rows of a batch are too few to advance the present alone.
FEW_ROWS, FEW_FRACTION = 32, 0.01
GAP_SPACINGS = 32  # A Poisson stream has a gap of this many mean spacings with probability e^-32.
MIN_GAP, MIN_JUMP = 3 * DAY, 62 * DAY  # Longer than a weekend, and than two monthly batches.
NUMERIC_GAP_FRACTION = 1 / 8  # Numbers have no calendar, so their minimum gap is a fraction of the stream's duration.
_STORED_KEYS = ("start", "present", "as_of", "latest", "rows", "pending")


class TimeExtremes(NamedTuple):
    """The earliest and the latest EXTREME_TIME_COUNT times of some rows, in ascending order."""

    times: Array = np.empty(0, np.int64)
    row_count: int = 0
    spans: Sequence[TimeSpan] = ()  # Of all the times.

    @classmethod
    def from_times(cls, times: Array) -> TimeExtremes:
        return cls(_select_extreme_times(times), len(times), find_spans(times))

    def merge(self, other: TimeExtremes) -> TimeExtremes:
        times = _select_extreme_times(np.concatenate([self.times, other.times]))
        return TimeExtremes(times, self.row_count + other.row_count, merge_spans([*self.spans, *other.spans]))

    @property
    def few_count(self) -> int:
        return min(max(FEW_ROWS, int(FEW_FRACTION * self.row_count)), EXTREME_TIME_COUNT - 1)

    @property
    def max_outlier_count(self) -> int:
        """Outliers are few, and also a clear minority."""
        return min(self.few_count, (self.row_count + 2) // 4)

    def get_gaps(self, start: Time) -> tuple[Array, Array, Array]:
        """Returns, for each row from `start` on: its time, the gap before it, and the number of rows from it on."""
        times, later_counts = self.times, np.arange(len(self.times), 0, -1)
        is_after_omitted = np.zeros(len(times), bool)
        if omitted_count := self.row_count - len(times):
            later_counts[:EXTREME_TIME_COUNT] += omitted_count
            is_after_omitted[EXTREME_TIME_COUNT] = True
            early, *late = keep_dominant_gap(self.spans)
            if late and min(early.row_count, late[0].row_count) >= EXTREME_TIME_COUNT:  # Adds the rows beside the gap.
                times = np.insert(times, EXTREME_TIME_COUNT, [early.last, late[0].first])
                later_counts = np.insert(later_counts, EXTREME_TIME_COUNT, [late[0].row_count + 1, late[0].row_count])
                is_after_omitted = np.insert(is_after_omitted, EXTREME_TIME_COUNT, [True, False])
        rows = slice(np.searchsorted(times, start), None)
        with np.errstate(over="ignore"):
            gaps = np.diff(times[rows].astype(np.float64), prepend=float(start))
        return times[rows], np.where(is_after_omitted[rows], 0, gaps), later_counts[rows]


def _select_extreme_times(times: Array) -> Array:
    ordered = times if (times[1:] >= times[:-1]).all() else np.sort(times)
    return np.delete(ordered, slice(EXTREME_TIME_COUNT, -EXTREME_TIME_COUNT))


def _compute_gap_limits(durations: Array, row_counts: Array | int, time_type: TimeType) -> tuple[Array, Array]:
    """Returns the lengths above which a gap is unusual, and is a jump, after rows that span `durations`."""
    with np.errstate(over="ignore"):
        random_gaps = GAP_SPACINGS * durations / np.maximum(np.asarray(row_counts) - 1, 1)
    if time_type.has_dates:
        return np.maximum(random_gaps, MIN_GAP), np.maximum(random_gaps, np.maximum(durations, MIN_JUMP))
    durations = np.where(durations > 0, durations, np.inf)  # One numeric time says nothing about the unit.
    return np.maximum(random_gaps, NUMERIC_GAP_FRACTION * durations), np.maximum(random_gaps, durations)


class Clock(NamedTuple):
    start_time: Time  # The first time, apart from outliers.
    present_time: Time  # Periods age by it, and rows before it are late.
    as_of_time: Time  # The last time of a default horizon: the present, or that of the last pending row.
    latest_time: Time  # The maximum of all times.
    row_count: int
    pending_count: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Clock:
        return cls(*(stored[key] for key in _STORED_KEYS))

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS, self, strict=True))

    @classmethod
    def from_first_batch(cls, batch: TimeExtremes, time_type: TimeType) -> Clock:
        times, outlier_count = batch.times, batch.max_outlier_count if batch.row_count > 2 else 0
        early_times = times[: outlier_count + 1].astype(np.float64)
        with np.errstate(over="ignore"):
            durations, gaps = float(times[-1 - outlier_count]) - early_times[1:], np.diff(early_times)
        jumps = np.flatnonzero(gaps > _compute_gap_limits(durations, batch.row_count - 2 * outlier_count, time_type)[1])
        start_time, median_time = times[jumps.max(initial=-1) + 1].item(), times[(len(times) - 1) // 2].item()
        early = keep_dominant_gap(batch.spans)[0]
        if early.row_count > batch.few_count:  # Even a majority beyond a jump may be from a wrong clock.
            median_time = max(min(median_time, early.last), start_time)
        return cls(start_time, median_time, median_time, median_time, 0).advance(batch, time_type)

    @property
    def aging_times(self) -> list[Time]:
        return [self.present_time, self.as_of_time, self.latest_time]

    def advance(self, batch: TimeExtremes, time_type: TimeType) -> Clock:
        """Returns the clock after `batch`."""
        row_count = self.row_count + batch.row_count
        times, gaps, later_counts = batch.get_gaps(self.present_time)
        if not len(times):
            return self._replace(row_count=row_count)
        previous_times = np.append(self.present_time, times)
        with np.errstate(over="ignore"):
            durations = previous_times[:-1].astype(np.float64) - self.start_time
        gap_limits, jump_limits = _compute_gap_limits(durations, row_count - later_counts, time_type)
        is_jump = gaps > jump_limits
        is_outlier = is_jump & (later_counts <= batch.max_outlier_count) & (row_count > 2)
        end_index = _find_first(is_outlier)
        is_pending = is_jump | (gaps > gap_limits) & (later_counts <= batch.few_count)
        counts = np.append(later_counts, 0) - np.append(later_counts, 0)[end_index]  # Without the outliers.

        earlier_pending_count = 0
        if self.pending_count and is_pending[0] and end_index and not self._is_jump(times[0], time_type):
            earlier_pending_count = self.pending_count
            is_pending[0] = earlier_pending_count + counts[0] <= FEW_ROWS
        present_index = _find_first(is_pending[:end_index])
        as_of_time = previous_times[end_index].item()
        # Pending rows stay in the default horizon, unless the batch has rows long before them.
        if not end_index or self.as_of_time - as_of_time <= gap_limits[end_index - 1]:
            as_of_time = max(as_of_time, self.as_of_time)
        pending_count = int(counts[present_index]) + (0 if present_index else earlier_pending_count)
        latest_time = max(self.latest_time, times[-1].item())
        return Clock(
            self.start_time, previous_times[present_index].item(), as_of_time, latest_time, row_count, pending_count
        )

    def _is_jump(self, time: Time, time_type: TimeType) -> bool:
        """True if `time` is too long after the pending rows to continue them."""
        duration = np.array(float(self.as_of_time - self.start_time))
        return bool(time - self.as_of_time > _compute_gap_limits(duration, self.row_count, time_type)[1])

    def merge(self, other: Clock) -> Clock:
        """Returns the clock of two streams that both have enough rows to be believed."""
        present_time, as_of_time, latest_time = map(max, self.aging_times, other.aging_times, strict=True)
        start_time, row_count = min(self.start_time, other.start_time), self.row_count + other.row_count
        return Clock(start_time, present_time, as_of_time, latest_time, row_count)


def _find_first(mask: Array) -> int:
    """Returns the index of the first true value, or the length if there is none."""
    return int(np.append(mask, True).argmax())
