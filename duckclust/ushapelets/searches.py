"""The papers' search methods. Each returns the best window of one discovery round."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.progress import track_progress
from duckclust.ushapelets.gap_score import find_best_splits
from duckclust.ushapelets.local_search import ScoredWindows, WindowScorer, climb_windows, make_neighbor_offsets
from duckclust.ushapelets.series_set import LengthRange, SeriesSet
from duckclust.ushapelets.sush import EVALUATED_FRACTION, filter_windows_by_sax

MAX_ROUND_COST = 4e11  # Candidates x points of all series: some minutes on two cores.
MAX_SUSH_WINDOWS = 20_000_000  # SUSh holds all windows and their counts in memory, at over 80 bytes each.
# (evaluation series, climbing steps). Both double while the windows fall to a quarter, so stages cost about the same.
HALVING_STAGES = ((48, 2), (96, 4), (192, 8), (384, 16))
MAX_POINTS_WITHOUT_HALVING = 400_000  # Smaller inputs run the paper's RLS unchanged; its time grows with the points.


class SearchConfig(NamedTuple):
    method: str
    length_range: LengthRange
    candidate_count: int  # The SQL parameter r.
    radius: float
    balance: float
    uses_successive_halving: bool = False


class SearchRound(NamedTuple):
    config: SearchConfig
    series_set: SeriesSet  # The series that no earlier shapelet removed.
    farthest_row: int  # The row farthest from the previous shapelet, or 0 in the first round.
    rng: np.random.Generator

    def create_scorer(self, sample_size: int | None = None) -> WindowScorer:
        """Returns a gap scorer that evaluates on `sample_size` random series, or on all for None."""
        sample = self.series_set
        if sample_size is not None and sample_size < sample.size:
            sample = sample.take(self.rng.choice(sample.size, sample_size, replace=False))
        return WindowScorer(
            self.series_set, sample, lambda distances: find_best_splits(distances, self.config.balance).gap
        )

    def sample_candidates(self) -> Array:
        lengths = self.config.length_range.sample_lengths(self.config.candidate_count, self.rng)
        return self.series_set.sample_windows(lengths, self.rng)

    def select_best_window(self, window_batches: Iterable[Array]) -> ScoredWindows:
        scorer = self.create_scorer()
        best_by_batch = [scorer.score_windows(windows).select_best(1) for windows in window_batches]
        return ScoredWindows.concatenate(best_by_batch).select_best(1)

    def search_all_windows(self, rows: Array) -> ScoredWindows:
        """Returns the best of all windows in `rows`, over all lengths in the range."""
        min_length, max_length = self.config.length_range
        lengths = track_progress(range(min_length, max_length + 1), "lengths")
        return self.select_best_window(self.series_set.list_windows(rows, length) for length in lengths)


def _search_rls(search: SearchRound) -> ScoredWindows:
    """Random local search: hill-climbs from the best tenth of the random candidates, as in the paper."""
    config = search.config
    offsets, climb_count = make_neighbor_offsets(config.radius), max(config.candidate_count // 10, 1)
    if config.uses_successive_halving:
        return _search_rls_with_halving(search, offsets, climb_count)
    scorer = search.create_scorer()
    initial = scorer.score_windows(search.sample_candidates()).select_best(climb_count)
    return climb_windows(scorer, initial, config.length_range, offsets).select_best(1)


def _search_rls_with_halving(search: SearchRound, neighbor_offsets: Array, climb_count: int) -> ScoredWindows:
    """RLS with successive halving: each stage scores fewer windows on more series."""
    windows = search.sample_candidates()
    for sample_size, max_steps in HALVING_STAGES:
        scorer = search.create_scorer(sample_size)
        initial = scorer.score_windows(windows).select_best(climb_count)
        windows = climb_windows(scorer, initial, search.config.length_range, neighbor_offsets, max_steps).windows
        climb_count = max(climb_count // 4, 2)
    return search.select_best_window([windows])


def _search_random(search: SearchRound) -> ScoredWindows:
    return search.select_best_window([search.sample_candidates()])


def _search_brute_force(search: SearchRound) -> ScoredWindows:
    """Scores every window of one series (Zakaria et al. 2012)."""
    # The series farthest from a shapelet is often flat, and so has no valid window.
    for row in np.roll(np.arange(search.series_set.size), -search.farthest_row)[:, None]:
        if len(search.series_set.list_windows(row, search.config.length_range.min_length)):
            break
    return search.search_all_windows(row)


def _search_exhaustive(search: SearchRound) -> ScoredWindows:
    return search.search_all_windows(np.arange(search.series_set.size))


def _search_sush(search: SearchRound) -> ScoredWindows:
    series_set = search.series_set
    windows = series_set.list_windows(np.arange(series_set.size), _compute_sush_length(search.config.length_range))
    candidates = filter_windows_by_sax(series_set, windows, search.rng) if len(windows) else windows
    return search.select_best_window([candidates])


def _compute_sush_length(length_range: LengthRange) -> int:
    """Returns the geometric mean of the range, because SUSh searches a single length."""
    return int(np.sqrt(length_range.min_length * length_range.max_length) + 0.5)


SEARCH_METHODS: dict[str, Callable[[SearchRound], ScoredWindows]] = {
    "rls": _search_rls,
    "random": _search_random,
    "brute_force": _search_brute_force,
    "sush": _search_sush,
    "exhaustive": _search_exhaustive,
}


def plan_search(config: SearchConfig, series_set: SeriesSet) -> SearchConfig:
    """Returns `config` with `uses_successive_halving` set. Raises InputError if a round would exceed the limits."""
    lengths, point_count = series_set.lengths, int(series_set.lengths.sum())
    is_large = point_count > MAX_POINTS_WITHOUT_HALVING and series_set.size > HALVING_STAGES[-1][0]
    uses_halving = config.method == "rls" and is_large
    min_length, max_length = config.length_range
    length_counts = np.clip(lengths - min_length + 1, 0, max_length - min_length + 1)  # The lengths that fit a series.
    window_counts = (length_counts * (lengths - min_length + 1.0) - length_counts * (length_counts - 1) / 2).sum(0)
    sush_window_count = np.maximum(lengths - _compute_sush_length(config.length_range) + 1, 0).sum()
    candidate_count = {
        "rls": config.candidate_count * (1 + len(make_neighbor_offsets(config.radius)) / 2),
        "random": config.candidate_count,
        "brute_force": window_counts.max(),
        "sush": sush_window_count * EVALUATED_FRACTION,
        "exhaustive": window_counts.sum(),
    }[config.method]
    series_fraction = HALVING_STAGES[0][0] / series_set.size if uses_halving else 1
    cost = candidate_count * point_count / len(series_set.channels) * series_fraction
    if cost > MAX_ROUND_COST or (config.method == "sush" and sush_window_count > MAX_SUSH_WINDOWS):
        hint = "lower r" if config.method in ("rls", "random") else "narrow min_length and max_length, or use 'rls'"
        raise InputError(
            f"method '{config.method}' would evaluate {candidate_count:,.0f} candidates against {series_set.size:,} "
            f"series of {point_count:,} points in each round, which is too many; {hint}"
        )
    return config._replace(uses_successive_halving=uses_halving)
