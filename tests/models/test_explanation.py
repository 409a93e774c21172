"""cluster_explain names a planted deviation first."""

import numpy as np
import pyarrow as pa
import pytest

from tests.models.tables import create_customers
from tests.stored.test_stored import load_stored_tables
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

NUMBERS = ["x", "twin", "tight", "skewed", "noise"]
CATEGORIES = ["color", "shape"]
PLANTED_FITS = {
    **{name: (f"FROM {name}_fit('t', $columns, k := 3)", NUMBERS) for name in ("kmeans", "fuzzy", "stream")},
    "hdbscan": ("FROM hdbscan_fit('t', $columns)", NUMBERS),
    "horizon": (
        "WITH s AS (FROM clustream_fit('t', 'position', $columns)) FROM clustream_horizon('s', k := 3)",
        NUMBERS,
    ),
    "mixture": ("FROM mixture_fit('t', $columns, k := 3)", NUMBERS + CATEGORIES),
}


def create_rows(row_count, seed, planted_columns=(), missing_fraction=0.0):
    """`twin` follows `x`, with a correlation of 0.97 within a cluster. A planted number is off by 6 deviations."""
    random = np.random.default_rng(seed)
    truth, deviations = random.integers(0, 3, row_count), random.standard_normal((len(NUMBERS), row_count))
    deviations[1] = 0.97 * deviations[0] + 0.24 * deviations[1]
    planted = random.choice([*planted_columns] or [""], row_count)
    for values, name in zip(deviations, NUMBERS, strict=True):
        values[planted == name] = random.choice([-6, 6], (planted == name).sum())
    columns = {
        "x": 20 * truth + deviations[0],
        "twin": 1000 * (20 * (truth == 1) + deviations[1]),
        "tight": truth + deviations[2] / 200,
        "skewed": np.exp(5 + 2 * (truth == 2) + 0.3 * deviations[3]),
        "noise": deviations[4],
    }
    for name in CATEGORIES:
        wrong = np.where(random.random(row_count) < 0.5, (truth + 1) % 3, 9)
        columns[name] = np.char.add(name, np.where(planted == name, wrong, truth).astype(str))
    masks = {name: (random.random(row_count) < missing_fraction) & (planted != name) for name in columns}
    return {"planted": planted, **{name: pa.array(values, mask=masks[name]) for name, values in columns.items()}}


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize(("fit", "columns"), PLANTED_FITS.values(), ids=PLANTED_FITS)
def test_planted_deviation_is_the_first_reason(con, fit, columns, missing_fraction):
    create_table(con, "t", create_rows(1500, 0, (), missing_fraction) | {"position": np.arange(1500)})
    create_table(con, "probes", create_rows(1400, 1, columns, missing_fraction))
    con.execute(f"CREATE TABLE m AS {fit}", {"columns": columns})
    query = """SELECT planted, avg((reasons[1].column_name = planted)::INTEGER)
               FROM cluster_explain('probes', 'm') GROUP BY 1"""
    rates = dict(fetch_rows(con, query))
    assert min(rates.values()) >= 0.95, rates


@pytest.mark.parametrize("fit", ["categorical_fit('t', k := 3)", "rock_fit('t', k := 3)", "cactus_fit('t')"])
def test_planted_category_is_the_first_reason(con, fit):
    columns = ", ".join(f"i % 3 || '-' || i // {3 * 2**j} % 2 AS c{j}" for j in range(6))
    con.execute(f"""CREATE TABLE t AS SELECT {columns} FROM range(900) _(i); CREATE TABLE m AS FROM {fit};
        CREATE TABLE probes AS SELECT * REPLACE (if(c0 < '1', '1-0', 'unseen') AS c2, NULL::VARCHAR AS c4) FROM t""")
    query = (
        "SELECT bool_and(reasons[1].column_name = 'c2' AND reasons[1].value = c2) FROM cluster_explain('probes', 'm')"
    )
    assert fetch_value(con, query)


def test_row_outside_every_region_is_compared_with_the_nearest(con):
    create_table(con, "t", create_rows(3000, 0))
    con.execute("""CREATE TABLE m AS FROM subspace_fit('t', ['x', 'twin', 'tight']);
                   CREATE TABLE probes AS SELECT * REPLACE (x + 9 AS x) FROM t""")
    query = "SELECT count(cluster), avg((reasons[1].column_name = 'x')::INTEGER) FROM cluster_explain('probes', 'm')"
    assert fetch_rows(con, query) == [(0, pytest.approx(1, abs=0.05))]


def test_rare_item_is_the_first_reason_of_a_basket(con):
    con.execute("""CREATE TABLE t AS SELECT [i % 2 || 'a', i % 2 || 'b', i % 2 || 'c' || i % 3] AS items
                   FROM range(90) _(i);
                   CREATE TABLE m AS FROM rock_fit('t', k := 2, theta := 0.3);
                   CREATE TABLE probes AS SELECT items || ['new', NULL, 'new'] AS items FROM t UNION ALL SELECT NULL""")
    query = """SELECT DISTINCT reasons[1].value, len(reasons)
               FROM cluster_explain('probes', 'm') ORDER BY ALL"""
    assert fetch_rows(con, query) == [("new", 2), (None, None)]


def test_values_are_the_rows_own_and_top_only_truncates(con):
    create_customers(con, row_count=30_000)
    con.execute("""CREATE TABLE few AS FROM t LIMIT 600; CREATE TABLE m AS FROM mixture_fit('few', k := 3);
                   INSERT INTO t (id) VALUES (-1); UPDATE t SET plan = 'x''y' WHERE id = 0""")
    rows = fetch_rows(con, "SELECT age, signup, plan, reasons FROM cluster_explain('t', 'm', 9) WHERE id % 97 = 0")
    for age, signup, plan, reasons in rows:
        values = {reason["column_name"]: reason["value"] for reason in reasons}
        assert (float(values["age"]), values["signup"], values.get("plan", plan)) == (age, str(signup), plan)
        assert reasons == sorted(reasons, key=lambda reason: -reason["contribution"])
    first = fetch_rows(con, "SELECT reasons FROM cluster_explain('t', 'm', 1) WHERE id % 97 = 0")
    assert first == [(row[-1][:1],) for row in rows]
    assert (first[0][0][0]["value"], len(rows[0][-1])) == ("x'y", 4)
    assert fetch_value(con, "SELECT reasons FROM cluster_explain('t', 'm') WHERE id = -1") is None


def test_invalid_arguments_are_rejected(con):
    load_stored_tables(con, "format1/ushapelet")
    assert_query_fails(con, "FROM cluster_explain('source', 'model')", "ushapelet_anomalies")
    assert_query_fails(con, "FROM cluster_explain('source', 'model', 0)", "top must be at least 1")
    con.execute("DELETE FROM model")
    assert fetch_rows(con, "SELECT DISTINCT cluster, reasons FROM cluster_explain('source', 'model')") == [(None, None)]
    con.execute("ALTER TABLE source ADD COLUMN reasons TEXT")
    assert_query_fails(con, "FROM cluster_explain('source', 'model')", "RENAME (reasons")
