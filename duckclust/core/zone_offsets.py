"""Converts arrays of times between UTC and a time zone, from a cached table of the zone's transitions."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.time_zones import CACHE_SIZE, SECONDS_PER_DAY, UTC_ZONES, get_utc_offsets

BLOCK_SECONDS = 1024 * SECONDS_PER_DAY  # Most tables then need one block, whose queries take a few milliseconds.
SEARCH_STRIDES = (300, 1)  # In seconds. Each round narrows a transition with about 300 offsets.
MAX_CONTIGUOUS_BLOCKS = 16  # A longer range is usually due to a few outliers, so only its occupied blocks are read.


@lru_cache(CACHE_SIZE)
def _find_transitions(zone: str, block: int) -> tuple[Array, Array]:
    """Returns the block's first second and each second at which the offset changes, and the offset from each on."""
    starts, width = np.array([block * BLOCK_SECONDS]), BLOCK_SECONDS
    [[first_offset]] = get_utc_offsets(zone, starts.tolist(), 1, 1)
    for stride in (SECONDS_PER_DAY, *SEARCH_STRIDES):
        count = width // stride + 1
        offsets = np.array(get_utc_offsets(zone, starts.tolist(), stride, count), np.int64).reshape(-1, count)
        rows, columns = np.nonzero(np.diff(offsets))
        starts, width, later_offsets = starts[rows] + columns * stride, stride, offsets[rows, columns + 1]
        if not len(starts):
            break
    return np.append(block * BLOCK_SECONDS, starts + 1), np.append(first_offset, later_offsets)


class Clock(NamedTuple):
    """A time zone and a resolution, for times that are int64 ticks since 1970."""

    ticks_per_second: int
    zone: str = "UTC"

    @property
    def ticks_per_day(self) -> int:
        return SECONDS_PER_DAY * self.ticks_per_second

    def _get_offsets(self, instants: Array) -> Array:
        seconds = instants // self.ticks_per_second
        first, last = int(seconds.min()) // BLOCK_SECONDS, int(seconds.max()) // BLOCK_SECONDS
        is_contiguous = last - first < MAX_CONTIGUOUS_BLOCKS
        blocks = range(first, last + 1) if is_contiguous else np.unique(seconds // BLOCK_SECONDS).tolist()
        starts, offsets = np.concatenate([_find_transitions(self.zone, block) for block in blocks], axis=1)
        return (offsets * self.ticks_per_second)[np.searchsorted(starts, seconds, "right") - 1]

    def to_local_times(self, instants: Array) -> Array:
        return instants if self.zone in UTC_ZONES or not len(instants) else instants + self._get_offsets(instants)

    def to_instants(self, local_times: Array) -> Array:
        """Like DuckDB, takes the later instant for a repeated or skipped local time."""
        if self.zone in UTC_ZONES or not len(local_times):
            return local_times
        before, after = (self._get_offsets(local_times + sign * self.ticks_per_day) for sign in (-1, 1))
        return local_times - np.where(self._get_offsets(local_times - after) == after, after, before)
