"""`ushapelet_matches`."""

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow
from duckclust.core import InputError
from duckclust.execution.call import Call, find_name
from duckclust.execution.protocol import RowMapper
from duckclust.models.storage import read_model
from duckclust.ushapelets.distances import ZERO_TOLERANCE
from duckclust.ushapelets.jobs.distances import read_number_column, read_shapelet_table
from duckclust.ushapelets.jobs.inputs import read_series_set
from duckclust.ushapelets.jobs.model import SeriesModel

MATCH_COLUMNS = ("rank", "start", "length", "distance", "is_match", "match_time")
MAX_SHAPELET_COUNT = 5000  # At this count, the matches of one 2,048-row chunk take about 1 GB.


def create_match_mapper(call: Call) -> RowMapper:
    """Returns a mapper from each row to the list of its matches, in order of rank."""
    call.reject_column_conflicts(MATCH_COLUMNS)
    table: pa.StructArray = call.payload
    if find_name("model", table.type.names) and not find_name("shapelet", table.type.names):
        model = read_model(table, "ushapelet")
        if model is None or not len(table := SeriesModel(model).list_rule_shapelets()):
            call.used_columns = ()
            return lambda rows: pa.nulls(len(rows))
    columns, shapelets, ranks, order = read_shapelet_table(call, table, MAX_SHAPELET_COUNT)
    if (ranks != ranks.clip(-(2**31), 2**31 - 1).round()).any():
        raise InputError('the shapelets\' "rank" must be an INTEGER; assign ranks with row_number()')
    has_thresholds = find_name("threshold", table.type.names)
    thresholds = read_number_column(table, "threshold")[order] if has_thresholds else np.full(len(ranks), np.nan)

    def find_row_matches(rows: pa.StructArray) -> pa.Array:
        found = read_series_set(columns, rows).find_matches(shapelets, ZERO_TOLERANCE)
        distances, starts = found.distances.T, found.starts.T
        matches = {
            "rank": np.tile(ranks.astype(np.int32), len(rows)),
            "start": to_arrow(starts.ravel() + 1, ~np.isnan(distances).ravel()),
            "length": np.tile(shapelets.values.lengths, len(rows)),
            "distance": distances.ravel(),
            "is_match": to_arrow((distances < thresholds).ravel(), ~np.isnan(distances + thresholds).ravel()),
        }
        return build_list_array(to_arrow(matches), np.full(len(rows), len(ranks)))

    return find_row_matches
