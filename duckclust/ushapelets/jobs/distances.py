"""`sdist`, `sdist_match` and `ushapelet_distances`."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import decode_array, get_validity_mask, to_arrow, to_float64, to_float64_lists
from duckclust.core import Array, InputError
from duckclust.core.ragged import Ragged
from duckclust.core.task_context import TaskContext, current_task
from duckclust.execution.call import Call, find_name, format_names
from duckclust.execution.protocol import RowMapper
from duckclust.ushapelets.distances import OUTPUT_TOLERANCE, ZERO_TOLERANCE, find_best_matches
from duckclust.ushapelets.exact_distance import find_rowwise_matches
from duckclust.ushapelets.jobs.inputs import read_series_set, resolve_series_columns, select_series_columns
from duckclust.ushapelets.series_set import Shapelets

MAX_SHAPELET_COUNT = 100_000  # At this count, the distances of one 2,048-row chunk take 1.6 GB.


def _read_numeric_lists(array: pa.Array, argument_name: str) -> Ragged:
    """Converts `array`, or raises an InputError that names `argument_name` if it is not a list of numbers."""
    if array.null_count == len(array):  # An untyped NULL has no list type.
        return Ragged(np.empty(0), np.zeros(len(array) + 1, np.int64))
    is_list = hasattr(array, "value_lengths") and not pa.types.is_map(array.type)
    item_type = decode_array(array.flatten()).type if is_list else pa.string()
    is_scalar = pa.types.is_primitive(item_type) or pa.types.is_decimal(item_type) or pa.types.is_null(item_type)
    if not is_scalar or pa.types.is_temporal(item_type):
        raise InputError(f"{argument_name} must be a list of numbers; cast it, as in x::DOUBLE[]")
    return to_float64_lists(array)


def match_shapelets(
    function_names: pa.Array, thread_counts: pa.Array, shapelet_lists: pa.Array, series_lists: pa.Array
) -> pa.Array:
    """Returns each row's sdist and the one-based start of its match, or NULL if the series has no valid window."""
    shapelets = _read_numeric_lists(shapelet_lists, f"{function_names[0]}: the shapelet")
    series = _read_numeric_lists(series_lists, f"{function_names[0]}: the series")
    first = shapelets.get_row(0)
    is_constant = shapelets.values.tobytes() == first.tobytes() * shapelets.row_count
    with current_task.set(TaskContext(str(function_names[0]), thread_counts[0].as_py())):
        if is_constant and (shapelets.lengths == len(first)).all():  # One shapelet can use the SIMD kernel.
            [distances], [starts] = find_best_matches(Ragged.from_rows([first]), series, ZERO_TOLERANCE)
        else:
            distances, starts = find_rowwise_matches(shapelets, series)
    is_valid = ~np.isnan(distances)
    return to_arrow({"distance": distances, "start": to_arrow(np.where(is_valid, starts + 1, 0), is_valid)}, is_valid)


class ShapeletTable(NamedTuple):
    columns: list[str]  # The source's column for each channel.
    shapelets: Shapelets  # In order of rank.
    ranks: Array
    row_indices: Array  # Each shapelet's row in the table that it was read from.


def read_number_column(table: pa.StructArray, name: str) -> Array:
    try:
        return to_float64(table.field(find_name(name, table.type.names)))
    except pa.ArrowException:
        raise InputError(f'the shapelets\' "{name}" must be a number') from None


def read_shapelet_table(call: Call, table: pa.StructArray, max_count: int) -> ShapeletTable:
    """Validates the `shapelets` argument, and limits the call's `used_columns` to its channels."""
    rank, shapelet, channel = (find_name(name, table.type.names) for name in ("rank", "shapelet", "channel"))
    if rank is None or shapelet is None:
        raise InputError('shapelets must have the columns "rank" and "shapelet", as returned by rls_ushapelets')
    if len(table) > max_count:
        raise InputError(f"there are {len(table):,} shapelets, and the limit is {max_count:,}; use fewer")
    ranks = read_number_column(table, "rank")
    if len(np.unique(ranks)) < len(ranks) or np.isnan(ranks).any():
        raise InputError('the shapelets\' "rank" has repeated or NULL values; assign unique ranks with row_number()')
    names = [str(name) for name in decode_array(table.field(channel)).to_pylist()] if channel else []
    columns = call.used_columns = _resolve_channel_columns(call, list(dict.fromkeys(names)))
    channels = [columns.index(call.resolve_column(name)) for name in names] if len(columns) > 1 else [0] * len(table)
    values, order = _read_numeric_lists(table.field(shapelet), 'the column "shapelet"'), np.argsort(ranks)
    return ShapeletTable(columns, Shapelets(np.array(channels, np.int64), values).take(order), ranks[order], order)


def create_distance_mapper(call: Call) -> RowMapper:
    """Returns the mapper of `ushapelet_distances`, which gives each row its distances in order of rank."""
    call.reject_column_conflicts(["distances"])
    columns, shapelets, _, _ = read_shapelet_table(call, call.payload, MAX_SHAPELET_COUNT)

    def compute_row_distances(rows: pa.StructArray) -> pa.Array:
        has_series = np.any([get_validity_mask(rows.field(name)) for name in columns], axis=0)
        return to_arrow(read_series_set(columns, rows).compute_distances(shapelets, OUTPUT_TOLERANCE).T, has_series)

    return compute_row_distances


def _resolve_channel_columns(call: Call, channels: list[str]) -> list[str]:
    """Returns the source's column for each channel. Several channels match by name; one applies to any column."""
    if len(channels) > 1 or (channels and not call.is_set("series") and find_name(channels[0], call.column_types)):
        return resolve_series_columns(call, channels)
    if len(columns := select_series_columns(call)) == 1:
        return columns
    if not channels:
        raise InputError(
            f'shapelets must have a column "channel" that names one of {format_names(columns)} in each row'
        )
    return resolve_series_columns(call, channels)
