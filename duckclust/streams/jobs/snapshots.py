"""Serialization of the snapshot table, and verified reading of some or all of its periods.

`model` repeats on every row, so it holds only the settings and a checksum that also covers `ledger`. `ledger`, on one
row, has a checksum per period, so that a query can verify the periods that it reads without reading the others.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_float64, to_float64_lists
from duckclust.core import Array, InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.core.scaling import Scale
from duckclust.execution.protocol import Table
from duckclust.models.storage import FORMAT_VERSION, create_corruption_error, read_header
from duckclust.streams.clock import Clock
from duckclust.streams.clustream import CluStream
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.jobs.format1 import migrate_snapshot_state
from duckclust.streams.jobs.row_reader import HashedRows
from duckclust.streams.jobs.state_column import (
    build_first_row_column,
    compute_digest,
    pack_state,
    unpack_state,
    verify_state,
)
from duckclust.streams.jobs.stream_state import StreamState, TickSettings
from duckclust.streams.jobs.time_conversion import format_tick_starts, read_times
from duckclust.streams.micro_clusters import SCALAR_FIELD_COUNT, MicroClusters
from duckclust.streams.periods import PeriodEntries, mark_run_starts
from duckclust.streams.summary_scaling import from_summary_units, to_summary_units
from duckclust.streams.time_frames import TimeFrame
from duckclust.streams.time_grid import TimeGrid
from duckclust.streams.windows import Timeline, Window

ALGORITHM = "clustream"
_CHECKSUM_COLUMNS = ("micro_id", "n", "center", "scatter", "time_mean", "time_scatter")


def to_feature_columns(log_units: Array, features: ClusterFeatures) -> Table:
    """Returns the output columns of `features`, whose last dimension is time."""
    n, mean, scatter = features
    return {
        "n": n.astype(np.int64),
        "center": from_summary_units(log_units, mean[:, :-1]),
        "scatter": scatter[:, :-1],
        "time_mean": mean[:, -1],
        "time_scatter": scatter[:, -1],
    }


def _sort_and_checksum_rows(period_starts: Array, columns: Table) -> tuple[Table, list[int]]:
    """Returns `columns` sorted by period, id and row hash, and the checksum of each period."""
    hashes = hash_rows(to_hash_words(np.column_stack(list(columns.values()))))
    order = np.argsort(hashes)  # Faster than a third, stable key. Rows with equal hashes are equal.
    order = order[np.lexsort([columns["micro_id"][order], period_starts[order]])]
    checksums = np.add.reduceat(hashes[order], np.flatnonzero(mark_run_starts(period_starts[order])))
    return {name: column[order] for name, column in columns.items()}, checksums.tolist()


def _compute_header_checksum(header: dict[str, Any], ledger_json: str) -> str:
    return compute_digest((json.dumps(header, sort_keys=True) + ledger_json).encode())


def build_snapshot_table(stream: StreamState) -> Table:
    clustream = stream.clustream
    clustream.set_times(stream.clock.aging_times)
    start, end, ids, features = clustream.compact_periods()
    columns, checksums = _sort_and_checksum_rows(
        start, {"micro_id": ids, **to_feature_columns(clustream.stored_log_units, features)}
    )
    first_indices = np.flatnonzero(mark_run_starts(start))
    arrays = {"micro_clusters": clustream.micro_clusters.to_matrix()}
    state_blob = pack_state(stream.history, arrays | (stream.initial_rows._asdict() if stream.initial_rows else {}))
    ledger = {
        "scale": clustream.scale.to_json(),
        **stream.columns.to_json(),
        "clock": clustream.time_grid.to_json(),
        "frame": clustream.frame.to_json(),
        "tick": {"default": stream.tick_settings.is_default, "keep": stream.tick_settings.keep_length},
        "periods": {
            "start": start[first_indices].tolist(),
            "end": end[first_indices].tolist(),
            "rows": np.diff(first_indices, append=len(ids)).tolist(),
            "checksum": checksums,
        },
        "fitted_rows": int(features.n.sum()),
        "arrived_rows": clustream.row_count,
        "missing_rows": stream.missing_count,
        "next_id": clustream.next_id,
        "times": stream.clock.to_json(),
        "replacement": stream.replacement_digest,
        "state": {"checksum": compute_digest(state_blob)},
    }
    ledger_json = json.dumps(ledger, separators=(",", ":"))
    header = {"format": FORMAT_VERSION, "algorithm": ALGORITHM, **stream.header}
    model_json = json.dumps(
        {**header, "checksum": _compute_header_checksum(header, ledger_json)}, separators=(",", ":")
    )
    first_row_values = {"ledger": ledger_json, "state": state_blob, "model": model_json}
    return _build_table(clustream.time_grid, SnapshotRows(start, end, columns), first_row_values)


class SnapshotRows(NamedTuple):
    """Rows of a snapshot table in stored order, with each row's period in ticks."""

    start: Array
    end: Array
    columns: Table


def _build_table(time_grid: TimeGrid, rows: SnapshotRows, first_row_values: dict[str, Any]) -> Table:
    """The columns of `first_row_values` are NULL after the first row. The macro copies `model` to the other rows."""
    table = {
        "period_start": format_tick_starts(time_grid, rows.start),
        "period_end": format_tick_starts(time_grid, rows.end),
        **rows.columns,
    }
    return table | {name: build_first_row_column(value, len(rows.start)) for name, value in first_row_values.items()}


class SnapshotReader:
    """Reads and verifies a snapshot table. `metadata` is the result of the macro `_dc_aggregate_snapshot_metadata`."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        if metadata["models"][0] is None:
            raise InputError('the snapshots have no rows, or no "model" column; pass the result of clustream_fit')
        self.metadata, self.header = metadata, read_header(sorted(set(metadata["models"])), ALGORITHM)
        if metadata["ledger_count"] > 1:
            raise InputError("the snapshots contain several stacked tables; keep only one copy of the latest")
        if not metadata["ledger_count"]:
            raise create_corruption_error('the row with its "ledger" is missing')
        stored_checksum = self.header.pop("checksum", None)
        if (
            stored_checksum != _compute_header_checksum(self.header, metadata["ledger"])
            or metadata["model_count"] < metadata["row_count"]
        ):
            raise create_corruption_error("its JSON was edited")
        self.ledger = json.loads(metadata["ledger"])
        self.scale, self.time_grid = Scale.from_json(self.ledger["scale"]), TimeGrid.from_json(self.ledger["clock"])
        self.columns = StreamColumns.from_json(self.ledger, self.header["columns"], self.scale)
        self.stored_log_units = self.columns.get_explicit_log_units(self.header["width"])
        self.frame, periods = TimeFrame.from_json(self.ledger["frame"]), self.ledger["periods"]
        starts, ends = np.array(periods["start"], np.int64), np.array(periods["end"], np.int64)
        self.is_format1 = "times" not in self.ledger
        if self.is_format1:
            latest_time, first_time = self.ledger["newest"]["time"], self.time_grid.get_tick_start(int(starts[0]))
            self.clock = Clock(first_time, latest_time, latest_time, latest_time, self.ledger["fitted_rows"])
        else:
            self.clock = Clock.from_json(self.ledger["times"])
        self.timeline = Timeline(self.time_grid, starts, ends, self.clock.latest_time, self.clock.as_of_time)
        if metadata["row_count"] != sum(periods["rows"]):
            raise create_corruption_error(f"it has {metadata['row_count']} rows, not {sum(periods['rows'])}")

    @property
    def full_window(self) -> Window:
        return Window(int(self.timeline.starts[0]), int(self.timeline.ends[-1]))

    def verify_rows(self, rows: pa.StructArray, window: Window) -> SnapshotRows:
        """Returns `rows` in stored order. Raises InputError unless they are exactly the rows of `window`."""
        periods = slice(*np.searchsorted(self.timeline.starts, window))
        row_counts = np.array(self.ledger["periods"]["rows"][periods], np.int64)
        start, end = (np.repeat(ticks[periods], row_counts) for ticks in (self.timeline.starts, self.timeline.ends))
        try:
            columns, checksums = self._read_columns(rows, start, end)
        except ValueError, TypeError, AttributeError, pa.ArrowException:
            raise create_corruption_error("its rows were edited, or a column is missing") from None
        if checksums != self.ledger["periods"]["checksum"][periods]:
            raise create_corruption_error("its values were edited")
        return SnapshotRows(start, end, columns)

    def _read_columns(self, rows: pa.StructArray, start: Array, end: Array) -> tuple[Table, list[int]]:
        """Returns the sorted columns and period checksums. `start` and `end` are the expected periods, in ticks."""
        fields = dict(zip(rows.type.names, rows.flatten(), strict=True))
        starts, ends = (read_times(fields[name], self.time_grid.time_type) for name in ("period_start", "period_end"))
        order = np.argsort(starts[0])
        for (times, is_valid), ticks in ((starts, start), (ends, end)):
            if not (is_valid.all() and np.array_equal(times[order], self.time_grid.get_tick_starts(ticks))):
                raise ValueError("the periods differ from the ledger")

        def read_column(name: str) -> Array:
            if name not in ("center", "scatter"):
                return to_float64(fields[name])
            lists = to_float64_lists(fields[name])
            if (lists.lengths != self.header["width"]).any():
                raise ValueError(f"the length of {name} differs from the header's width")
            return lists.values.reshape(len(order), self.header["width"])

        return _sort_and_checksum_rows(starts[0], {name: read_column(name) for name in _CHECKSUM_COLUMNS})

    def to_entries(self, rows: SnapshotRows) -> PeriodEntries:
        ids, n, center, scatter, time_mean, time_scatter = rows.columns.values()
        mean = np.column_stack([to_summary_units(self.stored_log_units, center), time_mean])
        features = ClusterFeatures(n, mean, np.column_stack([scatter, time_scatter]))
        return PeriodEntries(rows.start, rows.end, ids.astype(np.int64), features)

    def restore_state(self, rows: SnapshotRows, state_blob: bytes | None) -> StreamState:
        """Deserializes the table from all of its verified `rows` and its `state` column."""
        ledger, state_blob = self.ledger, verify_state(state_blob, self.ledger["state"]["checksum"])
        history, arrays = (
            migrate_snapshot_state(ledger, state_blob, self.clock) if self.is_format1 else unpack_state(state_blob)
        )
        matrix = arrays.pop("micro_clusters").reshape(-1, SCALAR_FIELD_COUNT + self.header["width"])
        clustream = CluStream(
            self.scale,
            self.stored_log_units,
            self.time_grid,
            self.frame,
            MicroClusters.from_matrix(matrix, self.header["settings"]["q"]),
            [self.to_entries(rows)],
            row_count=ledger.get("arrived_rows", ledger["fitted_rows"]),
            next_id=ledger["next_id"],
        )
        stream = self._create_state(clustream)
        stream.history, stream.initial_rows = history, HashedRows(**arrays) if arrays else None
        stream.missing_count, stream.replacement_digest = ledger["missing_rows"], ledger.get("replacement")
        return stream

    def create_empty_state(self) -> StreamState:
        """Returns a stream without rows that has this table's settings, scale and ticks."""
        q = self.header["settings"]["q"]
        return self._create_state(
            CluStream.create_empty(self.scale, self.stored_log_units, self.time_grid, self.frame, q)
        )

    def _create_state(self, clustream: CluStream) -> StreamState:
        tick = self.ledger.get("tick", {"default": False, "keep": 0})
        header = {key: value for key, value in self.header.items() if key not in ("format", "algorithm")}
        tick_settings = TickSettings(tick["default"], tick["keep"])
        return StreamState(header, clustream, self.clock, tick_settings, self.columns)

    def copy_table(self, rows: SnapshotRows, state_blob: bytes) -> Table:
        """Returns the stored table unchanged."""
        values = {"ledger": self.metadata["ledger"], "state": state_blob, "model": self.metadata["models"][0]}
        return _build_table(self.time_grid, rows, values)
