"""`ushapelets` and `rls_ushapelets`."""

from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table, scan_rows
from duckclust.ushapelets.cluster_selection import discover_by_clusters
from duckclust.ushapelets.discovery import MIN_SERIES_COUNT, discover_shapelets, replay_selection, split_all_series
from duckclust.ushapelets.distances import ZERO_TOLERANCE
from duckclust.ushapelets.jobs.inputs import SearchArguments, read_series_set, sample_series, select_series_columns
from duckclust.ushapelets.searches import SEARCH_METHODS
from duckclust.ushapelets.series_set import LENGTH, ROW, START, Shapelets
from duckclust.ushapelets.sort_keys import compute_sampling_keys


class _DistanceReducer:
    """Collects every series' distance to each shapelet, and finds each shapelet's source row by its sampling key."""

    def __init__(self, columns: list[str], seed: int, shapelets: Shapelets, source_keys: Array) -> None:
        self.columns, self.seed, self.shapelets, self.source_keys = columns, seed, shapelets, source_keys
        self.distances: list[Array] = []
        self.source_rows: list[tuple[bytes, int, int]] = []  # (id sort key, position, sampling key)

    def add(self, rows: pa.StructArray) -> None:
        series_set = read_series_set(self.columns, rows)
        self.distances.append(series_set.compute_distances(self.shapelets, ZERO_TOLERANCE))
        keys = compute_sampling_keys(series_set, self.seed)[0]
        for key in np.intersect1d(keys, self.source_keys):
            ids, positions = rows.field("_dc_id_sort_key"), rows.field("_dc_position")
            duplicates = np.flatnonzero(keys == key).tolist()
            self.source_rows.append(min((ids[row].as_py(), positions[row].as_py(), int(key)) for row in duplicates))

    def merge(self, other: Self) -> None:
        self.distances += other.distances
        self.source_rows += other.source_rows

    def get_source_positions(self) -> Array:
        """Returns the position of each shapelet's source row; among duplicate series, the one with the smallest id."""
        position_by_key = {key: position for _, position, key in sorted(self.source_rows, reverse=True)}
        return np.array([position_by_key[key] for key in self.source_keys.tolist()], np.int64)


def find_shapelets(call: Call) -> Job[Table | None]:
    """Discovers shapelets on a sample, and returns them with their splits of all series, or None if there are none."""
    arguments, columns = SearchArguments.from_call(call, list(SEARCH_METHODS)), select_series_columns(call)
    selection = call.get_choice("selection", ["auto", "gap"])
    if call.is_set("id"):
        call.get_named_column("id")
    series_set, keys, _, sample = yield from sample_series(call, columns)
    if sample.used_count < MIN_SERIES_COUNT:
        raise InputError(
            f"a split needs at least {MIN_SERIES_COUNT} series, and the source has {sample.used_count}; add more"
        )
    config = arguments.to_search_config(series_set)
    discover = discover_by_clusters if selection == "auto" else discover_shapelets
    windows = discover(series_set, config, arguments.max_shapelets, arguments.seed)
    if not len(windows):
        return None
    shapelets = series_set.extract_shapelets(windows)
    reducer = yield from scan_rows(partial(_DistanceReducer, columns, arguments.seed, shapelets, keys[windows[:, ROW]]))
    distances = np.concatenate(reducer.distances, axis=1)
    distances = distances[:, ~np.isnan(distances).all(0)]
    accepted, splits = (
        split_all_series(distances, config.balance) if selection == "auto" else replay_selection(distances, config)
    )
    return {
        "rank": np.arange(1, len(accepted) + 1),
        "position": reducer.get_source_positions()[accepted],
        "start": windows[accepted, START] + 1,
        "length": windows[accepted, LENGTH],
        "gap": splits.gap,
        "threshold": splits.threshold,
        "n_near": splits.near_count,
        "n_far": splits.far_count,
        "shapelet": shapelets.values.take(accepted),
        "channel": [columns[channel] for channel in shapelets.channels[accepted]],
    }
