import json
import pickle

import cloudpickle
import numpy as np
import pytest

from duckclust.categorical import cactus_full_space
from duckclust.categorical.jobs import pair_summaries, value_counts
from duckclust.execution.protocol import ScanRequest
from duckclust.execution.runner import JobRunner
from tests.categorical.cases import FEATURES, make_category_table
from tests.categorical.synthetic_regions import PAPER_ARGUMENTS, REGION_CASES, a, b, make_paper_table
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path


def create_paper_table(con, name):
    table = make_paper_table(REGION_CASES[name][0], seed=0)
    create_table(con, "t", table.rows)
    return table


def fetch_header(con, call):
    return json.loads(fetch_value(con, f"SELECT any_value(model) FROM {call}"))


@pytest.mark.parametrize("name", REGION_CASES)
def test_paper_settings_find_generated_regions(con, name):
    table = create_paper_table(con, name)
    actual = fetch_rows(con, f"SELECT region, support, predicate FROM cactus_fit('t', {PAPER_ARGUMENTS})")
    assert {table.decode_region(region) for region, _, _ in actual} == set(REGION_CASES[name][1])
    assert all(fetch_value(con, f"SELECT count(*) FROM t WHERE {sql}") == support for _, support, sql in actual)


def fetch_stirr_groups(con, table, combine):
    """Returns the first column's positive and negative values whose weights exceed half the maximum magnitude."""
    name, mapping = next(iter(table.value_mappings.items()))
    weights = fetch_rows(
        con, f"SELECT value, weight FROM stirr('t', combine := '{combine}') WHERE basin = 2 AND attr = '{name}'"
    )
    threshold = max(abs(weight) for _, weight in weights) / 2
    return {frozenset(mapping[text] for text, weight in weights if sign * weight > threshold) for sign in (1, -1)}


@pytest.mark.parametrize("combine", ["sum", "sp"])
def test_stirr_separates_disjoint_regions(con, combine):
    assert fetch_stirr_groups(con, create_paper_table(con, "A"), combine) == {a, b}


def test_stirr_omits_values_shared_by_regions(con):
    assert fetch_stirr_groups(con, create_paper_table(con, "B"), "sum") == {
        frozenset(range(7)),
        frozenset(range(10, 17)),
    }


def test_stirr_cannot_separate_regions_with_equal_projections(con):
    table = create_paper_table(con, "C")
    assert len([group for group in fetch_stirr_groups(con, table, "sum") if group]) < len(REGION_CASES["C"][1])


@pytest.mark.parametrize("column_count", [2, 5, 95])
def test_inter_summary_equals_group_by_though_the_sample_misses_values(con, monkeypatch, column_count):
    monkeypatch.setattr(pair_summaries, "SAMPLE_SIZE", 200)
    codes = np.random.default_rng(0).zipf(1.8, (column_count, 2500)) % 60
    create_table(
        con, "t", {f"c{j:02}": [f"v{code}" if code != 2 else None for code in codes[j]] for j in range(column_count)}
    )
    first, last = "c00", f"c{column_count - 1:02}"
    uniform_count = f"SELECT count(*) / count(DISTINCT {first}) / count(DISTINCT {last}) FROM t"
    expected = f"""SELECT {first}, {last}, count(*) FROM t WHERE {first} || {last} IS NOT NULL
        GROUP BY ALL HAVING count(*) > 2 * ({uniform_count} WHERE concat(*COLUMNS(*)) <> '')"""
    actual = f"""SELECT value_a, value_b, support FROM cactus_inter('t', alpha := 2, expect := 'uniform')
        WHERE attr_a = '{first}' AND attr_b = '{last}'"""
    assert sorted(fetch_rows(con, actual)) == sorted(fetch_rows(con, expected)) != []


def test_intra_summary_is_the_self_join_of_the_inter_summary(con):
    create_table(con, "t", make_category_table().select(FEATURES))
    expected = """WITH s AS (FROM cactus_inter('t')),
        e(attr, value, via, other) AS (SELECT #1, #2, #3, #4 FROM s UNION ALL SELECT #3, #4, #1, #2 FROM s)
        SELECT attr, p.value, q.value, via, count(*) FROM e p JOIN e q USING (attr, via, other)
        WHERE p.value < q.value GROUP BY ALL"""
    assert sorted(fetch_rows(con, "FROM cactus_intra('t')")) == sorted(fetch_rows(con, expected)) != []


def test_defaults_find_a_subspace_and_cluster_regions_lists_it(con):
    codes = np.random.default_rng(0).integers(12, size=(5, 6000))
    codes[1:4, :1500] %= 2
    create_table(con, "t", {f"c{j}": column for j, column in enumerate(codes)})
    con.execute("CREATE TABLE m AS FROM cactus_fit('t')")
    assert fetch_value(con, "SELECT region FROM m") == {name: ["0", "1"] for name in ("c1", "c2", "c3")}
    assert fetch_value(
        con, "SELECT bool_and((clusters = [1]) = (greatest(c1, c2, c3) < 2)) FROM cluster_regions('t', 'm')"
    )


def test_header_reports_pooled_values(con, monkeypatch):
    monkeypatch.setattr(value_counts, "MAX_VALUES", 30)
    con.execute("CREATE TABLE t AS SELECT 'v' || if(i % 2, i % 400, 0) AS many, i % 2 AS odd FROM range(4000) _(i)")
    assert fetch_header(con, "cactus_fit('t')")["pooled_values"] == {"many": 171}


def test_header_reports_truncated_search(con, monkeypatch):
    monkeypatch.setattr(cactus_full_space, "MAX_CANDIDATES", 2)
    con.execute("CREATE TABLE t AS SELECT i % 12 AS x, i % 12 // 2 * 2 + i // 12 % 2 AS y FROM range(2400) _(i)")
    assert fetch_header(con, f"cactus_fit('t', {PAPER_ARGUMENTS})")["limits_met"] == ["candidates"]


@pytest.mark.parametrize("rare_value", ["0", "i"], ids=["all_sampled", "some_unsampled"])
@pytest.mark.parametrize("is_pickled", [False, True], ids=["cached", "pickled"])
def test_counts_are_exact_beyond_the_sample(con, monkeypatch, rare_value, is_pickled):
    """Dask workers receive the passes by pickle, and keep no rows."""
    monkeypatch.setattr(pair_summaries, "SAMPLE_SIZE", 500)
    con.execute(f"""CREATE TABLE t AS SELECT 'v' || i % 4 AS a, if(i % 997, i % 4, 4 * {rare_value}) AS b,
                    nullif(hash(i) % 15, 0) AS c, hash(i, 1) % 15 AS d FROM range(30000) _(i)""")
    resume = JobRunner.resume

    def resume_and_copy(runner, value):
        resume(runner, value)
        if is_pickled and (request := runner.request):
            runner.request = ScanRequest(lambda: pickle.loads(cloudpickle.dumps(request.create_reducer))())

    monkeypatch.setattr(JobRunner, "resume", resume_and_copy)
    regions = fetch_rows(con, "SELECT support, predicate FROM cactus_fit('t')")
    assert len(regions) == 4
    for support, predicate in regions:
        assert support == fetch_value(con, f"SELECT count(*) FROM t WHERE {predicate}")
    pairs = (
        "SELECT value_a, value_b, support FROM cactus_inter('t') WHERE (attr_a, attr_b) = ('a', 'b') AND support > 99"
    )
    expected = "SELECT a, b::VARCHAR, count(*) FROM t GROUP BY ALL HAVING count(*) > 99"
    assert sorted(fetch_rows(con, pairs)) == sorted(fetch_rows(con, expected))


def test_row_cache_changes_no_result(con, monkeypatch):
    """The frequent row causes a second sampling scan."""
    monkeypatch.setattr(pair_summaries, "SAMPLE_SIZE", 500)
    con.execute("""CREATE TABLE t AS SELECT i % 4 + hash(i) % 999 / 999 AS amount, i AS id, nullif(i % 4, 3) AS a,
                   'v' || if(i % 101, i % 4, i) AS b FROM (SELECT if(j < 300, 0, j) FROM range(40000) _(j)) _(i)""")
    cached = fetch_rows(con, "FROM cactus_fit('t')")
    monkeypatch.setattr(value_counts, "MAX_CACHE_BYTES", 200_000)
    assert len(cached) > 2
    assert fetch_rows(con, "FROM cactus_fit('t')") == cached


@pytest.mark.parametrize(("name", "purity"), [("votes", 0.9), ("mushroom", 0.9), ("adult", 0.7)])
def test_real_tables_have_regions_and_shuffled_ones_have_none(con, name, purity):
    con.execute(f"CREATE TABLE t AS FROM '{get_data_path(f'categorical/{name}.parquet')}'")
    columns = con.table("t").columns[1:-1]
    assert (
        fetch_value(con, f"SELECT purity(label, cluster) FROM cactus_cluster('t', {columns}) WHERE cluster > 0")
        >= purity
    )
    shuffled_columns = (f"(SELECT \"{column}\" FROM t ORDER BY md5(id || '{column}'))" for column in columns)
    assert (
        fetch_rows(
            con, f"WITH shuffled AS (FROM {' POSITIONAL JOIN '.join(shuffled_columns)}) FROM cactus_fit('shuffled')"
        )
        == []
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("cactus_fit('t', alpha := 0.5)", "alpha"),
        ("cactus_fit('t', expect := 'normal')", "'uniform'"),
        ("cactus_fit('t', kappa := 21)", "at most 20"),
        ("cactus_fit('t', max_clusters := 1001)", "at most 1000"),
        ("stirr('t', combine := 'sp', p := 2)", "odd"),
        ("stirr('t', basins := 101)", "at most 100"),
    ],
)
def test_invalid_arguments_are_rejected(con, call, cause):
    create_table(con, "t", make_category_table())
    assert_query_fails(con, f"FROM {call}", call.split("(")[0] + ": ", cause)
