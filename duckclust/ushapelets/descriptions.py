"""Describes each cluster in words, by the cycles and events that its series have."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.cycles import Cycle, find_cycle
from duckclust.ushapelets.event_templates import BUILDUP, DECAY, PEAK, PLATEAU, RAMP
from duckclust.ushapelets.events import MIN_SUPPORT, Event, find_events
from duckclust.ushapelets.series_matrix import MovingMeans, SeriesMatrix, compute_row_quantiles
from duckclust.ushapelets.time_axis import RANGE_QUANTILES, TimeAxis, format_number

MAX_CLAUSES = 3  # For each channel; a longer description is not read at a glance.
MAX_CYCLES = 2  # Enough for a daily cycle within a weekly one.
MAX_CYCLE_EVENTS = 2  # Enough for a morning and an evening peak.
MIN_EXPLAINED_BESIDE_CYCLE = 0.35  # A smaller part of the variance is the usual difference between two repetitions.
MIN_FULL_SUPPORT = 0.85  # A clause that fewer series satisfy says "in most series".
SUDDEN_FRACTION = 0.05  # A peak or a rise within this fraction of its series is a spike or a step.
TREND_FRACTION = 0.7  # A rise over this fraction of its series is a trend.
MAX_HEIGHT_RATIO = 3  # Series are clustered at any scale, so heights that differ by more are not stated.
CONTRAST_FRACTIONS = (1 / 24, 1 / 12, 1 / 6, 1 / 3)  # The lengths of the windows in which clusters are compared.
MIN_CONTRAST_Z = 3.6  # The best of about 50 independent windows exceeds this by chance in 2% of clusters.
MIN_NOISE_RATIO = 1.3  # A smaller difference in noise is not visible in a plot.
MIN_NOISE_DEVIATION = 0.8  # In standard deviations of the series; white noise has 1.


class _Clause(NamedTuple):
    text: str
    name: str  # Of the shape, without its measurements.
    center: float  # The median index; NaN if the series differ.
    length: float

    def contains(self, other: _Clause) -> bool:
        return abs(self.center - other.center) < (self.length - other.length) / 2

    def resembles(self, other: _Clause, series_length: int) -> bool:
        """Returns whether a reader could take both for the same event."""
        shorter, longer = sorted([self.length, other.length])
        is_shifted = abs(self.center - other.center) > max(min(longer / 6, series_length / 12), 2)
        return self.name == other.name and longer <= 1.5 * shorter + 1 and not is_shifted


def describe_clusters(channels: dict[str, Ragged], labels: Array, axis: TimeAxis) -> list[str]:
    """Returns a distinct text for each label. `channels` maps the prefix of a channel's clauses to its series."""
    k = labels.max() + 1
    members = [np.flatnonzero(labels == label) for label in range(k)]
    parts: list[list[str]] = [[] for _ in members]
    for prefix, values in channels.items():
        series = SeriesMatrix.from_ragged(values)
        clauses = [_describe_series(series.take(rows), axis.take(rows)) for rows in members]
        width = series.values.shape[1]
        for label, rows in enumerate(members):
            texts = [clause.text for clause in clauses[label]]
            similar = [
                other for other in range(k) if other != label and _is_alike(clauses[label], clauses[other], width)
            ]
            if len(other_rows := np.flatnonzero(np.isin(labels, similar))):
                peers = "the other clusters" if len(similar) == k - 1 > 1 else "similar clusters"
                texts += _describe_contrast(series.take(rows), series.take(other_rows), axis.take(rows), peers)
            parts[label].append(prefix + "; ".join(texts))
    descriptions = [". ".join(cluster_parts) for cluster_parts in parts]
    counts = Counter(descriptions)
    return [
        text if counts[text] == 1 else f"{text} (variant {descriptions[: index + 1].count(text)} of {counts[text]})"
        for index, text in enumerate(descriptions)
    ]


def _is_alike(clauses: list[_Clause], others: list[_Clause], series_length: int) -> bool:
    resemblances = np.array([[clause.resembles(other, series_length) for other in others] for clause in clauses])
    return bool(resemblances.any(0).all() and resemblances.any(1).all())


def _describe_series(series: SeriesMatrix, axis: TimeAxis) -> list[_Clause]:
    clauses, residual, min_period = list[_Clause](), series, 2.0
    while len(clauses) < MAX_CYCLES and (cycle := find_cycle(residual, min_period)):
        clauses.append(_describe_cycle(cycle, series, axis.take(cycle.rows)))
        residual, min_period = cycle.subtract_from(residual), 2 * cycle.periods.max()
    events = find_events(residual, MAX_CLAUSES - len(clauses), MIN_EXPLAINED_BESIDE_CYCLE * bool(clauses))
    for event in sorted(events, key=lambda event: np.median(event.starts)):
        clause = _describe_event(
            event, series.lengths[event.rows], series.deviations[event.rows], axis.take(event.rows)
        )
        if clause.name == PLATEAU.names[0] and any(
            other.name == clause.name and other.contains(clause) for other in clauses
        ):
            clause = clause._replace(text=clause.text.replace("a ", "a higher ", 1))
        clauses.append(clause._replace(text=clause.text + _format_support(len(event.rows) / len(series.lengths))))
    if clauses:
        return clauses
    if np.mean(series.deviations == 0) >= MIN_SUPPORT:
        name = "a constant value"
    elif np.mean(series.estimate_noise() >= MIN_NOISE_DEVIATION) >= MIN_SUPPORT:
        name = "noise without a common shape"
    else:
        name = "no common shape"
    return [_Clause(name, name, np.nan, 0)]


def _format_support(support: float) -> str:
    return "" if support >= MIN_FULL_SUPPORT else ", in most series"


def _format_range(first: str, last: str) -> str:
    return f"{first.replace('point ', 'points ')} and {last.removeprefix('point ')}"


def _format_height(heights: Array, noun: str) -> str:
    low, median, high = np.quantile(heights, RANGE_QUANTILES, method="nearest")
    return f" ({noun} {format_number(median)})" if high / MAX_HEIGHT_RATIO <= low else ""


def _describe_cycle(cycle: Cycle, series: SeriesMatrix, axis: TimeAxis) -> _Clause:
    deviations, period = series.deviations[cycle.rows], float(np.median(cycle.periods))
    text = f"cycle of {axis.format_duration(cycle.periods)}"
    if period < 4 or cycle.is_sinusoid():
        timing = axis.find_timing(cycle.locate_crests().round(), cycle.periods, is_cyclic=True)
        ranges = np.array([np.ptp(profile) for profile in cycle.profiles.to_rows()]) * deviations
        text = f"a {'smooth ' * (period >= 4)}{text}" + (f", highest around {timing.median}" if timing else "")
        text, name, details = text + _format_height(ranges, "range"), "a smooth cycle", list[_Clause]()
    else:
        rotated, shifts = cycle.rotate_profiles()
        profiles, details = SeriesMatrix.from_ragged(rotated), []
        for event in find_events(profiles, MAX_CYCLE_EVENTS):
            rows = event.rows
            event = event._replace(starts=event.starts + shifts[rows])
            scales = profiles.deviations[rows] * deviations[rows]
            details.append(_describe_event(event, cycle.periods[rows], scales, axis.take(rows), is_cyclic=True))
        text = f"a {text}" + " with " * bool(details) + " and ".join(detail.text for detail in details)
        name = " ".join(["a cycle", *sorted(detail.name for detail in details)])
    center = details[0].center % period if details else np.nan
    return _Clause(text + _format_support(len(cycle.rows) / len(series.lengths)), name, center, period)


def _describe_event(
    event: Event, series_lengths: Array, scales: Array, axis: TimeAxis, is_cyclic: bool = False
) -> _Clause:
    shape, sign, length, series_length = event.shape, event.sign, np.median(event.lengths), np.median(series_lengths)
    name, is_sudden = shape.names[sign], length <= max(SUDDEN_FRACTION * series_length, 1)
    duration = axis.format_duration(event.lengths + (shape is RAMP))
    extent = f" {'over' if shape in (RAMP, DECAY, BUILDUP) else 'of'} {'about ' * (' to ' not in duration)}{duration}"
    if shape is PEAK and is_sudden and not sign:
        name = "a spike"
    elif shape is RAMP and is_sudden:
        name, extent = ("a step up", "a step down")[sign], ""
    elif shape is RAMP and length >= TREND_FRACTION * series_length:
        name = ("a rising trend", "a falling trend")[sign]
    elif shape.period_count > 1:
        extent += f" with a period of {axis.format_duration((event.lengths + 1) / shape.period_count)}"

    # The part of an event that a reader would date: its apex or its sudden edge, and otherwise its start.
    fraction, verb = {PEAK: (0.5, ""), BUILDUP: (1, "ending ")}.get(shape, (0, "starting " * bool(extent)))
    timing = axis.find_timing(np.floor(event.starts + fraction * event.lengths), series_lengths, is_cyclic)
    if timing is None and shape is RAMP and extent:
        timing, verb = axis.find_timing(event.starts + event.lengths - 1, series_lengths, is_cyclic), "ending "
    if timing is None or name.endswith("trend"):
        when = "" if is_cyclic or length > series_length / 2 else " at varying times"
    elif timing.range_width <= max(2, min(length / 2, series_length / 8)) or timing.earliest == timing.latest:
        when = f" {verb}around {timing.median}"
    else:
        when = f" {verb}between {_format_range(timing.earliest, timing.latest)}"
    noun = "by" if shape is RAMP else "range" if shape.period_count > 1 else ("height", "depth")[sign]
    center = np.median(event.starts + event.lengths / 2) if timing else np.nan
    return _Clause(name + extent + when + _format_height(event.heights * scales, noun), name, center, length)


def _describe_contrast(series: SeriesMatrix, others: SeriesMatrix, axis: TimeAxis, peers: str) -> list[str]:
    """Returns how `series` differ from `others`: in noise, and in the z-normalized level of one window."""
    clauses = []
    noise, other_noise = series.estimate_noise(), np.median(others.estimate_noise())
    if np.mean(noise > MIN_NOISE_RATIO * other_noise + 0.01) >= MIN_FULL_SUPPORT:
        clauses.append(f"noisier than {peers}")
    elif np.mean(MIN_NOISE_RATIO * noise + 0.01 < other_noise) >= MIN_FULL_SUPPORT:
        clauses.append(f"smoother than {peers}")

    limit = int(min(np.median(series.lengths), np.median(others.lengths)))
    lengths = np.unique(np.maximum(np.round(limit * np.array(CONTRAST_FRACTIONS)), 1).astype(int))
    windows = [(start, start + n) for n in lengths for start in range(0, limit - n + 1, max(n // 4, 1))]
    if not windows:
        return clauses
    starts, ends = np.array(windows).T
    means, other_means = (MovingMeans(matrix.values).compute_between(starts, ends).T for matrix in (series, others))
    (low, median, high), (other_low, other_median, other_high) = (
        [compute_row_quantiles(values, quantile) for quantile in (0.2, 0.5, 0.8)] for values in (means, other_means)
    )
    # The constant prefers a visible difference to a tiny, consistent one.
    effects = np.nan_to_num((median - other_median) / (high - low + other_high - other_low + 0.5))
    best = np.abs(effects).argmax()
    is_beyond = means[best] > other_high[best] if effects[best] > 0 else means[best] < other_low[best]
    first, last = (axis.find_timing(np.full(len(is_beyond), i), series.lengths) for i in (starts[best], ends[best] - 1))
    # The z-score of the Mann-Whitney test: among this many windows, one differs by chance.
    signs = np.nan_to_num(np.sign(means[best][:, None] - other_means[best]))
    z_score = abs(signs.sum()) / np.sqrt(signs.size * (sum(signs.shape) + 1) / 3)
    if z_score >= MIN_CONTRAST_Z and is_beyond.mean() >= MIN_SUPPORT and first and last:
        when = (
            f"around {first.median}"
            if first.median == last.median
            else f"between {_format_range(first.median, last.median)}"
        )
        clauses.append(f"relatively {'higher' if effects[best] > 0 else 'lower'} than {peers} {when}")
    return clauses
