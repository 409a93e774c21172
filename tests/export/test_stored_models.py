import pytest

from tests.export.comparison import assert_equals_prediction
from tests.stored.test_stored import MODEL_NAMES, load_stored_tables
from tests.support import assert_query_fails, fetch_value

EXPORTABLE_NAMES = [name for name in MODEL_NAMES if not name.split("/")[1].startswith(("ushapelet", "hdbscan"))]


@pytest.mark.parametrize("name", EXPORTABLE_NAMES)
def test_expression_equals_prediction(con, databases, list_databases, name):
    load_stored_tables(con, name)
    if fetch_value(con, "SELECT bool_or(model LIKE '%\"is_list\":true%') FROM model"):
        assert_query_fails(con, "FROM cluster_sql('model', 'sqlite')", "cluster_sql", "sqlite", "list")
        databases = list_databases
    assert_equals_prediction(con, databases, min_cluster_count=1)


@pytest.mark.parametrize("name", ["format1/ushapelet", "format2/hdbscan"])
def test_model_without_expression_raises(con, name):
    load_stored_tables(con, name)
    assert_query_fails(con, "FROM cluster_sql('model')", "has no SQL expression", "cluster_predict")
