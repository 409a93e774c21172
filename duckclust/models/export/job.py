"""The job of `cluster_sql`."""

from duckclust.execution.call import Call
from duckclust.execution.protocol import Table
from duckclust.models.export.duckdb_writer import DuckdbWriter
from duckclust.models.export.postgres_writer import PostgresWriter
from duckclust.models.export.sqlite_writer import SqliteWriter
from duckclust.models.export.transpiling_writer import DIALECTS, TranspilingWriter
from duckclust.models.prediction import load_predictor
from duckclust.models.storage import read_model

_WRITERS = {"duckdb": DuckdbWriter, "postgres": PostgresWriter, "sqlite": SqliteWriter}


def export_model(call: Call) -> Table:
    dialect = call.get_choice("dialect", [*_WRITERS, "postgresql", *DIALECTS]).replace("postgresql", "postgres")
    writer = _WRITERS.get(dialect, TranspilingWriter)(dialect)
    if (model := read_model(call.payload)) is None:
        return {"expression": [writer.format_null()]}
    error_suffix = (
        "has no SQL expression, because it searches its stored data for each row; use cluster_predict, or "
        "subspace_search for an index"
    )
    expression = load_predictor(model, "build_expression", error_suffix).build_expression(writer)
    writer.require_length(len(expression))
    return {"expression": [expression]}
