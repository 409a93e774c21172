"""Every type in DuckDB's catalog has a planted answer in each role that accepts it, and a clear error in the others."""

import itertools
import re
from typing import NamedTuple

import pyarrow as pa
import pytest

from duckclust.arrow.conversion import normalize_array
from duckclust.arrow.hashing import hash_arrow_rows
from tests.support import assert_query_fails, connect, create_table, fetch_rows, fetch_value, load_cases

LABEL = frozenset({"label"})
ID = LABEL | {"id"}
CATEGORY = ID | {"category"}
NUMERIC = CATEGORY | {"numeric"}


class TypeSample(NamedTuple):
    roles: frozenset[str]
    expression: str  # Distinct values for i = 0, 1 and 2. They are as close as the type allows.


def near(base, sql_type):
    return TypeSample(NUMERIC, f"['{base}', '{base - 1}', '{base - 2}'][i + 1]::{sql_type}")


def listed(roles, sql_type, *texts):
    literals = ", ".join("'" + text.replace("'", "''") + "'" for text in texts)
    return TypeSample(roles, f"[{literals}][i + 1]::{sql_type}")


def fractional(sql_type, prefix, suffix=""):
    return listed(CATEGORY, sql_type, *(f"{prefix}{digit}{suffix}" for digit in range(3)))


SAMPLES = {
    **{
        f"{prefix}{name}": near(2 ** (bits - (not prefix)) - 1, f"{prefix}{name}")
        for name, bits in {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}.items()
        for prefix in ("", "U")
    },
    "BIGNUM": near(-(10**90), "BIGNUM"),
    "DECIMAL": listed(NUMERIC, "DECIMAL(38, 30)", "0", "1.5", "1.5" + "0" * 28 + "1"),
    "FLOAT": listed(NUMERIC, "FLOAT", "0.1", "0.10000001", "1e30"),
    "DOUBLE": listed(NUMERIC, "DOUBLE", "0.3", "0.30000000000000004", "1e-300"),
    "BOOLEAN": TypeSample(NUMERIC, "[true, false, NULL][i + 1]"),
    "VARCHAR": listed(CATEGORY, "VARCHAR", "a", "A", "it's"),
    "ENUM": listed(CATEGORY, "ENUM('a', 'A', 'b]')", "a", "A", "b]"),
    "JSON": listed(CATEGORY, "JSON", "1", '"a"', "[1]"),
    "VARIANT": TypeSample(CATEGORY, "['a'::VARIANT, 'A'::VARIANT, 'b'::VARIANT][i + 1]"),
    "BLOB": listed(CATEGORY, "BLOB", "", r"\x00\xFF", r"a\x27\x5C"),
    "UUID": fractional("UUID", "ffffffff-0123-4567-89ab-cdef0000000"),
    "DATE": listed(CATEGORY, "DATE", "2026-01-01", "0044-03-15 (BC)", "50000-01-01"),
    "TIME": listed(CATEGORY, "TIME", "00:00:00", "00:00:00.000001", "24:00:00"),
    "TIME_NS": fractional("TIME_NS", "10:00:00.00000000"),
    "TIMESTAMP_S": fractional("TIMESTAMP_S", "2026-01-01 10:00:0"),
    "TIMESTAMP_MS": fractional("TIMESTAMP_MS", "2026-01-01 10:00:00.00"),
    "TIMESTAMP": fractional("TIMESTAMP", "50000-01-01 10:00:00.00000"),
    "TIMESTAMP_NS": fractional("TIMESTAMP_NS", "2026-01-01 10:00:00.00000000"),
    "TIMESTAMP WITH TIME ZONE": fractional("TIMESTAMPTZ", "2026-01-01 10:00:00.00000", "+02"),
    "TIMESTAMPTZ_NS": fractional("TIMESTAMPTZ_NS", "2026-01-01 10:00:00.00000000", "+02"),
    "INTERVAL": listed(CATEGORY, "INTERVAL", "1 day", "1 month", "-1 month -2 days -00:00:00.000001"),
    "TIME WITH TIME ZONE": listed(ID, "TIMETZ", "10:00:00+00", "10:00:00+01", "10:00:01+00"),
    "BIT": listed(ID, "BIT", "1", "01", "0"),
    "GEOMETRY": listed(ID, "GEOMETRY", "POINT (0 0)", "POINT (0 1)", "POINT (1 0)"),
    "LIST": TypeSample(ID, "[[], [NULL], ['nan'::DOUBLE]][i + 1]"),
    "ARRAY": TypeSample(ID, "array_value(i + 4611686018427387904)"),
    "STRUCT": TypeSample(ID, "{'a': i + 4611686018427387904}"),
    "TUPLE": TypeSample(ID, "(i, 'a')"),
    "MAP": TypeSample(ID, "MAP {'a': i}"),
    "UNION": TypeSample(
        LABEL, "[union_value(a := 1)::UNION(a INTEGER, b INTEGER), union_value(b := 1), union_value(a := 2)][i + 1]"
    ),
    # These have no three values that Arrow can hold, so only the aggregates, which compare in SQL, accept them.
    "TYPE": TypeSample(frozenset(), "[get_type(1), get_type('a'), get_type(true)][i + 1]"),
    "NULL": TypeSample(frozenset(), "NULL"),
}

ARROW_SETTINGS = [
    f"SET arrow_output_version = '{version}'; SET arrow_lossless_conversion = {is_lossless}; "
    f"SET arrow_large_buffer_size = {is_large}; SET arrow_output_list_view = {has_views}; "
    f"SET produce_arrow_string_view = {has_views}"
    for version, is_lossless, is_large, has_views in itertools.product(
        ["1.0", "1.1", "1.2", "1.3", "1.4", "1.5"], *[[False, True]] * 3
    )
    if version >= "1.4" or not (has_views or is_large)
]


def parametrize_types(role, is_accepted=True):
    names = [name for name, sample in SAMPLES.items() if (role in sample.roles) == is_accepted and sample.roles]
    return pytest.mark.parametrize("name", names)


def create_sample_table(con, name):
    """Creates `t`, with three groups of 40, 30 and 20 rows. `x` has one value of the type in each group."""
    con.execute(f"""CREATE VIEW t AS SELECT i, {SAMPLES[name].expression} AS x, 'group ' || i AS y, 10.0 * i AS z
        FROM range(3) _(i), range(40) copies(j) WHERE j < 40 - 10 * i""")


def test_every_catalog_type_is_classified(con):
    logical_types = {name for (name,) in fetch_rows(con, "SELECT logical_type FROM duckdb_types()")}
    column_types = [sql_type for _, sql_type, *_ in fetch_rows(con, "DESCRIBE FROM test_all_types()")]
    scalar_types = {re.sub(r"\(.*", "", sql_type) for sql_type in column_types if not sql_type.endswith("]")}
    assert logical_types | scalar_types | {"JSON"} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_agreement_separates_what_group_by_separates(con, name):
    create_sample_table(con, name)
    scores = fetch_rows(con, "SELECT adjusted_rand_index(x, i), adjusted_rand_index(i, x) FROM t")
    assert scores == [(0.0, 0.0) if name == "NULL" else (1.0, 1.0)]


def test_agreement_accepts_extreme_values(con):
    con.execute("CREATE TABLE t AS SELECT *, row_number() OVER () AS i FROM test_all_types()")
    for name, *_ in fetch_rows(con, "DESCRIBE FROM test_all_types()"):
        group_count = fetch_value(con, f'SELECT count(*) FROM (SELECT DISTINCT "{name}" FROM t)')
        assert fetch_value(con, f'SELECT purity(i, "{name}") FROM t') == group_count / 3, name


@parametrize_types("label")
def test_cluster_quality_separates_labels(con, name):
    create_sample_table(con, name)
    assert fetch_rows(con, "FROM cluster_quality('t', ['z'], 'x')") == [pytest.approx((1, 0, 0), abs=1e-9)]


@parametrize_types("category")
def test_predicates_select_planted_categories(con, name):
    create_sample_table(con, name)
    con.execute("SET TimeZone = 'Asia/Kolkata'; CREATE TABLE m AS FROM cactus_fit('t', ['x', 'y'])")
    con.execute("SET TimeZone = 'America/Lima'; CREATE TABLE labeled AS FROM cluster_predict('t', 'm')")
    regions = fetch_rows(con, "SELECT cluster, support, predicate FROM m ORDER BY cluster")
    assert [support for _, support, _ in regions] == [40, 30, 20][: fetch_value(con, "SELECT count(DISTINCT x) FROM t")]
    for cluster, support, predicate in regions:
        # Without its condition on y, which alone would select the group.
        condition = predicate.removesuffix(f""" AND "y" IN ('group {cluster - 1}')""")
        assert fetch_rows(con, f"SELECT cluster, count(*) FROM labeled WHERE {condition} GROUP BY ALL") == [
            (cluster, support)
        ]


@parametrize_types("category")
def test_predicates_select_planted_basket_items(con, name):
    create_sample_table(con, name)
    con.execute("CREATE TABLE baskets AS SELECT i, [x, NULL] AS basket FROM t WHERE x IS NOT NULL")
    selections = [
        fetch_value(con, f"SELECT histogram(i) FROM baskets WHERE {predicate}")
        for (predicate,) in fetch_rows(con, "SELECT predicate FROM rock_fit('baskets', theta := 0.5) ORDER BY cluster")
    ]
    assert selections == [{i: n} for i, n in fetch_rows(con, "SELECT i, count(*) FROM baskets GROUP BY i ORDER BY i")]


@parametrize_types("category", is_accepted=False)
def test_other_types_are_rejected_as_categories(con, name):
    create_sample_table(con, name)
    assert_query_fails(con, "FROM categorical_fit('t', ['x', 'y'])", 'categorical_fit: column "x" is ')


@parametrize_types("id")
def test_search_returns_each_id(con, name):
    create_sample_table(con, name)
    con.execute("""CREATE TABLE items AS SELECT DISTINCT x, z FROM t WHERE x IS NOT NULL;
        CREATE TABLE item_index AS FROM subspace_index('items', 'x', ['z'])""")
    query = "SELECT bool_and(neighbor_id IS NOT DISTINCT FROM x) FROM subspace_search('items', 'item_index', k := 1)"
    assert fetch_value(con, query)


@parametrize_types("numeric")
def test_numbers_keep_their_magnitude(con, name):
    create_sample_table(con, name)
    values = [float(text) for (text,) in fetch_rows(con, "SELECT x::DOUBLE FROM t WHERE x IS NOT NULL")]
    center = fetch_value(con, "SELECT center[1] FROM kmeans_fit('t', ['x'], k := 1)")
    assert center == pytest.approx(sum(values) / len(values))


@parametrize_types("numeric", is_accepted=False)
def test_other_types_are_times_or_are_rejected_as_numbers(con, name):
    create_sample_table(con, name)
    if name.startswith(("DATE", "TIMESTAMP")):
        query = (
            "WITH m AS (FROM kmeans_fit('t', ['x', 'z'])) SELECT role FROM cluster_columns('m') WHERE column_name = 'x'"
        )
        assert fetch_value(con, query) == "temporal"
    else:
        assert_query_fails(con, "FROM kmeans_fit('t', ['x', 'z'])", 'kmeans_fit: column "x" is ', "not a number")


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: f"{case.algorithm}-{case.features[0]}")
def test_contract_cases_accept_wide_numbers(con, case):
    """Numbers become integers with six more digits, in a type that Arrow passes in its own way."""
    table = case.table()
    create_table(con, "original", table)
    fields = [table.schema.field(name) for name in case.features]
    for sql_types in itertools.pairwise(["BIGNUM", "DECIMAL(38, 20)", "UHUGEINT"]):
        replacements = ["id AS id"]
        for field, sql_type in zip(fields, itertools.cycle(sql_types)):
            conversion = f"round(1e6 * (1000 + {{}}))::BIGINT::{sql_type}"
            if pa.types.is_floating(field.type):
                replacements.append(f"{conversion.format(field.name)} AS {field.name}")
            elif pa.types.is_floating(getattr(field.type, "value_type", pa.null())):
                replacements.append(f"[{conversion.format('v')} FOR v IN {field.name}] AS {field.name}")
        con.execute(f"CREATE OR REPLACE TABLE t AS SELECT * REPLACE ({', '.join(replacements)}) FROM original")
        con.execute(f"CREATE OR REPLACE TABLE m AS {case.format_model_query('t')}")
        agreement = fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM cluster_predict('t', 'm')")
        assert agreement >= case.min_agreement, sql_types


def test_exact_hashes_do_not_depend_on_arrow_settings():
    with connect() as con:
        columns = [
            f'{shape.format(sample.expression)} AS "{shape.format(name)}"'
            for name, sample in SAMPLES.items()
            for shape in ("{}", "[{}, NULL]", "{{'s': [{}]}}", "MAP {{'k': array_value({})}}")
            if sample.roles
        ]
        con.execute(f"CREATE TABLE t AS SELECT {', '.join(columns)} FROM range(3) _(i); INSERT INTO t DEFAULT VALUES")
        results = []
        for settings in ARROW_SETTINGS:
            con.execute(settings)
            chunks = con.sql("SELECT _dc_to_arrow_types(t) FROM t").to_arrow_table().column(0)
            rows = normalize_array(chunks[1:])  # A slice has an offset.
            assert not re.search("extension|_view|decimal(32|64)", str(rows.type))
            fields = zip(rows.type.names, rows.flatten(), strict=True)
            results.append({name: hash_arrow_rows([field], is_exact=True).tolist() for name, field in fields})
            assert results[-1] == results[0], settings
    assert [name for name, hashes in results[0].items() if len(set(hashes)) < 3] == ["BOOLEAN"]  # It has two NULLs.
