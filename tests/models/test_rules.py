"""The rules of models with centers, against the result of running their predicates."""

import pytest

from tests.kmeans.cases import create_list_blob_table
from tests.models.tables import create_customers
from tests.models.test_descriptions import FITS
from tests.stored.test_stored import load_stored_tables
from tests.support import assert_query_fails, create_table, fetch_rows


def assert_rules_match_predicates(con, arguments="'m'", tolerance=1e-9, min_score=0.9):
    rules = fetch_rows(con, f"FROM cluster_rules({arguments})")
    assert [rule[:1] for rule in rules] == fetch_rows(con, "SELECT cluster FROM m ORDER BY 1")
    for cluster, predicate, description, precision, recall in rules:
        [(hits, matches, size)] = fetch_rows(
            con,
            f"""SELECT count(*) FILTER ({predicate} AND cluster = {cluster}), count(*) FILTER ({predicate}),
                count(*) FILTER (cluster = {cluster}) FROM cluster_predict('t', 'm')""",
        )
        assert (precision, recall) == pytest.approx((hits / matches, hits / size), abs=tolerance), predicate
        assert min(precision, recall) >= min_score, description


@pytest.mark.parametrize("fit", FITS)
def test_stored_measures_match_the_predicates(con, fit):
    create_customers(con)
    con.execute(f"CREATE TABLE m AS {fit}")
    assert_rules_match_predicates(con, tolerance=0.04 if "horizon" in fit else 1e-9)
    assert_rules_match_predicates(con, "'m', source := 't'")


@pytest.mark.parametrize("algorithm", ["kmeans", "mixture"])
@pytest.mark.parametrize(
    "value",
    [
        "CASE id % 40 WHEN 0 THEN NULL WHEN 1 THEN 'nan' WHEN 2 THEN '-inf' WHEN 3 THEN 'inf' ELSE age END",
        "if(id % 40 = 0, 'NA', age::VARCHAR)",
        "age::DECIMAL(9, 1)",
        "(age / 9)::INTEGER",
        "1e12 + age",
        "age * 1e-30",
        "plan = 'plus'",
        "signup",
        "make_timestamptz(1775000000000000 + (age * 1e8)::BIGINT)",
        "make_timestamp(1775000000000000 + (age * 1e3)::BIGINT)",
    ],
)
def test_predicates_are_exact_for_each_column_type(con, algorithm, value):
    create_customers(con, "customers", 600)
    con.execute(f"""SET TimeZone = 'Asia/Tokyo';
        CREATE TABLE t AS SELECT {value} AS "a ""b", if(id % 3 = 0, spend, 700) AS other FROM customers;
        CREATE TABLE m AS FROM {algorithm}_fit('t', ['a "b', 'other'], k := 3)""")
    assert_rules_match_predicates(con, min_score=0.3)


def test_predicates_of_categories_keep_values_apart(con):
    con.execute("""CREATE TABLE t AS SELECT ['it''s', 'IT''S', 'c', NULL][1 + i % 3 + (i % 60 = 2)::INTEGER]
                       COLLATE NOCASE AS code, i % 3 + hash(i) % 20 / 9 AS x FROM range(600) _(i);
                   CREATE TABLE m AS FROM mixture_fit('t', k := 3)""")
    assert_rules_match_predicates(con)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_predicates_of_a_list_column(con, metric):
    create_table(con, "t", create_list_blob_table())
    con.execute(f"CREATE TABLE m AS FROM kmeans_fit('t', ['vec'], k := 3, metric := '{metric}')")
    assert_rules_match_predicates(con, min_score=0.8)


def test_format1_model_needs_a_source_and_a_region_model_takes_none(con):
    load_stored_tables(con, "format1/kmeans")
    con.execute("CREATE VIEW m AS FROM model; CREATE VIEW t AS FROM source")
    assert_query_fails(con, "FROM cluster_rules('m')", "format 1", "source :=")
    assert_rules_match_predicates(con, "'m', 't'")
    create_customers(con, "customers")
    query = "WITH boxes AS (FROM subspace_fit('customers')) FROM cluster_rules('boxes', 'customers')"
    assert_query_fails(con, query, "omit source")


def test_labels_need_no_summaries_and_edited_statistics_are_rejected(con):
    create_customers(con)
    con.execute(f"""CREATE TABLE m AS {FITS[0]}; UPDATE m SET description = 'renamed';
                    CREATE TABLE bare AS SELECT cluster, n, center, model FROM m""")
    assert fetch_rows(con, "FROM cluster_predict('t', 'bare')") == fetch_rows(con, "FROM cluster_predict('t', 'm')")
    assert fetch_rows(con, "SELECT DISTINCT len(reasons) FROM cluster_explain('t', 'bare')") == [(3,)]
    assert_rules_match_predicates(con)
    con.execute("UPDATE m SET statistics = replace(statistics, 'recall', 'other')")
    assert_query_fails(con, "FROM cluster_rules('m')", "damaged", "statistics")


@pytest.mark.parametrize("fit", FITS)
def test_only_measures_on_synthetic_rows_are_marked_and_rounded(con, fit):
    create_customers(con)
    con.execute(f"CREATE TABLE m AS {fit}")
    is_estimate = "horizon" in fit
    assert fetch_rows(con, "SELECT DISTINCT (statistics ->> 'is_estimate') IS NOT NULL FROM m") == [(is_estimate,)]
    if is_estimate:
        measures = fetch_rows(con, "SELECT unnest([rule_precision, rule_recall]) FROM cluster_rules('m')")
        assert all(value == round(value, 2) for (value,) in measures)


def test_integer_range_is_described_by_its_first_and_last_value(con):
    con.execute("""CREATE TABLE t AS SELECT i % 3 * 10 + [0, 1, 1, 2, 2, 2, 3, 3, 4, 5][1 + i // 3 % 10] AS visits
                   FROM range(600) _(i); CREATE TABLE m AS FROM kmeans_fit('t', ['visits'], 3, scale := 'none')""")
    [(predicate, description)] = fetch_rows(
        con, "SELECT predicate, description FROM cluster_rules('m') WHERE description LIKE '% from %'"
    )
    query = f"SELECT min(visits), max(visits) FROM range(40) _(visits) WHERE {predicate}"
    assert description == "visits from {} to {}".format(*fetch_rows(con, query)[0])
