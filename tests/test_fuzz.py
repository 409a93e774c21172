"""For any input, a function returns a result or raises an input error that starts with its name."""

import re
from unittest.mock import patch

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckclust.execution.declarations import load_declarations
from tests.calls import CALLS, TABLE_PARAMETERS, build_call_sql, create_call_tables
from tests.native.paths import DATABASE_KINDS, connect_as
from tests.support import OFFLINE, fetch_rows

pytestmark = pytest.mark.xdist_group("fuzz_database")
TYPE_COLUMNS = duckdb.connect(config=OFFLINE).sql("FROM test_all_types()").columns
EDGE_CASE_ARGUMENTS = [
    *["NULL", "0", "-1", "1", "0.5", "1e-300", "1e308", "'nan'::DOUBLE", "9223372036854775807", "true", "'x'"],
    *["[]", "[NULL]", "[[1, 2]]", "{a: 1}", "INTERVAL 1 DAY", "DATE 'infinity'"],
]
# For each kind of database; more with --hypothesis-profile thorough.
fuzz_settings = settings(max_examples=settings().max_examples // 12)
TABLE_ARGUMENTS = ["'customers'", "'trace'", "'centers'", "'segments'", "'snapshots'", "'item_index'"]


@pytest.fixture(scope="module", params=DATABASE_KINDS)
def con(request):
    with connect_as(request.param) as con, patch("duckclust.udf.native.executors.WARMUP_CHUNKS", 1):
        create_call_tables(con)
        # Three rows: the minimum of every type, the maximum, and NULL.
        con.execute(
            "CREATE TEMP TABLE extremes AS SELECT row_number() OVER () % 3 AS row_index, * FROM test_all_types()"
        )
        yield con


def assert_result_or_input_error(con, name, query):
    try:
        fetch_rows(con, f"SELECT count(COLUMNS(*)) FROM ({query})")
    except duckdb.Error as error:
        assert re.match(rf"Invalid Input Error: (Python .* InputError: )?{name}: ", str(error)), query


def create_mutated_table(con, table, data):
    """Creates `mutated`: a few rows of `table`, with some columns replaced by extreme values of any type."""
    replacements = data.draw(
        st.dictionaries(st.sampled_from(con.table(table).columns), st.sampled_from(TYPE_COLUMNS), min_size=1)
    )
    replaced = ", ".join(f'extremes."{type_column}" AS "{column}"' for column, type_column in replacements.items())
    row_count = data.draw(st.sampled_from([30, 3, 1]))
    con.execute(
        f"""CREATE OR REPLACE TEMP TABLE mutated AS SELECT t.* REPLACE ({replaced})
            FROM {table} t JOIN extremes ON row_index = t.rowid % 3 ORDER BY t.rowid LIMIT {row_count}"""
    )


@pytest.mark.parametrize("name", CALLS)
@fuzz_settings
@given(st.data())
def test_columns_of_every_type(con, name, data):
    parameter = next((parameter for parameter in CALLS[name] if parameter in TABLE_PARAMETERS), None)
    if parameter is None:
        overrides = {parameter: f'"{data.draw(st.sampled_from(TYPE_COLUMNS))}"' for parameter in CALLS[name]}
        return assert_result_or_input_error(
            con, name, build_call_sql(name, **overrides) + " FROM extremes" * bool(overrides)
        )
    create_mutated_table(con, CALLS[name][parameter].strip("'"), data)
    assert_result_or_input_error(con, name, build_call_sql(name, **{parameter: "'mutated'"}))


@pytest.mark.parametrize(
    ("name", "table", "overrides"),
    [
        ("subspace_search", "items", {"among": "'mutated'"}),
        ("cluster_rules", "customers", {"model": "'centers'", "source": "'mutated'"}),
        ("cluster_align", "fuzzy", {"previous": "'mutated'"}),
    ],
)
@fuzz_settings
@given(st.data())
def test_second_table_with_columns_of_every_type(con, name, table, overrides, data):
    create_mutated_table(con, table, data)
    assert_result_or_input_error(con, name, build_call_sql(name, **overrides))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if CALLS[name] and not load_declarations().macros[name].fit_name]
)
@fuzz_settings
@given(st.data())
def test_edge_case_arguments(con, name, data):
    parameter = data.draw(st.sampled_from(re.findall(r"(?:^|, )(\w+)", load_declarations().macros[name].arguments)))
    argument = data.draw(st.sampled_from(TABLE_ARGUMENTS if parameter in TABLE_PARAMETERS else EDGE_CASE_ARGUMENTS))
    assert_result_or_input_error(con, name, build_call_sql(name, **{parameter: argument}))
