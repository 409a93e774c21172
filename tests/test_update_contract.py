"""Every X_update counts each row exactly once, or raises an error that names the option that settles it."""

from typing import NamedTuple

import pytest

from tests.support import assert_query_fails, fetch_rows, fetch_value

FITS = {
    "stream": "stream_fit('batch', ['x'], k := 1)",
    "clustream": "clustream_fit('batch', 'day', ['x'])",
    "fuzzy": "fuzzy_fit('batch', ['x'], k := 1)",
}


class Model(NamedTuple):
    """The table `fitted`. Its rows have one day and five values of x, so only `id` tells them apart."""

    con: object
    family: str

    @property
    def parameter(self):
        return "late" if self.family == "clustream" else "repeats"

    def build_query(self, call, ids):
        return f"""CREATE OR REPLACE TABLE fitted AS
                   WITH batch AS (SELECT id, DATE '2026-01-01' AS day, (id % 5)::DOUBLE AS x FROM unnest({ids}) _(id))
                   FROM {call}"""

    def build_update_query(self, ids, policy="auto"):
        return self.build_query(f"{self.family}_update('batch', 'fitted', {self.parameter} := '{policy}')", ids)

    def fit(self, ids):
        self.con.execute(self.build_query(FITS[self.family], ids))

    def update(self, ids, policy="auto"):
        self.con.execute(self.build_update_query(ids, policy))
        return fetch_value(self.con, "SELECT sum(n) FROM fitted")


@pytest.fixture(params=FITS)
def model(con, request):
    return Model(con, request.param)


def test_every_update_function_is_covered(con):
    """An index identifies rows by id and counts none, so tests/subspace has the contract of its update."""
    names = fetch_rows(con, "SELECT DISTINCT name FROM duckclust_functions() WHERE ends_with(name, '_update')")
    assert {name.removesuffix("_update") for (name,) in names} == {*FITS, "subspace_index"}


def test_new_row_with_equal_features_is_counted(model):
    model.fit("[0]")
    assert [model.update("[5]"), model.update("[10]")] == [2, 3]


def test_retry_and_empty_batch_change_nothing(model):
    model.fit("range(100)")
    model.update("range(100, 200)")
    expected = fetch_rows(model.con, "FROM fitted ORDER BY ALL")
    for ids in ("range(100)", "range(199, 99, -1)", "range(0)"):
        model.update(ids)
        assert fetch_rows(model.con, "FROM fitted ORDER BY ALL") == expected


@pytest.mark.parametrize("ids", ["range(101)", "range(90, 101)", "[3, 100]"])
def test_overlap_is_rejected_or_skipped(model, ids):
    model.fit("range(100)")
    options = [f"{model.parameter} := '{policy}'" for policy in ("skip", "absorb")]
    assert_query_fails(model.con, model.build_update_query(ids), f"{model.family}_update: ", *options)
    assert model.update(ids, "skip") == 101


def test_absorb_counts_an_equal_batch(model):
    model.fit("range(100)")
    assert model.update("range(100)", "absorb") == 200


def test_rows_beyond_the_exact_record_are_never_counted_twice(model):
    model.fit("range(100000)")
    assert model.update("[100000]") == 100_001
    assert_query_fails(model.con, model.build_update_query("[7, 100001]"), f"{model.parameter} := 'absorb'")
    assert model.update("range(100002)", "skip") == 100_002
