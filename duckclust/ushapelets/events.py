"""Finds the events that most of a cluster's series have, by matching pursuit on the templates of named shapes.

A fit to the residual can be an artifact of an earlier fit, so each event is also verified in each series itself.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.ushapelets.event_templates import SHAPES, Shape, build_templates, fit_templates, integrate_twice
from duckclust.ushapelets.series_matrix import MovingMeans, SeriesMatrix, center_rows, compute_row_quantiles

MIN_SUPPORT = 0.65  # The fraction of series that must have an event: a majority, with a margin for sampling error.
MAX_CANDIDATES = 4  # Shapes that are verified in each round. One that fits worse than these would mislead.
MAX_RANKED_SERIES = 16  # Enough to rank the shapes; all series verify them.
COARSE_RESOLUTION = 3  # Ranks the shapes, with lengths that are up to a sixth off.
MIN_COARSE_GAIN = 0.8  # The fraction of its gain that a shape keeps at COARSE_RESOLUTION.
FINE_RESOLUTION = 12  # Measures each series' event, to within about 4% of its length.
LENGTH_FACTOR = 2  # An event's length in one series is within this factor of its length in the cluster.
MIN_GAIN_TO_NOISE = 14  # In white noise of some hundred points, the best gain of a shape is about 10 variances.
NOISE_MARGIN = 1.15  # Covers the error of the estimated noise variance, which in a long series exceeds any event.
MIN_HEIGHT = 0.4  # In standard deviations of the series. A lower event is hard to see in a plot.
MIN_VERIFIED_AMPLITUDE = 0.3  # The fraction of its fitted amplitude that an event must have in the series itself.
MIN_ANCHORED_GAIN = 0.3  # A window at the cluster's usual position is preferred to one elsewhere, down to this ratio.
MAX_RANGE_FRACTION = 0.35  # Of the series' length. Four fifths of uniformly random positions span about 0.7.
MAX_RANGE_TO_LENGTH = 1.5  # Short events that are further apart than this are rarely the same one.
MIN_RANGE_FRACTION = 0.1  # Of the series' length. Uniformly random positions are rarely this close.
MIN_UNTIMED_FRACTION = 0.2  # Of the remaining variance. Correlated noise has a weaker event somewhere in each series.
MIN_ZONE_FRACTION = 0.15  # Of the series' length. A step has no length of its own to size its zones by.


class Event(NamedTuple):
    """The arrays have one element for each series that has the event."""

    shape: Shape
    sign: int  # An index into `shape.names`.
    rows: Array
    starts: Array
    lengths: Array
    heights: Array  # In standard deviations of the series.


class _Windows(NamedTuple):
    gains: Array
    starts: Array
    lengths: Array


def find_events(series: SeriesMatrix, max_count: int, min_explained_fraction: float = 0) -> list[Event]:
    """Returns up to `max_count` events. Each explains `min_explained_fraction` of the variance that is not noise."""
    residuals, noise_variances = center_rows(series.values), series.estimate_noise() ** 2
    noise_energies = NOISE_MARGIN * noise_variances * series.lengths
    min_gains = min_explained_fraction * (np.square(residuals).sum(1) - noise_energies)
    min_gains = np.maximum(min_gains, MIN_GAIN_TO_NOISE * noise_variances)
    events = list[Event]()
    while len(events) < max_count:
        raise_if_cancelled()
        integrals, best_score, best = integrate_twice(residuals), 0.0, None
        for coarse_score, shape, sign, length in _rank_shapes(integrals, series.lengths, min_gains)[:MAX_CANDIDATES]:
            if coarse_score < MIN_COARSE_GAIN * best_score:
                break
            windows = _locate_windows(shape, sign, length, integrals, series.lengths)
            score = float(_score_gains(shape, windows.gains))
            if score <= best_score or not (verified := _verify_event(series, shape, sign, windows, min_gains, events)):
                continue
            event, fitted = verified
            is_prominent = windows.gains >= MIN_UNTIMED_FRACTION * (np.square(residuals).sum(1) - noise_energies)
            event = _drop_coincidences(event, is_prominent, series.lengths)
            if len(event.rows) >= MIN_SUPPORT * len(residuals):
                best_score, best = score, (event, fitted)
        if best is None:
            break
        events.append(best[0])
        residuals -= best[1]
    return events


def _score_gains(shape: Shape, gains: Array) -> Array:
    """Returns the weighted gain that MIN_SUPPORT of the series reach."""
    return compute_row_quantiles(gains, 1 - MIN_SUPPORT) * shape.gain_weight


def _verify_event(
    series: SeriesMatrix, shape: Shape, sign: int, windows: _Windows, min_gains: Array, earlier_events: list[Event]
) -> tuple[Event, Array] | None:
    """Returns the event in the series that have it, and the fitted curves of all series; None if too few can."""
    gains, starts, lengths = windows
    contrasts, heights = _measure_heights(series, shape, sign, starts, lengths)
    is_verified = (gains > min_gains) & (heights >= MIN_HEIGHT)
    for earlier in earlier_events:
        is_verified[earlier.rows] &= ~_is_repeated(earlier, shape, sign, starts, lengths)
    if is_verified.mean() < MIN_SUPPORT:
        return None
    curves = shape.evaluate(np.arange(series.values.shape[1]) - starts[:, None], lengths[:, None])
    curves = center_rows(curves + 0 * series.values)
    amplitudes = np.sqrt(gains / np.maximum(np.square(curves).sum(1), 1e-9))
    rows = np.flatnonzero(is_verified & (contrasts >= MIN_VERIFIED_AMPLITUDE * amplitudes))
    event = Event(shape, sign, rows, starts[rows], lengths[rows], heights[rows])
    return event, (1 - 2 * sign) * amplitudes[:, None] * curves


def _drop_coincidences(event: Event, is_prominent: Array, series_lengths: Array) -> Event:
    """If an event's position varies, keeps the series that agree on one. If few do, it must be prominent."""
    if len(event.rows) < (min_count := MIN_SUPPORT * len(series_lengths)):
        return event
    length, ends = np.median(series_lengths), event.starts + event.lengths
    positions = np.array([event.starts, (event.starts + ends) / 2, ends, ends - series_lengths[event.rows]])
    max_range = min(
        MAX_RANGE_FRACTION * length, MAX_RANGE_TO_LENGTH * np.median(event.lengths) + MIN_RANGE_FRACTION * length
    )
    if (compute_row_quantiles(positions, 0.9) - compute_row_quantiles(positions, 0.1)).min() <= max_range:
        return event
    offsets = np.abs(positions[1] - _find_mode(positions[1], max_range / 2))
    is_kept, is_accepted = offsets <= max_range / 2, is_prominent[event.rows].sum() >= min_count
    # A prominent event whose positions only spread, without a far group, keeps its whole range.
    if is_kept.sum() < min_count or (is_accepted and np.quantile(offsets, 0.85) <= MAX_RANGE_FRACTION * length / 2):
        is_kept = np.full(len(is_kept), is_accepted)
    return Event(event.shape, event.sign, *(field[is_kept] for field in event[2:]))


def _rank_shapes(integrals: Array, series_lengths: Array, min_gains: Array) -> list[tuple[float, Shape, int, int]]:
    """Returns the score, shape, sign and best length of each candidate, in descending order of score."""
    candidates, max_length = [], len(integrals) - 2
    integrals, series_lengths = integrals[:, :MAX_RANKED_SERIES].copy(), series_lengths[:MAX_RANKED_SERIES]
    min_gains = min_gains[:MAX_RANKED_SERIES]
    for shape in SHAPES:
        if shape.min_length <= max_length:
            templates = build_templates(shape, shape.min_length, max_length, COARSE_RESOLUTION)
            gains = fit_templates(templates, integrals, series_lengths)[0]
            scores = _score_gains(shape, gains * (gains > min_gains / 2))
            candidates += [(row.max(), shape, sign, templates.lengths[row.argmax()]) for sign, row in enumerate(scores)]
    candidates.sort(key=lambda candidate: -candidate[0])
    return [(score, shape, sign, int(length)) for score, shape, sign, length in candidates if score > 0]


def _locate_windows(shape: Shape, sign: int, length: int, integrals: Array, series_lengths: Array) -> _Windows:
    """Returns each series' best window. Of two similar events, all series take the one at the same position."""
    factor, width = LENGTH_FACTOR ** (1 / shape.period_count), len(integrals) - 2
    min_length, max_length = max(int(length / factor), shape.min_length), min(int((length + 1) * factor), width)
    templates, rows = build_templates(shape, min_length, max_length, FINE_RESOLUTION), np.arange(len(series_lengths))

    def find_best(centers: tuple[float, float]) -> _Windows:
        gains, starts = (values[sign] for values in fit_templates(templates, integrals, series_lengths, centers))
        best = gains.argmax(0)
        return _Windows(gains[best, rows], starts[best, rows], templates.lengths[best])

    free = find_best((0.0, np.inf))
    centers, tolerance = free.starts + free.lengths / 2, max(length / 2, width / 20)
    mode = _find_mode(centers, tolerance)
    if shape.tail or (np.abs(centers - mode) <= tolerance).all():  # A ramp has much of its gain at any position.
        return free
    anchored = find_best((mode - tolerance, mode + tolerance))
    is_disjoint = (anchored.starts >= free.starts + free.lengths) | (free.starts >= anchored.starts + anchored.lengths)
    is_preferred = is_disjoint & (anchored.gains >= MIN_ANCHORED_GAIN * free.gains)
    return _Windows(*(np.where(is_preferred, *fields) for fields in zip(anchored, free, strict=True)))


def _find_mode(positions: Array, tolerance: float) -> float:
    return positions[(np.abs(positions - positions[:, None]) <= tolerance).sum(1).argmax()]


def _measure_heights(
    series: SeriesMatrix, shape: Shape, sign: int, starts: Array, lengths: Array
) -> tuple[Array, Array]:
    """Returns the least and the mean difference between a high zone and a low zone; NaN if a zone has no values."""
    bounds = np.array([*shape.high_zones, *shape.low_zones]).T[:, None]
    spans = lengths[:, None] + 1.0
    outer_spans = np.maximum(spans, shape.tail * MIN_ZONE_FRACTION * series.lengths[:, None])
    low, high = starts[:, None] - 1 + bounds.clip(0, 1) * spans + (bounds - bounds.clip(0, 1)) * outer_spans
    # A zone has at least the point nearest to its middle.
    middle = ((low + high) / 2).round().clip(0, series.lengths[:, None] - 1)
    first, last = np.minimum(np.ceil(low), middle), np.maximum(np.floor(high), middle)
    means = (1 - 2 * sign) * MovingMeans(series.values).compute_between(first.astype(np.intp), last.astype(np.intp) + 1)
    highs, lows = np.hsplit(means, [len(shape.high_zones)])
    return highs.min(1) - lows.max(1), highs.mean(1) - lows.mean(1)


def _is_repeated(earlier: Event, shape: Shape, sign: int, starts: Array, lengths: Array) -> Array:
    """Returns, for each series of `earlier`, whether the window only corrects that event's fit."""
    starts, lengths = starts[earlier.rows], lengths[earlier.rows]
    overlaps = np.minimum(starts + lengths, earlier.starts + earlier.lengths) - np.maximum(starts, earlier.starts)
    if earlier.shape.period_count > 1:  # The oscillation may have more periods than its template.
        return overlaps > -earlier.lengths / earlier.shape.period_count
    if shape.tail and earlier.shape.tail and sign == earlier.sign:
        return overlaps >= np.minimum(lengths, earlier.lengths) / 2
    if sign != earlier.sign or shape.tail or earlier.shape.tail or shape.period_count > 1:
        return np.zeros(len(starts), bool)
    if len(earlier.shape.high_zones) > 1:  # A short peak on a plateau is an event of its own.
        return overlaps > 0.6 * np.maximum(lengths, earlier.lengths)
    apexes = earlier.starts + np.mean(earlier.shape.high_zones) * earlier.lengths
    return (starts - 1 <= apexes) & (apexes <= starts + lengths)
