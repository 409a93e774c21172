"""Parallel work on items that may be too small to repay a thread each."""

from collections.abc import Callable, Sequence

from duckclust.core.parallel import parallel_map, split_range

VALUES_PER_TASK = 100_000  # About a millisecond of work. Waking a thread takes a tenth of that.


def map_in_batches[T, R](function: Callable[[T], R], items: Sequence[T], values_per_item: int) -> list[R]:
    parts = split_range(len(items), VALUES_PER_TASK // values_per_item)
    return [*results for results in parallel_map(lambda part: [*map(function, items[part])], parts)]
