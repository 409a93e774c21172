"""`subspace_fit`, `mafia_fit` and `clique_fit`."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duckclust.subspace import grids
from duckclust.subspace.bitmaps import pack_bits
from duckclust.subspace.boxes import BoxSet
from duckclust.subspace.dense_units import find_maximal_units
from duckclust.subspace.jobs import fitting
from tests.subspace.datasets import create_column_table, create_vector_table, generate_boxes, generate_two_boxes
from tests.support import assert_query_fails, fetch_rows, fetch_value, get_data_path

parametrize_fits = pytest.mark.parametrize("fit", ["subspace_fit", "mafia_fit", "clique_fit"])


def fetch_subspaces(con, call):
    return sorted(positions for (positions,) in fetch_rows(con, f"SELECT positions FROM {call}"))


def check_predicates(con, call):
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
    clusters = fetch_rows(con, "SELECT cluster, n, predicate FROM m")
    assert clusters
    for cluster, n, predicate in clusters:
        assert fetch_value(con, f"SELECT count(*) FROM t WHERE {predicate}") == n
        aggregates = f"count(*) FILTER ({predicate}), count(*)"
        assert fetch_rows(con, f"SELECT {aggregates} FROM cluster_regions('t', 'm') WHERE {cluster} IN clusters") == [
            (n, n)
        ]


@given(st.integers(0, 10_000), st.integers(1, 5), st.integers(1, 150))
def test_maximal_units_equal_a_full_enumeration(seed, width, row_count):
    random = np.random.default_rng(seed)
    interval_indices = random.choice(3, (width, row_count), p=[0.6, 0.3, 0.1])
    dimensions = np.repeat(np.arange(width), 3)
    masks = interval_indices[dimensions] == np.tile(np.arange(3), width)[:, None]
    min_counts = random.integers(1, row_count // 3 + 2, len(masks))
    units = [
        [3 * j + interval for j, interval in enumerate(choice) if interval >= 0]
        for choice in itertools.product(range(-1, 3), repeat=width)
    ]
    dense = [set(unit) for unit in units if unit and masks[unit].all(0).sum() >= min_counts[unit].max()]
    expected = sorted(sorted(unit) for unit in dense if not any(unit < other for other in dense))
    actual = sorted(unit.tolist() for unit in find_maximal_units(pack_bits(masks), min_counts, dimensions, ""))
    assert actual == expected


@given(st.sets(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=50))
def test_boxes_cover_exactly_their_units(units):
    boxes = grids._cover_with_boxes(units)
    assert {unit for box in boxes for unit in itertools.product(*map(range, *box, strict=True))} == units


def test_clique_joins_units_by_faces_and_not_by_corners():
    l_shape, corner = [(0, 0), (1, 0), (1, 1)], [(2, 2)]
    columns = np.repeat(np.array(l_shape + corner, float), 10, axis=0).T.copy()
    membership = BoxSet(grids.find_clique_clusters(columns, 3, 0.25)).compute_membership(columns)
    assert membership.tolist() == [[True] * 30 + [False] * 10, [False] * 30 + [True] * 10]


@parametrize_fits
@pytest.mark.parametrize("shift", [0, 0.02, 0.035, 0.05])
def test_finds_boxes_aligned_and_unaligned_with_the_grid(con, fit, shift):
    create_vector_table(con, "t", generate_two_boxes(shift=shift))
    actual = fetch_rows(con, f"SELECT dimensions, n FROM {fit}('t') ORDER BY positions")
    assert [names for names, _ in actual] == [
        [f"vec[{j}]" for j in positions] for positions in ([2, 5, 8], [3, 5, 9, 10])
    ]
    if fit != "clique_fit" or shift in (0, 0.05):
        assert [n for _, n in actual] == pytest.approx([6000, 6000], rel=0.02)


@parametrize_fits
def test_fit_is_invariant_to_scale_offset_and_constant_columns(con, fit):
    create_column_table(con, "t", generate_boxes(2000, 4, (800, [1, 2], 0.41, 0.08)) * [60, 1e5, 0, 1] + [1e9, 0, 7, 0])
    [(dimensions, n, description)] = fetch_rows(con, f"SELECT dimensions, n, description FROM {fit}('t')")
    assert (dimensions, n) == (["x1", "x2"], pytest.approx(810, abs=20))
    assert description.startswith("x1 from 1,000,000,02")


@parametrize_fits
@pytest.mark.parametrize(("row_count", "width"), [(1, 3), (200, 4), (2000, 40), (20_000, 10)])
def test_uniform_rows_have_no_clusters(con, fit, row_count, width):
    create_vector_table(con, "t", generate_boxes(row_count, width))
    assert fetch_subspaces(con, f"{fit}('t')") == []


@parametrize_fits
def test_one_box_in_4_of_305_columns(con, fit):
    create_column_table(con, "t", generate_boxes(5000, 305, (1500, [7, 100, 201, 305], 0.41, 0.08)))
    assert fetch_rows(con, f"SELECT dimensions FROM {fit}('t')") == [(["x7", "x100", "x201", "x305"],)]


@parametrize_fits
def test_finds_40_dimensional_box_without_enumerating_projections(con, fit):
    create_vector_table(con, "t", generate_boxes(3000, 50, (1200, range(1, 41), 0.41, 0.08)))
    assert fetch_subspaces(con, f"{fit}('t')") == [list(range(1, 41))]


def test_subspace_fit_finds_small_clusters_and_truncates_by_score(con):
    create_vector_table(
        con, "t", generate_boxes(10_000, 12, (3000, [1, 2, 3], 0.2, 0.1), (150, [4, 6, 8, 9, 11], 0.6, 0.1))
    )
    assert fetch_subspaces(con, "subspace_fit('t')") == [[1, 2, 3], [4, 6, 8, 9, 11]]
    assert fetch_subspaces(con, "subspace_fit('t', max_clusters := 1)") == [[1, 2, 3]]


def test_subspace_fit_finds_no_cluster_in_skewed_independent_columns(con):
    create_vector_table(con, "t", np.random.default_rng(0).lognormal(size=(5000, 8)))
    assert fetch_subspaces(con, "subspace_fit('t')") == []


@pytest.mark.parametrize("name", ["D10", "D20", "D50", "N30", "S5500"])
def test_opensubspace_f1(con, name):
    path = get_data_path(f"vectors/opensubspace/{name}")
    con.execute(f"CREATE TABLE m AS FROM subspace_fit('{path}.parquet', ['vec'], max_clusters := 15)")
    regions = f"SELECT id, unnest(clusters) AS c FROM cluster_regions('{path}.parquet', 'm')"
    predicted = [set(ids) for (ids,) in fetch_rows(con, f"SELECT list(id) FROM ({regions}) GROUP BY c")]
    truth = [set(ids) for (ids,) in fetch_rows(con, f"SELECT ids FROM '{path}_true.parquet'")]
    scores = np.array([[2 * len(a & b) / (len(a) + len(b)) for b in predicted] for a in truth])
    assert min(scores.max(0).mean(), scores.max(1).mean()) >= 0.99


@parametrize_fits
@pytest.mark.parametrize(
    "columns",
    [
        """x2 AS "it's ""x"";--", x5 AS "NULL", x8 AS "é, x", x3, x9, 7 AS constant""",
        "x2::FLOAT AS a, x5::FLOAT AS b, (x8 * 100)::INTEGER AS c, x3::DECIMAL(4, 2) AS d, x2 < 0.5 AS flag",
        "x2 + 1e9 AS a, x5 * 1e-12 AS b, x8 * -1e12 AS c, (x3 * 1e18)::BIGINT AS d",
        "(1000 + x2 / 500)::FLOAT AS a, (1000 + x5 / 500)::FLOAT AS b",
        "[x2, x5, x8, x1]::FLOAT[4] AS vec",
        "x2, if(x4 < 0.1, NULL, x5) AS b, if(x6 < 0.1, 'nan'::DOUBLE, x1) AS c, if(x7 < 0.1, 'inf'::DOUBLE, x3) AS d",
        "if(x4 < 0.1, NULL, [x2, x5, if(x6 < 0.1, NULL, x1)]) AS vec",
    ],
)
def test_predicate_selects_exactly_n_rows(con, fit, columns):
    create_column_table(con, "p", generate_two_boxes(2000, 0.02))
    con.execute(f"CREATE TABLE t AS SELECT {columns} FROM p")
    check_predicates(con, f"{fit}('t')")


@parametrize_fits
def test_log_scale_returns_bounds_in_original_units(con, fit):
    create_column_table(con, "t", np.expm1(generate_two_boxes(4000) * 20))
    check_predicates(con, f"{fit}('t', scale := 'log')")
    assert fetch_subspaces(con, "m") == [[2, 5, 8], [3, 5, 9, 10]]


@pytest.mark.parametrize("fit", ["mafia_fit", "clique_fit"])
def test_sampled_grid_still_counts_every_row(con, fit, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_GRID_VALUES", 50_000)
    create_column_table(con, "t", generate_two_boxes())
    check_predicates(con, f"{fit}('t')")
    assert fetch_subspaces(con, "m") == [[2, 5, 8], [3, 5, 9, 10]]


def test_cluster_rules_returns_the_stored_predicates(con):
    create_column_table(con, "t", generate_two_boxes(2000))
    con.execute("CREATE TABLE m AS FROM subspace_fit('t')")
    assert fetch_rows(con, "FROM cluster_rules('m')") == fetch_rows(
        con, "SELECT cluster, predicate, description, 1, 1 FROM m"
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("subspace_fit('t', max_clusters := 0)", "at least 1"),
        ("subspace_fit('t', max_clusters := 501)", "at most 500"),
        ("mafia_fit('t', alpha := 0.5)", "alpha must be at least 1"),
        ("mafia_fit('t', beta := 1)", "beta must be below 1"),
        ("clique_fit('t', xi := 1)", "xi must be at least 2"),
        ("clique_fit('t', xi := 257)", "at most 256"),
        ("clique_fit('t', tau := 0)", "tau must be above 0"),
        ("clique_fit('t', tau := 0.001)", "raise tau"),
    ],
)
def test_invalid_arguments_are_rejected(con, call, cause):
    create_vector_table(con, "t", generate_boxes(3000, 30))
    assert_query_fails(con, f"FROM {call}", call.split("(")[0] + ": ", cause)


@parametrize_fits
def test_invalid_values_are_rejected(con, fit):
    for vectors, cause in {
        "[1, 2], [1, 2, 3]": "one length",
        "[1e200], [1]": "too large",
        "[1, NULL]": "lacks",
    }.items():
        assert_query_fails(con, f"WITH t AS (SELECT unnest([{vectors}]) AS vec) FROM {fit}('t')", f"{fit}: ", cause)


def test_typical_values_depend_on_column_types_and_not_on_names(con):
    con.execute("""CREATE TABLE flags AS SELECT i % 3 = 0 OR hash(i) % 5 = 0 AS max,
                       if(i % 3 = 0, 500 + hash(i, 1) % 40, hash(i, 2) % 1000) AS x,
                       if(i % 3 = 0, 200 + hash(i, 3) % 40, hash(i, 4) % 1000) AS y FROM range(3000) _(i);
                   CREATE TABLE flag_model AS FROM subspace_fit('flags', ['max', 'x', 'y'])""")
    [(center,)] = fetch_rows(con, "SELECT center FROM cluster_centers('flag_model') WHERE cluster = 1")
    assert center == pytest.approx([1, 520, 220], rel=0.02)


@pytest.mark.parametrize("fit", ["subspace_fit", "mafia_fit", "clique_fit"])
def test_integer_ranges_are_described_by_their_members(con, fit):
    con.execute(f"""CREATE TABLE counts AS SELECT if(i % 2 = 0, 0, 1 + hash(i) % 19)::DOUBLE AS visits,
                        if(i % 2 = 0, 7 + hash(i, 1) % 2, 9 + hash(i, 2) % 18) AS age FROM range(6000) _(i);
                    CREATE TABLE count_model AS FROM {fit}('counts', ['visits', 'age'])""")
    query = "SELECT description, center FROM count_model JOIN cluster_centers('count_model') USING (cluster, n)"
    expected = [("visits from 0 to 1, age from 7 to 8", [0.5, 7.5]), ("visits is 0, age from 7 to 8", [0, 7.5])]
    assert expected[fit != "clique_fit"] in fetch_rows(con, query)  # An interval of CLIQUE spans two integers.
