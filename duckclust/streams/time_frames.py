"""Tilted time frames, which decide the snapshot times to retain. Times are tick indices, and can be negative."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array

MAX_UNMERGED_FUTURE_TICKS = 64  # Covers the rows that a clock holds back as too few to advance it.


class TimeFrame(NamedTuple):
    method: str  # 'pyramidal' or 'progressive'
    alpha: int
    exponent: int  # The paper's l.
    keep_ticks: int  # Each of this many latest ticks is a snapshot time.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TimeFrame:
        return cls(stored["kind"], stored["alpha"], stored["level"], stored["keep"])

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.method, "alpha": self.alpha, "level": self.exponent, "keep": self.keep_ticks}

    @property
    def max_relative_error(self) -> float:
        """The largest fraction by which a stored horizon that ends now exceeds the requested one."""
        return self.alpha ** (1.0 - self.exponent)

    def get_snapshot_ticks(self, now: int, oldest: int = 0) -> Array:
        """Returns the snapshot times retained at `now`, from the last one <= `oldest`. Ignores `keep_ticks`."""
        capacity = self.alpha**self.exponent + 1
        ticks_by_order, step = [], 1
        while now // step - oldest // step >= capacity:
            multiples = now // step - np.arange(2 * capacity)
            if self.method == "progressive":  # Each time belongs only to its highest order.
                multiples = multiples[multiples % self.alpha > 0]
            ticks_by_order.append(multiples[:capacity] * step)
            step *= self.alpha
        # This order and all higher ones have evicted no snapshot since `oldest`.
        ticks = np.unique(np.concatenate([*ticks_by_order, np.arange(oldest // step, now // step + 1) * step]))
        return ticks[np.searchsorted(ticks, oldest, "right") - 1 :]

    def floor_to_snapshots(self, ticks: Array, now: int) -> Array:
        """Returns the latest snapshot time at or before each tick. Ticks with equal results are in one period."""
        snapshots = self.get_snapshot_ticks(now, min(int(ticks.min()), now))
        floors = snapshots[np.searchsorted(snapshots, ticks, "right") - 1]
        return np.where(ticks >= now - self.keep_ticks, ticks, floors)

    def compute_period_keys(self, ticks: Array, end_ticks: Sequence[int]) -> Array:
        """Like `floor_to_snapshots` at `end_ticks[0]`, the present. A later tick ages by the first end after it."""
        keys = self.floor_to_snapshots(ticks, end_ticks[0])
        if len(np.unique(ticks[ticks >= end_ticks[0]])) > MAX_UNMERGED_FUTURE_TICKS:
            for start, end in itertools.pairwise(end_ticks):
                if (is_within := (ticks >= start) & (ticks < end)).any():
                    keys[is_within] = np.maximum(self.floor_to_snapshots(ticks[is_within], end), start)
        return keys
