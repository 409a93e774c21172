import pandas as pd
import polars as pl
import pytest

from tests.calls import CALLS, TABLE_PARAMETERS, build_call_sql, create_call_tables
from tests.support import fetch_rows, run_python

SHOPPERS = {"name": list("abcde"), "spend": [1.0, 2.0, 50.0, None, 3.0], "visits": [1, 2, 30, 4, 1]}
CLUSTER_QUERY = "FROM kmeans_cluster('shoppers', ['spend', 'visits'], k := 2)"


def test_pandas_source_and_model(con):
    shoppers = pd.DataFrame(SHOPPERS)
    labeled = con.sql(CLUSTER_QUERY).df()
    pd.testing.assert_frame_equal(labeled[shoppers.columns], shoppers, check_dtype=False)
    assert labeled["cluster"].fillna(0).tolist() == [1, 1, 2, 1, 1]
    model = con.sql("FROM kmeans_fit('shoppers', ['spend', 'visits'], k := 2)").df()  # noqa: F841
    pd.testing.assert_frame_equal(con.sql("FROM cluster_predict('shoppers', 'model')").df(), labeled)


def test_polars_eager_and_lazy_source(con):
    shoppers = pl.DataFrame(SHOPPERS)
    assert (
        con.sql(CLUSTER_QUERY)
        .pl()
        .drop("cluster_distance", "outlier_score")
        .equals(shoppers.with_columns(cluster=pl.Series([1, 1, 2, 1, 1])))
    )
    shoppers = shoppers.lazy().filter(pl.col("visits") < 5)
    assert con.sql(CLUSTER_QUERY).pl().height == 4


def test_every_table_argument_may_be_a_data_frame(con):
    create_call_tables(con)
    for name, arguments in CALLS.items():
        for parameter in TABLE_PARAMETERS.intersection(arguments):
            frame = con.table(arguments[parameter].strip("'")).to_arrow_table()  # noqa: F841
            actual = con.execute(build_call_sql(name, **{parameter: "'frame'"})).fetchall()
            assert len(actual) == len(fetch_rows(con, build_call_sql(name))), name


def test_jupysql_magic_runs_a_fit(tmp_path):
    pytest.importorskip("sql.magic")
    script = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "sql")
        shell.run_line_magic("config", "SqlMagic.feedback = 0")
        for number, database in enumerate([":memory:", sys.argv[1]]):
            shell.user_ns[f"con{number}"] = duckclust.connect(database)
            shell.run_line_magic("sql", f"con{number} --alias db{number}")
            shell.run_cell_magic("sql", "", "CREATE TABLE t AS SELECT i % 3 // 2 * 10 AS x FROM range(9) _(i)")
            print(shell.run_cell_magic("sql", "", "SELECT n FROM kmeans_fit('t', columns := ['x'], k := 2)").dict())
    """
    output = run_python(script, tmp_path / "notebook.duckdb", HOME=str(tmp_path), PLOOMBER_STATS_ENABLED="false")
    assert output.count("{'n': (6, 3)}") == 2, output
