"""Hill climbing over the start and length of windows, for any scoring function."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import parallel_map, split_range
from duckclust.ushapelets.distances import SEARCH_TOLERANCE
from duckclust.ushapelets.series_set import CHANNEL, LENGTH, ROW, START, LengthRange, SeriesSet

MAX_BATCH_VALUES = 4_000_000  # Limits a batch's distance matrix, and its shapelets, to 32 MB each.
MIN_WINDOWS_TO_SPLIT = 50  # From here, two halves climb in parallel: one step is too little work to divide well.


class ScoredWindows(NamedTuple):
    windows: Array
    scores: Array

    @classmethod
    def concatenate(cls, parts: Sequence[ScoredWindows]) -> ScoredWindows:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, indices: Array) -> ScoredWindows:
        return ScoredWindows(self.windows[indices], self.scores[indices])

    def select_best(self, count: int) -> ScoredWindows:
        """Returns up to `count` distinct windows with a score above -inf, in descending order of score."""
        best: dict[bytes, int] = {}
        for index in np.argsort(-self.scores, kind="stable"):
            if len(best) == count or not self.scores[index] > -np.inf:
                break
            best.setdefault(self.windows[index].tobytes(), index)
        return self.take(np.fromiter(best.values(), np.intp))


class WindowScorer(NamedTuple):
    """Scores windows of `source_series` by their distances to `evaluation_series`."""

    source_series: SeriesSet
    evaluation_series: SeriesSet
    score_distances: Callable[[Array], Array]  # Returns one score for each row of distances; higher is better.

    def score_windows(self, windows: Array) -> ScoredWindows:
        scores = np.empty(len(windows))
        length_order = np.argsort(windows[:, LENGTH], kind="stable")
        batch_size = MAX_BATCH_VALUES // max(self.evaluation_series.size, windows[:, LENGTH].max(initial=1))
        for batch in split_range(len(windows), batch_size):
            shapelets = self.source_series.extract_shapelets(windows[length_order[batch]])
            scores[length_order[batch]] = self.score_distances(
                self.evaluation_series.compute_distances(shapelets, SEARCH_TOLERANCE)
            )
        return ScoredWindows(windows, scores)


def make_neighbor_offsets(radius: float, stride: int = 1) -> Array:
    """Returns the nonzero changes of start and length within `radius`, times `stride`, as rows to add to a window."""
    steps = range(-int(radius), int(radius) + 1)
    offsets = [(0, 0, start, length) for start in steps for length in steps if 0 < start**2 + length**2 <= radius**2]
    return np.array(offsets, np.int64).reshape(-1, 4) * stride


def climb_windows(
    scorer: WindowScorer,
    initial: ScoredWindows,
    length_range: LengthRange,
    neighbor_offsets: Array,
    max_steps: int | None = None,
) -> ScoredWindows:
    """Moves each window to its best neighbor while that strictly improves its score, at most `max_steps` times."""
    length_order = np.argsort(initial.windows[:, LENGTH], kind="stable")
    batches = np.array_split(length_order, 2 if len(length_order) >= MIN_WINDOWS_TO_SPLIT else 1)
    results = parallel_map(
        lambda batch: _climb_batch(scorer, initial.take(batch), length_range, neighbor_offsets, max_steps), batches
    )
    return ScoredWindows.concatenate(results).take(np.argsort(length_order))


def _climb_batch(
    scorer: WindowScorer,
    initial: ScoredWindows,
    length_range: LengthRange,
    neighbor_offsets: Array,
    max_steps: int | None,
) -> ScoredWindows:
    """Climbs in lockstep, so that one call scores the neighbors of all windows."""
    windows, scores = initial.windows.copy(), initial.scores.copy()
    score_cache = dict(zip(_encode_windows(scorer.source_series, windows).tolist(), scores.tolist(), strict=True))
    active, step_count = np.arange(len(windows)), 0
    while len(active) and len(neighbor_offsets) and step_count != max_steps:
        raise_if_cancelled()
        neighbors = (windows[active, None] + neighbor_offsets).reshape(-1, 4)
        is_valid = (neighbors[:, LENGTH] >= length_range.min_length) & (neighbors[:, LENGTH] <= length_range.max_length)
        is_valid[is_valid] = scorer.source_series.is_valid_window(neighbors[is_valid])
        keys = _encode_windows(scorer.source_series, neighbors[is_valid]).tolist()
        uncached = {key: index for index, key in enumerate(keys) if key not in score_cache}
        new_scores = scorer.score_windows(neighbors[is_valid][list(uncached.values())]).scores
        score_cache.update(zip(uncached, new_scores.tolist(), strict=True))
        neighbor_scores = np.full(len(neighbors), -np.inf)
        neighbor_scores[is_valid] = [score_cache[key] for key in keys]
        best = neighbor_scores.reshape(len(active), -1).argmax(1) + np.arange(len(active)) * len(neighbor_offsets)
        is_improved = neighbor_scores[best] > scores[active]
        active, best, step_count = active[is_improved], best[is_improved], step_count + 1
        windows[active], scores[active] = neighbors[best], neighbor_scores[best]
    return ScoredWindows(windows, scores)


def _encode_windows(series_set: SeriesSet, windows: Array) -> Array:
    """Returns a unique integer key for each window."""
    radix = series_set.lengths.max() + 1
    series_indices = windows[:, CHANNEL] * series_set.size + windows[:, ROW]
    return (series_indices * radix + windows[:, START]) * radix + windows[:, LENGTH]
