"""Labels a source in one pass, and keeps its cluster sizes, a stratified sample and its most extreme rows."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckclust.arrow.conversion import (
    BIGNUM_TYPE,
    get_bignum_digits,
    get_validity_mask,
    normalize_array,
    to_arrow,
    to_float64,
)
from duckclust.core import Array
from duckclust.execution.call import find_name, find_names, format_names, normalize_name
from duckclust.execution.quoting import quote_name
from duckclust.features.reading import is_temporal_type
from duckclust.features.roles import is_feature_type
from duckclust.models.prediction import LABEL_COLUMNS
from duckclust.plot.queries import (
    LoadedModel,
    TableInput,
    fetch_records,
    format_table_name,
    open_query,
    read_column_types,
)
from duckclust.ushapelets import TIME_COLUMNS

MAX_SAMPLE_ROWS = 100_000  # A share of 2,500 rows, as each of 40 clusters gets, has a standard error of at most 1%.
MAX_SAMPLE_VALUES = 4_000_000  # Bounds the sample and each batch of a wide source to 32 MB.
MIN_CLUSTER_SAMPLE_ROWS = 20  # Enough for quartiles.
SERIES_WIDTH = 1000  # The assumed length of a series, which a model does not store.
# Labeling takes about a second for 10 million points. A larger series set is sampled, to 3 million or to enough series
# for shares with a standard error of at most 1%.
MAX_LABELED_POINTS, SAMPLED_POINTS, MIN_LABELED_SERIES = 10_000_000, 3_000_000, 2500
LENGTH_SAMPLE_ROWS = 2048  # One chunk, from which the mean length of a series is estimated.
TYPICAL_ROW_COUNT = 3  # Per cluster; one row can mislead, and more repeat each other.
INCOMPLETE_ROW_PENALTY = 1e9  # A row is near its center more easily in fewer columns, so complete rows come first.
MAX_UNUSUAL_FRACTION = 0.1  # In a small source, further rows are ordinary.
UNUSUAL_ROW_COUNT = 10  # Half a printed page.


class LabeledRows(NamedTuple):
    rows: pa.StructArray  # The selected source columns.
    clusters: Array  # 0 for a row in no cluster.
    distances: Array  # NaN for a row in no cluster, and for regions.
    row_indices: Array  # Indices into the source.

    def take(self, indices: Array) -> LabeledRows:
        return LabeledRows(self.rows.take(to_arrow(indices)), *(values[indices] for values in self[1:]))

    def take_cluster(self, cluster: int, limit: int) -> LabeledRows:
        return self.take(np.flatnonzero(self.clusters == cluster)[:limit])

    def to_table(self) -> pa.Table:
        return pa.Table.from_struct_array(self.rows)

    @classmethod
    def concatenate(cls, parts: list[LabeledRows]) -> LabeledRows:
        rows, *columns = zip(*parts, strict=True)
        return cls(pa.concat_arrays(rows), *map(np.concatenate, columns))


class SourceColumns(NamedTuple):
    """The columns that a sample holds."""

    features: list[str]  # As the model spells them.
    identifier: str | None
    times: list[str]  # The first date or timestamp that is not a feature; for series, `start_time` and `step`.


class Sample(NamedTuple):
    columns: SourceColumns
    sizes: dict[int, int]  # The row count of each of the model's clusters, and under 0 of the rows in none.
    random: LabeledRows  # By cluster, in random order. All rows of a small cluster.
    weights: Array  # How many source rows each row of `random` represents.
    typical: LabeledRows  # Each cluster's rows of least distance, in that order.
    unusual: LabeledRows  # The rows of greatest distance, in that order.
    labeled_count: int  # If this is less than the row count, the sizes are estimates.

    @property
    def row_count(self) -> int:
        return sum(self.sizes.values())


class _BottomKSelector:
    """Keeps the `limit` rows of lowest key in each group. A tie goes to the earlier row, and NaN is never kept."""

    def __init__(self, group_count: int, limit: int) -> None:
        self.limit, self.thresholds = limit, np.full(group_count, np.inf)
        self.parts: list[tuple[LabeledRows, Array, Array]] = []

    def add(self, rows: LabeledRows, groups: Array, keys: Array) -> None:
        candidates = np.flatnonzero(keys < self.thresholds[groups])
        self.parts.append((rows.take(candidates), groups[candidates], keys[candidates]))
        if sum(len(part_keys) for *_, part_keys in self.parts) > 2 * self.limit * len(self.thresholds):
            self.select_rows()

    def select_rows(self) -> LabeledRows:
        """Returns the kept rows, ordered by group and key."""
        row_parts, group_parts, key_parts = zip(*self.parts, strict=True)
        groups, keys = np.concatenate(group_parts), np.concatenate(key_parts)
        order = np.lexsort([keys, groups])
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        kept, last = order[ranks < self.limit], order[ranks == self.limit - 1]
        self.thresholds[groups[last]] = keys[last]
        rows = LabeledRows.concatenate(list(row_parts)).take(kept)
        self.parts = [(rows, groups[kept], keys[kept])]
        return rows


def sample_source(
    connection: DuckDBPyConnection,
    source: TableInput,
    model: LoadedModel,
    min_cluster_rows: int = MIN_CLUSTER_SAMPLE_ROWS,
) -> Sample:
    """Labels `source`, or a random part of a large series set. Memory does not grow with the row count."""
    columns = _select_columns(read_column_types(connection, source), model)
    names = list(dict.fromkeys(filter(None, [columns.identifier, *columns.features, *columns.times])))
    selection = ", ".join(quote_name(name) for name in names)
    row_count, row_filter = _plan_series_sample(connection, source, columns) if model.is_series else (0, "")
    query = f"""WITH _dc_input AS NOT MATERIALIZED (SELECT {selection} FROM query_table($source) {row_filter})
                SELECT _dc_to_arrow_types(struct_pack({selection})), coalesce(cluster, 0), cluster_distance
                FROM cluster_predict('_dc_input', $model)"""
    width = SERIES_WIDTH if model.is_series else model.header.get("width") or len(names)
    sample_size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // width)
    numbers = np.array([0, *model.cluster_numbers])
    sizes, generator = np.zeros(len(numbers), np.int64), np.random.default_rng(0)
    random = _BottomKSelector(len(numbers), max(sample_size // (len(numbers) - 1), min_cluster_rows))
    typical, unusual = _BottomKSelector(len(numbers), TYPICAL_ROW_COUNT), _BottomKSelector(1, UNUSUAL_ROW_COUNT)
    with open_query(connection, query, source=source, model=model.table) as relation:
        for batch in relation.to_arrow_reader(sample_size):
            rows, clusters, distances = (normalize_array(pa.chunked_array([column])) for column in batch.columns)
            # DuckDB can read a BIGNUM back only as text.
            fields = [get_bignum_digits(field) if field.type == BIGNUM_TYPE else field for field in rows.flatten()]
            rows = pa.StructArray.from_arrays(fields, names)
            row_indices = sizes.sum() + np.arange(len(rows))
            labeled = LabeledRows(rows, to_float64(clusters).astype(np.int64), to_float64(distances), row_indices)
            groups = np.searchsorted(numbers, labeled.clusters)
            sizes += np.bincount(groups, minlength=len(numbers))
            random.add(labeled, groups, generator.random(len(rows)))
            is_complete = np.all([get_validity_mask(rows.field(name)) for name in columns.features], axis=0)
            typical.add(labeled, groups, labeled.distances + INCOMPLETE_ROW_PENALTY * ~is_complete)
            unusual.add(labeled, np.zeros_like(groups), -labeled.distances)
    if not (labeled_count := int(sizes.sum())):
        raise ValueError(f"{format_table_name(source)} has no rows to plot")
    if row_count:  # Rounding the cumulative sums keeps the total exact.
        sizes[:] = np.diff((sizes.cumsum() / labeled_count * row_count).round().astype(np.int64), prepend=0)
    groups = np.searchsorted(numbers, (sampled := random.select_rows()).clusters)
    weights = sizes[groups] / np.bincount(groups)[groups]
    unusual_rows = unusual.select_rows()
    unusual_count = min(len(unusual_rows.clusters), math.ceil(labeled_count * MAX_UNUSUAL_FRACTION))
    size_by_number = dict(zip(numbers.tolist(), sizes.tolist(), strict=True))
    return Sample(
        columns,
        size_by_number,
        sampled,
        weights,
        typical.select_rows(),
        unusual_rows.take(np.arange(unusual_count)),
        labeled_count,
    )


def _plan_series_sample(connection: DuckDBPyConnection, source: TableInput, columns: SourceColumns) -> tuple[int, str]:
    """Returns the row count of a series set that is too large to label, and a clause that samples it; else 0 and ""."""
    length = " + ".join(f"coalesce(len({quote_name(name)}), 0)" for name in columns.features)
    query = f"""SELECT (SELECT count(*) FROM query_table($source)) AS row_count, avg({length}) AS length
                FROM (FROM query_table($source) LIMIT {LENGTH_SAMPLE_ROWS})"""
    row_count, mean_length = fetch_records(connection, query, source=source)[0].values()
    if row_count <= MIN_LABELED_SERIES or row_count * mean_length <= MAX_LABELED_POINTS:
        return 0, ""
    sample_size = max(int(SAMPLED_POINTS / mean_length), MIN_LABELED_SERIES)
    return row_count, f"QUALIFY hash(row_number() OVER ()) % {row_count} < {sample_size}"


def _select_columns(column_types: dict[str, str], model: LoadedModel) -> SourceColumns:
    if missing := [name for name in model.header["columns"] if not find_name(name, column_types)]:
        raise ValueError(
            f"the source lacks the model's column {format_names(missing)}; it has {format_names(column_types)}"
        )
    features = model.header["columns"]
    used_names = set(map(normalize_name, [*features, *LABEL_COLUMNS]))
    others = [name for name in column_types if normalize_name(name) not in used_names]
    identifiers = [column["column_name"] for column in model.columns if column["reason"] == "identifier"]
    # Without a recorded identifier, an unused first column is usually the key.
    candidates = [*(find_name(name, others) for name in identifiers), next(iter(column_types))]
    keys = [name for name in candidates if name in others and is_feature_type(column_types[name])]
    if model.is_series:
        times = find_names(TIME_COLUMNS, others)
    else:
        times = [name for name in others if is_temporal_type(column_types[name])][:1]
    return SourceColumns(features, next(iter(keys), None), times)
