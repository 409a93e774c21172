"""The ranges that a set of times occupies, in bounded space. They reveal the gap before rows from a wrong clock."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from duckclust.core import Array

MAX_SPANS = 4  # The stream itself, and a few wrong clocks or silences.


class TimeSpan(NamedTuple):
    first: int | float
    last: int | float
    row_count: int

    def join(self, other: TimeSpan) -> TimeSpan:
        return TimeSpan(min(self.first, other.first), max(self.last, other.last), self.row_count + other.row_count)


def find_spans(times: Array) -> list[TimeSpan]:
    """Splits the times at the middle of their range, which finds any gap that is longer than half of it."""
    if not len(times):
        return []
    first, last = times.min().item(), times.max().item()
    is_late = times > first / 2 + last / 2
    if not 0 < (late_count := int(is_late.sum())) < len(times):
        return [TimeSpan(first, last, len(times))]
    early_last, late_first = times.max(where=~is_late, initial=first), times.min(where=is_late, initial=last)
    return [TimeSpan(first, early_last.item(), len(times) - late_count), TimeSpan(late_first.item(), last, late_count)]


def merge_spans(spans: Iterable[TimeSpan]) -> list[TimeSpan]:
    """Returns disjoint spans in ascending order, which keep the longest gaps."""
    merged: list[TimeSpan] = []
    for span in sorted(spans):
        merged.append(merged.pop().join(span) if merged and span.first <= merged[-1].last else span)
    while len(merged) > MAX_SPANS:
        index = min(range(len(merged) - 1), key=lambda i: merged[i + 1].first - merged[i].last)
        merged[index : index + 2] = [merged[index].join(merged[index + 1])]
    return merged


def keep_dominant_gap(spans: Sequence[TimeSpan]) -> list[TimeSpan]:
    """Closes every gap of at most half the range, since only a longer one is found in any order of the rows."""
    kept: list[TimeSpan] = []
    for span in spans:
        is_joined = kept and 2 * (span.first - kept[-1].last) <= spans[-1].last - spans[0].first
        kept.append(kept.pop().join(span) if is_joined else span)
    return kept
