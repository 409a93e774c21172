"""The columns of a u-shapelet model that show what its clusters look like."""

from functools import partial

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow
from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.ushapelets.decision_tree import Leaf
from duckclust.ushapelets.jobs.inputs import SampledSeries, read_series_set
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.sort_keys import compute_sampling_keys
lazy from duckclust.ushapelets.descriptions import describe_clusters
lazy from duckclust.ushapelets.jobs.time_columns import scan_time_axis
lazy from duckclust.ushapelets.prototypes import sample_members, select_examples, select_prototype

MAX_DESCRIBED_SERIES = 32  # For each cluster. A fraction of them has a standard error of at most 0.09.
MIN_DESCRIBED_SERIES = 8  # Overrides MAX_DESCRIBED_POINTS, which would leave too few long series.
MAX_DESCRIBED_POINTS = 200_000  # For all clusters together; bounds the time.
MAX_DESCRIBED_CHANNELS = 3  # More would not be read at a glance.


def build_empty_summary_columns(k: int) -> Table:
    return {"description": [""] * k, "prototype": np.empty((k, 0, 0)), "examples": np.empty((k, 0, 0, 0))}


def build_summary_columns(
    call: Call,
    columns: list[str],
    sampled: SampledSeries,
    series_set: SeriesSet,
    labels: Array,
    distances: Array,
    leaves: list[Leaf],
) -> Job[Table]:
    """Returns each cluster's description, prototype and examples. `distances` are from each series to its center.

    `series_set` is the sample without its artifacts. The examples keep them, as scored series do.
    """
    k = labels.max() + 1
    max_count = MAX_DESCRIBED_POINTS // (k * series_set.lengths.max())
    rows = sample_members(labels, sampled.keys, np.clip(max_count, MIN_DESCRIBED_SERIES, MAX_DESCRIBED_SERIES))
    axis = yield from scan_time_axis(call, sampled.keys[rows], partial(_compute_keys, columns, call.get_seed()))
    described = series_set.take(rows).interpolate_short_gaps()
    channels = {
        f"{columns[index]}: " * (len(columns) > 1): described.channels[index]
        for index in _select_described_channels(leaves, len(columns))
    }
    prototypes = [select_prototype(series_set, np.flatnonzero(labels == label), distances) for label in range(k)]
    examples = select_examples(series_set, labels, sampled.keys)
    return {
        "description": describe_clusters(channels, labels[rows], axis),
        "prototype": _to_nested_lists(series_set.take(np.array(prototypes)).interpolate_short_gaps()),
        "examples": build_list_array(
            _to_nested_lists(sampled.series_set.take(examples)), np.bincount(labels[examples], None, k)
        ),
    }


def _compute_keys(columns: list[str], seed: int, rows: pa.StructArray) -> Array:
    return compute_sampling_keys(read_series_set(columns, rows), seed)[0]


def _select_described_channels(leaves: list[Leaf], channel_count: int) -> list[int]:
    """Prefers the channels of the rules' first splits, since the clusters differ in those."""
    conditions = sorted([*leaf.conditions for leaf in leaves], key=lambda condition: condition.split_number)
    channels = [*(int(condition.split.shapelet.channels[0]) for condition in conditions), *range(channel_count)]
    return sorted(list(dict.fromkeys(channels))[:MAX_DESCRIBED_CHANNELS])


def _to_nested_lists(series_set: SeriesSet) -> pa.Array:
    """Returns a list of channels for each row, with NULL for a missing value."""
    values, offsets = Ragged.from_rows(
        [channel.get_row(row) for row in range(series_set.size) for channel in series_set.channels]
    )
    curves = to_arrow(Ragged(np.where(np.isfinite(values), values, np.nan), offsets))
    return build_list_array(curves, [len(series_set.channels)] * series_set.size)
