"""Identifies a source's rows by all their columns, so that an update counts each row exactly once."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import decode_array, is_list_array, to_arrow, to_float64
from duckclust.arrow.hashing import hash_arrow_rows
from duckclust.core import Array
from duckclust.core.hashing import hash_rows
from duckclust.core.row_history import COMPARABLE_BIT, TIME_ORDINAL, Digest, RowHistory
from duckclust.core.row_matching import HistoryIndex, OverlapCounter, Policy, RowFilter
from duckclust.core.row_recorder import RowKeys, RowRecorder
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call, normalize_name
from duckclust.execution.protocol import Job, Reducer, ScanRequest, merge_reducers
from duckclust.execution.sql_types import is_numeric_type

MAX_ORDINAL_COLUMNS = 8  # Each adds a range to every stored segment; ids and times usually come first in a table.
_FLOAT_TYPES = ("FLOAT", "DOUBLE")
_DECIMAL_TYPES = re.compile("DECIMAL|U?HUGEINT")  # Arrow receives all of them as decimals.
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "day": 86_400e6}

FeatureHasher = Callable[[pa.StructArray], tuple[Array, Array, Array | None]]
"""Returns each row's hash over the model's columns, whether the model can count the row, and its time, if any."""


class RowIdentity(NamedTuple):
    """Computes the keys of a source's rows. The macro must pass all the source's columns."""

    hash_features: FeatureHasher
    hashed_columns: list[str]  # Those that the feature hash does not cover at full precision.
    ordinal_columns: list[str]
    schema: str
    decimal_features: list[str]

    @classmethod
    def from_call(
        cls, call: Call, features: Sequence[str], hash_features: FeatureHasher, exact_time_column: str | None = None
    ) -> RowIdentity:
        """`exact_time_column` names a time column that the feature hash covers at full precision."""
        types, call.used_columns = call.column_types, None
        other_columns = [name for name in types if name not in features and name != exact_time_column]
        inexact_features = [name for name in features if types[name].split("[")[0] not in _FLOAT_TYPES]
        ordinal_columns = [name for name in other_columns + inexact_features if _is_ordinal_type(types[name])]
        hashed_columns = sorted(other_columns + inexact_features, key=normalize_name)
        description = json.dumps([[normalize_name(name), _get_type_class(types[name])] for name in hashed_columns])
        schema = hashlib.blake2b(description.encode(), digest_size=8).hexdigest()
        decimal_features = [name for name in features if _DECIMAL_TYPES.match(types[name])]
        return cls(hash_features, hashed_columns, ordinal_columns[:MAX_ORDINAL_COLUMNS], schema, decimal_features)

    def compute_keys(self, rows: pa.StructArray) -> tuple[RowKeys, Array]:
        """Returns the keys of the rows that the model can count, and a mask of those rows."""
        feature_hashes, is_usable, times = self.hash_features(rows)
        identities = feature_hashes
        if self.hashed_columns:
            other_hashes = hash_arrow_rows([rows.field(name) for name in self.hashed_columns], is_exact=True)
            identities = hash_rows(np.column_stack([feature_hashes, other_hashes]))
        ordinals = {normalize_name(name): _to_ordinals(rows.field(name)) for name in self.ordinal_columns}
        if times is not None:
            ordinals[TIME_ORDINAL] = times.astype(np.float64)
        times = np.zeros(len(rows), np.int64) if times is None else times
        format1_hashes = self.hash_features(self._cast_decimals(rows))[0] if self.decimal_features else None
        keys = RowKeys(times, feature_hashes, identities | COMPARABLE_BIT, ordinals, format1_hashes)
        return keys if is_usable.all() else keys.take(is_usable), is_usable

    def _cast_decimals(self, rows: pa.StructArray) -> pa.StructArray:
        """Converts decimal features as format 1 did, by Arrow's cast, which can be off by one ulp."""
        columns = {name: rows.field(name) for name in rows.type.names}
        for name in self.decimal_features:
            is_list = is_list_array(columns[name])
            if pa.types.is_decimal(columns[name].type.value_type if is_list else columns[name].type):
                columns[name] = columns[name].cast(pa.large_list(pa.float64()) if is_list else pa.float64(), safe=False)
        return to_arrow(columns)


def _is_ordinal_type(sql_type: str) -> bool:
    is_time = sql_type == "DATE" or (sql_type.startswith("TIMESTAMP") and not sql_type.endswith("]"))
    return is_time or (is_numeric_type(sql_type) and sql_type != "BOOLEAN")


def _get_type_class(sql_type: str) -> str:
    """Returns one name for all types whose equal values have equal hashes."""
    element_type, bracket, _ = sql_type.partition("[")
    if is_numeric_type(element_type) and "HUGEINT" not in element_type and "DECIMAL" not in element_type:
        return "number" + bracket
    return "VARCHAR" if sql_type.startswith("ENUM") else sql_type


def _to_ordinals(array: pa.Array) -> Array:
    """Maps values to float64 in their order, with NaN for a missing or infinite one. Close values may become equal."""
    array, factor = decode_array(array), 1.0
    if pa.types.is_timestamp(array.type):
        array, factor = array.view(pa.int64()), _MICROSECONDS[array.type.unit]
    elif pa.types.is_date32(array.type):
        array, factor = array.view(pa.int32()), _MICROSECONDS["day"]
    values = to_float64(array) * factor
    values[np.isinf(values)] = np.nan
    return values


class _RecordingReducer[R: Reducer]:
    """Feeds a reducer, and also records the rows and compares them with a history."""

    def __init__(
        self,
        identity: RowIdentity,
        create_reducer: Callable[[], R],
        index: HistoryIndex,
        policy: Policy,
        witness_hashes: Array | None,
    ) -> None:
        self.identity, self.reducer = identity, create_reducer()
        self.recorder, self.overlap = RowRecorder(), OverlapCounter(index, policy)
        self.witness_hashes, self.witnessed_hashes = witness_hashes, np.empty(0, np.uint64)
        self.format1_digest = Digest()

    def add(self, rows: pa.StructArray) -> None:
        self.reducer.add(rows)
        keys, _ = self.identity.compute_keys(rows)
        self.recorder.add(keys)
        self.overlap.add(keys)
        hashes = keys.get_format1_hashes()
        self.format1_digest = self.format1_digest.add(Digest.from_hashes(hashes))
        if self.witness_hashes is not None and len(self.witness_hashes):
            self.witnessed_hashes = np.append(self.witnessed_hashes, hashes[np.isin(hashes, self.witness_hashes)])

    def merge(self, other: Self) -> None:
        merge_reducers(self.reducer, other.reducer)
        self.recorder.merge(other.recorder)
        self.overlap.merge(other.overlap)
        self.format1_digest = self.format1_digest.add(other.format1_digest)
        self.witnessed_hashes = np.append(self.witnessed_hashes, other.witnessed_hashes)

    def __getstate__(self) -> dict[str, Any]:
        self.recorder.evict_old_rows()  # A Dask worker sends a bounded record.
        return self.__dict__


class _FilteringReducer:
    """Feeds a reducer the new rows, and those with missing values, which it must be able to count."""

    def __init__(
        self, identity: RowIdentity, select_new_rows: Callable[[RowKeys], Array], create_reducer: Callable[[], Reducer]
    ) -> None:
        self.identity, self.select_new_rows, self.reducer = identity, select_new_rows, create_reducer()

    def add(self, rows: pa.StructArray) -> None:
        keys, is_usable = self.identity.compute_keys(rows)
        is_selected = ~is_usable
        is_selected[is_usable] = self.select_new_rows(keys)
        if is_selected.any():
            self.reducer.add(rows.take(to_arrow(np.flatnonzero(is_selected))))

    def merge(self, other: Self) -> None:
        merge_reducers(self.reducer, other.reducer)


def _filter_scans[T](identity: RowIdentity, row_filter: RowFilter | None, job: Job[T]) -> Job[T]:
    response = None
    while True:
        try:
            request = job.send(response)
        except StopIteration as stop:
            return stop.value
        if row_filter and isinstance(request, ScanRequest):
            create_reducer = partial(_FilteringReducer, identity, row_filter.create_selector(), request.create_reducer)
            response = (yield ScanRequest(create_reducer)).reducer
        else:
            response = yield request


class NewRows[R](NamedTuple):
    """The rows of a batch that a model has not yet counted."""

    reducer: R  # Has received those rows, and the rows with missing values.
    history: RowHistory  # The model's history, extended by those rows.
    skipped_count: int  # The rows that were counted before.
    identity: RowIdentity
    row_filter: RowFilter | None
    format1_checksum: int  # The sum of the whole batch's feature hashes, as format 1 computed them.
    witnessed_hashes: Array  # The format 1 hashes of the new rows that are in `witness_hashes`.

    def restrict_scans[T](self, job: Job[T]) -> Job[T]:
        """Runs `job` so that its scans see the same rows as `reducer` did."""
        return _filter_scans(self.identity, self.row_filter, job)


def scan_new_rows[R: Reducer](
    call: Call,
    identity: RowIdentity,
    create_reducer: Callable[[], R],
    history: RowHistory | None = None,
    policy: Policy = "absorb",
    parameter: str = "",
    *,
    prepare_rescan: Callable[[R], None] = lambda _: None,
    find_present: Callable[[R], int | float | None] = lambda _: None,
    witness_hashes: Array | None = None,
) -> Job[NewRows[R] | None]:
    """Feeds a reducer the rows that `history` has not counted, in one scan, or two if some rows must be dropped.

    Returns None for a retry, or if every row was dropped. `parameter` names the SQL argument that holds `policy`.
    `prepare_rescan` receives the reducer of all rows before some are dropped.
    `find_present` gives the argument of `RowHistory.extend`.
    """
    history = (history or RowHistory()).with_schema(identity.schema)
    if policy == "absorb":  # No row is compared, so none needs a format 1 hash.
        identity = identity._replace(decimal_features=[])
    index = HistoryIndex(history)
    scan = yield from scan_batches(partial(_RecordingReducer, identity, create_reducer, index, policy, witness_hashes))
    usable_count, digests = scan.recorder.identity_digest.row_count, scan.recorder.get_batch_digests(call.row_count)
    format1_checksum = scan.format1_digest.checksum
    if scan.overlap.is_retry(digests, (format1_checksum + call.row_count) % 2**64, usable_count, parameter):
        return None
    if row_filter := scan.overlap.resolve_row_filter(parameter):
        prepare_rescan(scan.reducer)
        del scan  # Its reducer may hold the whole batch.
        rescan = scan_batches(partial(_RecordingReducer, identity, create_reducer, index, "absorb", witness_hashes))
        scan = yield from _filter_scans(identity, row_filter, rescan)
        if not scan.recorder.identity_digest.row_count:
            return None
    history = history.extend(scan.recorder.to_history(identity.schema, digests), find_present(scan.reducer))
    skipped_count = usable_count - scan.recorder.identity_digest.row_count
    return NewRows(scan.reducer, history, skipped_count, identity, row_filter, format1_checksum, scan.witnessed_hashes)
