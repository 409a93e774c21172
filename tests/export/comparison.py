"""Compares the expression of the table `model` with cluster_predict."""

from tests.support import fetch_rows, fetch_value


def fetch_expression(con, dialect):
    return fetch_value(con, "FROM cluster_sql('model', dialect := ?)", [dialect])


def predict_clusters(con, source):
    return [
        cluster
        for (cluster,) in fetch_rows(con, f"SELECT cluster FROM cluster_predict('{source}', 'model') ORDER BY id")
    ]


def assert_equals_prediction(con, databases, *sources, min_cluster_count=2):
    """Each of `sources` is a query with a unique `id`."""
    expressions = [fetch_expression(con, database.dialect) for database in databases]
    for source in sources or ["FROM source"]:
        con.execute(f"CREATE OR REPLACE TABLE compared AS {source}")
        table, expected = con.sql("FROM compared ORDER BY id").to_arrow_table(), predict_clusters(con, "compared")
        assert len(set(expected) - {None}) >= min_cluster_count, source
        for database, expression in zip(databases, expressions, strict=True):
            database.load_table(table)
            results = enumerate(zip(database.evaluate(expression), expected, strict=True))
            mismatches = [(table[index : index + 1].to_pylist(), a, b) for index, (a, b) in results if a != b]
            assert not mismatches, f"{database.dialect}: {mismatches[:5]} in {source}"


def fit_model(con, fit):
    con.execute(f"CREATE OR REPLACE TABLE model AS FROM {fit}")
