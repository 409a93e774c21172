"""`ushapelet_anomalies`."""

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow
from duckclust.core import InputError
from duckclust.execution.call import Call
from duckclust.execution.protocol import RowMapper, Table
from duckclust.models.storage import read_model
from duckclust.ushapelets.anomalies import AnomalyFinder
from duckclust.ushapelets.jobs.inputs import read_series_set, require_length_limit, resolve_series_columns
from duckclust.ushapelets.jobs.model import SeriesModel

ANOMALY_COLUMNS = ("anomaly_start", "anomaly_length", "anomaly_score", "anomaly_channel", "anomaly_time")
MIN_EXAMPLE_COUNT = 4  # With one left out, three remain to show what is usual.


def create_anomaly_mapper(call: Call) -> RowMapper:
    call.reject_column_conflicts(ANOMALY_COLUMNS)
    if (model := read_model(call.payload, "ushapelet")) is None:
        call.used_columns = ()
        return lambda rows: {name: pa.nulls(len(rows)) for name in ANOMALY_COLUMNS[:-1]}
    if "examples" not in model.header["table"]["columns"]:
        raise InputError(
            "this model is of an earlier format, and stores no example series to compare with; run ushapelet_fit again"
        )
    columns = call.used_columns = resolve_series_columns(call, model.header["columns"])
    if (examples := SeriesModel(model).read_examples()).size < MIN_EXAMPLE_COUNT:
        raise InputError(
            f"the model has {examples.size} series, and {MIN_EXAMPLE_COUNT} are needed to show what is usual; "
            "fit on more, or divide a long series with to_series(..., split := INTERVAL 1 DAY)"
        )
    finder, channel_names = AnomalyFinder(examples), to_arrow(columns)

    def find_row_anomalies(rows: pa.StructArray) -> Table:
        series_set = read_series_set(columns, rows)
        require_length_limit(series_set)
        scores, starts, lengths, channels = finder.find_anomalies(series_set)
        is_valid = ~np.isnan(scores)
        return {
            "anomaly_start": to_arrow(starts + 1, is_valid),
            "anomaly_length": to_arrow(lengths, is_valid),
            "anomaly_score": scores,
            "anomaly_channel": channel_names.take(to_arrow(channels, is_valid)),
        }

    return find_row_anomalies
