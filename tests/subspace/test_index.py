"""The index table: id types, persistence, corruption detection and the in-memory cache."""

import gc
import re
import tracemalloc

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from duckclust.subspace.search.jobs import loading, source_rows
from tests.subspace.datasets import create_vector_table, generate_two_boxes
from tests.support import assert_query_fails, connect, fetch_rows, fetch_value

SEARCH_SQL = "SELECT id, rank, neighbor_id, neighbor_distance FROM subspace_search('q', '{}', 3)"


def create_index_tables(con):
    create_vector_table(con, "t", generate_two_boxes(2000)[:, 1:8])
    con.execute("CREATE TABLE q AS FROM t WHERE id % 400 = 0; CREATE TABLE i AS FROM subspace_index('t')")
    return con


@pytest.fixture
def con(con):
    return create_index_tables(con)


@pytest.fixture
def index_reads(monkeypatch):
    """Returns a list that gains one element per call of `read_index`."""
    calls, read_index = [], loading.read_index
    monkeypatch.setattr(loading, "read_index", lambda chunks: calls.append(1) or read_index(chunks))
    return calls


def fetch_neighbors(con, name="i"):
    return fetch_rows(con, SEARCH_SQL.format(name))


@pytest.mark.parametrize(
    "key",
    [
        "id::SMALLINT",
        "id::UBIGINT + 18446744073709000000",
        "id::HUGEINT - 170141183460469231731687303715884100000",
        "id / 7",
        "['7', '07', '+7', '0x7'][id % 4 + 1] || id",
        "(id / 7)::DECIMAL(20, 5)",
        "['', 'NULL', 'it''s; --', ' é '][id % 4 + 1] || if(id < 4, '', id::VARCHAR)",
        "md5(id::VARCHAR)::UUID",
        "unhex(md5(id::VARCHAR))",
        "DATE '2020-01-01' + id::INTEGER",
        "make_timestamp_ns(id)",
        "{'shop': 'a, ''b''', 'item': [id]}",
    ],
)
def test_neighbor_id_keeps_its_type_and_value(con, key):
    con.execute(f"CREATE TABLE keyed AS SELECT {key} AS Code, vec FROM t WHERE id < 50")
    con.execute("CREATE TABLE k AS FROM subspace_index('keyed', 'code')")
    checks = "typeof(neighbor_id) = typeof(Code), neighbor_id = Code"
    assert fetch_rows(con, f"SELECT {checks} FROM subspace_search('keyed', 'k', 1)") == [(True, True)] * 50


@pytest.mark.parametrize(
    ("id_type", "value"),
    [
        ("TINYINT", "number"),
        ("BIGINT", "number * (1::BIGINT << 56)"),
        ("HUGEINT", "number * (1::HUGEINT << 70) + i"),
        ("DOUBLE", "number / 7"),
        ("VARCHAR", "number::VARCHAR"),
        ("VARCHAR", "md5(i::VARCHAR)[:9]"),
        ("VARCHAR COLLATE NOCASE", "['a', 'B', 'c'][i % 3 + 1] || i"),
        ("INTERVAL", "if(i % 2 = 0, to_months(i), to_days(7 * i))"),
        ("STRUCT(shop VARCHAR, item INTEGER)", "(i % 3, number)"),
    ],
)
def test_ties_follow_the_sort_order_of_the_id_type(con, id_type, value):
    con.execute(f"""CREATE TABLE ties (id {id_type}, x DOUBLE);
        INSERT INTO ties SELECT {value}, 0 FROM (SELECT i, i * 7 % 29 - 14 AS number FROM range(29) _(i));
        CREATE TABLE built AS FROM subspace_index('ties');
        CREATE TABLE part AS WITH first_rows AS (FROM ties LIMIT 27) FROM subspace_index('first_rows');
        CREATE TABLE updated AS FROM subspace_index_update('ties', 'part'); CREATE TABLE origin AS SELECT 0 AS x""")
    for name in ("built", "updated"):
        actual = fetch_rows(con, f"SELECT neighbor_id FROM subspace_search('origin', '{name}', 29) ORDER BY rank")
        assert actual == fetch_rows(con, "SELECT id FROM ties ORDER BY id")


def test_index_is_independent_of_row_order_and_thread_count(con):
    with create_index_tables(connect()) as other:
        other.execute("SET threads = 5; CREATE TABLE shuffled AS FROM t ORDER BY hash(id)")
        assert fetch_rows(other, "FROM subspace_index('shuffled')") == fetch_rows(con, "FROM i")


def test_index_survives_reopening_parquet_and_shuffling(con, tmp_path):
    with connect(tmp_path / "stored.duckdb") as first:
        create_index_tables(first).execute(f"COPY (FROM i ORDER BY cell DESC) TO '{tmp_path}/i.parquet'; DROP TABLE t")
    with connect(tmp_path / "stored.duckdb", read_only=True) as second:
        assert fetch_neighbors(second) == fetch_neighbors(second, f"{tmp_path}/i.parquet") == fetch_neighbors(con)


def test_search_is_independent_of_arrow_settings(con):
    with create_index_tables(connect()) as other:
        other.execute("SET arrow_output_version = '1.5'; SET arrow_lossless_conversion = true")
        for setting in ("arrow_large_buffer_size", "produce_arrow_string_view", "arrow_output_list_view"):
            other.execute(f"SET {setting} = true; CREATE OR REPLACE TABLE i AS FROM subspace_index('t')")
            assert fetch_neighbors(other) == fetch_neighbors(con), setting


def test_model_without_clusters_indexes_every_row(con):
    con.execute(
        "CREATE TABLE m AS FROM mafia_fit('t') LIMIT 0; CREATE TABLE k AS FROM subspace_index('t', model := 'm')"
    )
    assert fetch_rows(con, "SELECT cluster, n FROM k") == [(None, 2000)]
    assert fetch_neighbors(con, "k") == fetch_neighbors(con)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DELETE FROM i WHERE cell = 2", "damaged"),
        ("DELETE FROM i", "no cells"),
        ("INSERT INTO i FROM i", "stacked"),
        ("INSERT INTO i FROM subspace_index('q')", "stacked"),
        ("UPDATE i SET n = n + 1", "damaged"),
        ("UPDATE i SET cell = NULL WHERE cell = 1", "damaged"),
        ("UPDATE i SET ids = list_reverse(ids) WHERE cell = 1", "damaged"),
        ("UPDATE i SET ids = ids[2:]", "damaged"),
        ("UPDATE i SET ids = NULL", "damaged"),
        ("UPDATE i SET ranks = [0 FOR r IN ranks]", "damaged"),
        ("UPDATE i SET vectors = [vectors[1][9:] || vectors[1][:8]] WHERE cell = 1", "damaged"),
        ("UPDATE i SET vectors = [vectors[1][2:]]", "damaged"),
        ("UPDATE i SET vectors = [NULL]", "damaged"),
        ("UPDATE i SET vectors = []", "damaged"),
        ("CREATE OR REPLACE TABLE i AS SELECT * REPLACE (list_reverse(ids) AS ids) FROM i", "damaged"),
        ("ALTER TABLE i ALTER ranks TYPE VARCHAR", "damaged"),
        ("ALTER TABLE i DROP COLUMN vectors", "damaged"),
        ("ALTER TABLE i DROP COLUMN first_id", "damaged"),
        ("UPDATE i SET model = replace(model, 'euclidean', 'manhattan')", "damaged"),
        ("""UPDATE i SET model = json_merge_patch(model, '{"format": 99}')""", "format 99"),
        ("CREATE OR REPLACE TABLE i AS FROM mafia_fit('t')", "subspace_index"),
        ("CREATE OR REPLACE TABLE i AS FROM t", "subspace_index"),
    ],
)
def test_corrupt_index_is_rejected(con, is_cached, statement, cause):
    if is_cached:
        fetch_neighbors(con)
    con.execute(statement)
    assert_query_fails(con, SEARCH_SQL.format("i"), "subspace_search: ", cause)


def test_corruption_with_unchanged_fingerprint_does_not_affect_cached_results(con):
    expected = fetch_neighbors(con)
    con.execute("ALTER TABLE i ALTER ids TYPE VARCHAR[] USING list_reverse(ids)")
    assert fetch_neighbors(con) == expected
    loading._index_cache.clear()
    assert_query_fails(con, SEARCH_SQL.format("i"), "damaged")


@pytest.mark.parametrize("column", ["ids", "ranks", "vectors"])
def test_uncommitted_edit_invalidates_the_cache(con, column):
    """The edit that keeps the index valid and the one that damages it give their rows the same row ids."""
    expected = fetch_neighbors(con)
    con.execute(f"BEGIN; UPDATE i SET {column} = {column}[:]")
    assert fetch_neighbors(con) == expected
    con.execute(f"ROLLBACK; BEGIN; UPDATE i SET {column} = {column}[2:]")
    with pytest.raises(duckdb.InvalidInputException, match="damaged"):
        fetch_neighbors(con)
    con.execute("ROLLBACK")
    assert fetch_neighbors(con) == expected


def test_damaged_cte_that_hides_a_cached_table_is_rejected(con):
    fetch_neighbors(con)
    damaged = "WITH i AS (SELECT * REPLACE (list_reverse(ids) AS ids) FROM main.i)"
    assert_query_fails(con, f"{damaged} {SEARCH_SQL.format('i')}", "damaged")


@pytest.mark.parametrize("name", ["order", "a b", "i) UNION ALL (FROM i", "it's", 'a"b', "a.b", "größe", "1"])
def test_index_name_stays_text(con, name):
    quoted = '"' + name.replace('"', '""') + '"'
    con.execute(f"CREATE TEMP TABLE {quoted} AS FROM i")
    for argument in [quoted] if {*name} & {*'."'} else [quoted, name]:
        assert fetch_neighbors(con, argument.replace("'", "''")) == fetch_neighbors(con)


def test_stored_index_is_read_once(con, index_reads):
    con.execute('CREATE SCHEMA s; CREATE TABLE s."My index" AS FROM i')
    assert (
        fetch_neighbors(con)
        == fetch_neighbors(con)
        == fetch_neighbors(con, 's."My index"')
        == fetch_neighbors(con, 's."My index"')
    )
    assert len(index_reads) == 2


def test_least_recently_used_index_is_evicted(con, index_reads, monkeypatch):
    monkeypatch.setattr(loading, "MAX_CACHED_BYTES", 1)
    con.execute("CREATE TABLE k AS FROM i")
    for name in "iikki":
        fetch_neighbors(con, name)
    assert len(index_reads) == 3


@pytest.mark.parametrize(
    "replacement",
    [
        "CREATE OR REPLACE TABLE i AS FROM other",
        "DELETE FROM i; INSERT INTO i FROM other",
        "UPDATE i SET ids = other.ids, model = other.model FROM other WHERE i.cell = other.cell",
        "DROP TABLE i; ALTER TABLE other RENAME TO i",
        "DROP TABLE i; CREATE VIEW i AS FROM other",
        "CREATE TEMP TABLE i AS FROM other",
    ],
)
def test_replacing_the_index_invalidates_the_cache(con, replacement):
    """The new index differs only in its ids."""
    con.execute("CREATE TABLE other AS WITH s AS (SELECT id + 5000 AS id, vec FROM t) FROM subspace_index('s')")
    con.execute(f"PREPARE search AS {SEARCH_SQL.format('i')}")
    old = fetch_rows(con, "EXECUTE search")
    new = [(row, rank, neighbor_id + 5000, distance) for row, rank, neighbor_id, distance in old]
    assert fetch_rows(con, f"WITH i AS (FROM other) {SEARCH_SQL.format('i')}") == new
    assert fetch_neighbors(con) == old
    con.execute(f"BEGIN; {replacement}")
    assert fetch_neighbors(con) == new
    assert fetch_neighbors(con.cursor()) == old
    con.execute("ROLLBACK")
    assert fetch_neighbors(con) == old
    con.execute(replacement)
    assert fetch_rows(con, "EXECUTE search") == fetch_neighbors(con) == new


def test_rewritten_file_is_read_again(con, tmp_path):
    for shift in (0, 1):
        con.execute(f"UPDATE t SET id = id + {shift}; COPY (FROM subspace_index('t')) TO '{tmp_path}/i.parquet'")
        assert fetch_neighbors(con, f"{tmp_path}/i.parquet")[0] == (0, 1, shift, 0)


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("FROM t UNION ALL FROM t WHERE id = 7", "", "duplicate id '7'"),
        ("SELECT nullif(id, 3) AS id, vec FROM t", "", "has a NULL"),
        ("FROM t LIMIT 0", "", "no rows"),
        ("SELECT id, NULL::FLOAT[] AS vec FROM t", "", "lacks a value"),
        ("SELECT id, vec[:2 + id % 2] AS vec FROM t", "", "of one length"),
        ("SELECT id, [1e200] AS vec FROM t", "", "too large"),
        ("SELECT 1 AS id, range(10001) AS vec", "", "limit is 10000"),
        ("SELECT vec FROM t", "", 'no column "id"'),
        ("FROM t", ", columns := ['typo']", 'no column "typo"'),
        ("FROM t", ", metric := 'hamming'", "'manhattan', 'cosine', 'dot'"),
        ("SELECT id, [0, 0] AS vec FROM t", ", metric := 'cosine'", "every vector is zero"),
        ("SELECT id, [1e-200, 0] AS vec FROM t", ", metric := 'cosine'", "too small"),
        ("FROM t", ", model := 'i'", "needs a subspace"),
    ],
)
def test_invalid_sources_are_rejected(con, source, arguments, cause):
    assert_query_fails(con, f"WITH bad AS ({source}) FROM subspace_index('bad' {arguments})", "subspace_index: ", cause)


def test_index_above_the_size_limit_is_rejected(con, monkeypatch):
    monkeypatch.setattr(source_rows, "MAX_VECTOR_BYTES", 2000 * 7 * 4)
    assert_query_fails(con, "FROM subspace_index('t')", "limit is 56,000")
    create_vector_table(con, "float32_points", generate_two_boxes(2000)[:, 1:8].astype(np.float32))
    assert fetch_value(con, "SELECT sum(n) FROM subspace_index('float32_points')") == 2000


@pytest.mark.parametrize(("metric", "row_count", "width"), [("euclidean", 100_000, 4), ("cosine", 20_000, 128)])
def test_build_fits_the_memory_that_its_error_names(metric, row_count, width):
    build_sql = f"SELECT sum(n) FROM subspace_index('t', metric := '{metric}')"
    with connect() as con:
        create_vector_table(con, "t", np.random.default_rng(0).normal(size=(row_count, width)))
        con.execute(f"WITH t AS (FROM main.t LIMIT 3000) {build_sql}")  # Compiles the kernels.
        con.execute(f"SET memory_limit = '{row_count * width * 8 + 25_000_000}B'")
        with pytest.raises(duckdb.InvalidInputException, match=r"subspace_index: .* needs \d+ MiB") as raised:
            fetch_value(con, build_sql)
        required_mebibytes = int(re.search(r"needs (\d+) MiB", str(raised.value))[1])
        con.execute(f"SET memory_limit = '{required_mebibytes + 1}MiB'")
        tracemalloc.start()
        try:
            assert fetch_value(con, build_sql) == row_count
            assert tracemalloc.get_traced_memory()[1] < required_mebibytes * 2**20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("metric", "width"), [("manhattan", 16), ("cosine", 128)])
def test_loaded_index_is_at_most_30_percent_larger_than_its_vectors(con, metric, width):
    points = np.random.default_rng(0).random((20_000, width), np.float32)
    create_vector_table(con, "t", points)
    con.execute("CREATE TABLE m AS FROM mafia_fit('t') LIMIT 0; CREATE OR REPLACE TABLE q AS FROM t LIMIT 1")
    con.execute(f"CREATE OR REPLACE TABLE i AS FROM subspace_index('t', model := 'm', metric := '{metric}')")
    fetch_neighbors(con)  # Compiles the kernels.
    loading._index_cache.clear()
    gc.collect()
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        fetch_neighbors(con)
        gc.collect()
        retained_bytes = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow_bytes
    finally:
        tracemalloc.stop()
    assert points.nbytes < retained_bytes < 1.3 * points.nbytes


def test_outliers_do_not_take_cells_of_their_own(con):
    random = np.random.default_rng(0)
    create_vector_table(con, "heavy", random.normal(size=(6000, 64)) * random.lognormal(0, 0.5, (6000, 1)))
    assert fetch_value(con, "SELECT median(n) FROM subspace_index('heavy', metric := 'dot')") > 32
