"""Each plot draws the values of its input tables."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.stats import zscore
from sklearn.metrics import silhouette_score

from duckclust import plot
from tests.plot.pages import HOSTILE_TEXT, quote_identifier
from tests.support import fetch_rows, fetch_value


@pytest.fixture
def con(con):
    yield con
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


def test_series_draws_each_prototype_with_the_matches_of_its_rule(con):
    con.execute("CREATE TABLE m AS FROM ushapelet_fit('trace', 4)")
    subplots = plot.series(con, "trace", "m", per_cluster=3).axes
    match_lengths = fetch_rows(
        con, "SELECT [len(test.shapelet) FOR test IN shapelets IF test.is_near] FROM m ORDER BY cluster"
    )
    for axes, (lengths,) in zip(subplots, match_lengths, strict=True):
        assert "(50 series)" in axes.get_title("left")
        assert [len(line.get_xdata()) for line in axes.lines] == [275] * 4 + lengths
    for axes, (center,) in zip(subplots, fetch_rows(con, "SELECT center FROM cluster_centers('m')"), strict=True):
        np.testing.assert_allclose(axes.lines[3].get_ydata(), zscore(center), atol=1e-5)


def test_shapelet_histogram_matches_near_and_far_counts(con):
    con.execute("CREATE TABLE s AS FROM rls_ushapelets('trace', r := 50, max_shapelets := 1)")
    [(shapelet, near, far)] = fetch_rows(con, "SELECT shapelet, n_near, n_far FROM s")
    shapelet_axes, histogram_axes = plot.shapelet(con, "trace", "s").axes
    assert shapelet_axes.lines[0].get_ydata().tolist() == shapelet
    assert [bars.datavalues.sum() for bars in histogram_axes.containers] == [near, far]
    with pytest.raises(ValueError, match="rank 2"):
        plot.shapelet(con, "trace", "s", rank=2)


def test_stream_shows_a_cluster_that_appears_later(con):
    con.execute(
        """CREATE TABLE s AS WITH e AS (SELECT ts, latency AS "$\\it's ""$", kilobytes FROM events)
           FROM clustream_fit('e', 'ts')"""
    )
    _, latency_axes, _ = plot.stream(con, "s", k=3).axes
    slow_latencies = latency_axes.patches[2].get_data().values
    assert np.isnan(slow_latencies[0])
    assert np.nanmean(slow_latencies) == pytest.approx(600, abs=10)
    with pytest.raises(ValueError, match="fuzzy model"):
        plot.trajectories(con, "s")


def test_trajectories_match_fuzzy_history(con):
    con.execute(
        """CREATE TABLE m AS WITH first AS (FROM fuzzy_fit('customers', ['age', 'spend'], 3))
           FROM fuzzy_update('new_customers', 'first')"""
    )
    spend_axes, _ = plot.trajectories(con, "m", ["Spend"]).axes
    assert spend_axes.lines[0].get_ydata().tolist() == fetch_value(
        con, "SELECT list(center[2] ORDER BY cycle) FROM fuzzy_history('m') WHERE cluster = 1"
    )


def test_boxes_match_planted_bounds(con):
    con.execute("CREATE TABLE m AS FROM subspace_fit('items', ['vec'])")
    corners = sorted(axes.patches[0].get_xy() for axes in plot.boxes(con, "items", "m").axes)
    np.testing.assert_allclose(corners, [[0.2, 0.2], [0.6, 0.6]], atol=0.02)


def test_profile_labels_name_planted_values(con):
    con.execute("CREATE TABLE labelled AS FROM cactus_cluster('orders', max_clusters := 2)")
    subplots = plot.profile(con, "labelled", ["channel", "payment"]).axes
    assert sorted(axes.get_yticklabels()[0].get_text() for axes in subplots) == [
        "channel is store: 100% (41%)",
        "payment is wallet: 100% (42%)",
    ]


def test_plots_ignore_default_order_and_non_ascii_case(con):
    con.execute(
        """SET default_order = 'DESC'; CREATE TABLE labelled AS FROM kmeans_cluster('customers', ['age', 'spend'], 3);
           CREATE TABLE m AS WITH renamed AS (SELECT age AS "ä", spend AS "Ä" FROM customers)
           FROM fuzzy_fit('renamed', k := 3)"""
    )
    titles = [axes.get_title("left") for axes in plot.profile(con, "labelled").axes]
    assert titles == [f"Cluster {cluster}: 200 rows" for cluster in (1, 2, 3)]
    age_axes, _ = plot.trajectories(con, "m", ["ä"]).axes
    assert age_axes.lines[0].get_ydata()[0] == fetch_value(con, "SELECT center[1] FROM m WHERE cluster = 1")


@pytest.mark.parametrize("name", ["model", "micro", "labelled", "selected", "it's a table"])
def test_plots_accept_any_table_name(con, name):
    table = quote_identifier(name)
    con.execute("CREATE TABLE few AS FROM trace LIMIT 12")
    con.execute(f"CREATE TABLE {table} AS FROM clustream_fit('new_events', 'ts', q := 5)")
    assert len(plot.stream(con, name, k=3).axes[0].patches) == 3
    con.execute(f"CREATE OR REPLACE TABLE {table} AS FROM ushapelet_fit('few', 2, r := 20)")
    assert len(plot.series(con, "few", name).axes) == 2
    con.execute(f"CREATE TABLE s AS FROM rls_ushapelets('few', r := 10); CREATE OR REPLACE TABLE {table} AS FROM few")
    assert sum(bars.datavalues.sum() for bars in plot.shapelet(con, name, "s").axes[1].containers) == 12


def test_scatter_draws_two_columns_in_their_units(con):
    con.execute(
        f"""CREATE TABLE t AS SELECT age AS {quote_identifier(HOSTILE_TEXT[:-2])}, spend, id % 5 AS noise
            FROM customers;
            CREATE TABLE m AS FROM kmeans_fit('t', k := 3)"""
    )
    [axes] = plot.scatter(con, "t", "m", ["SPEND", HOSTILE_TEXT[:-2]]).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("spend", HOSTILE_TEXT[:-2])
    for cluster, points in enumerate(axes.collections, 1):
        expected = fetch_rows(con, f"SELECT #2, #1 FROM cluster_predict('t', 'm') WHERE cluster = {cluster}")
        assert sorted(map(tuple, points.get_offsets().tolist())) == sorted(expected)
    with pytest.raises(ValueError, match='no column "height"'):
        plot.scatter(con, "t", "m", ["height"])


@pytest.mark.parametrize(
    ("source", "fit"),
    [("trace", "ushapelet_fit('trace', 4)"), ("vectors", "kmeans_fit('vectors', k := 5)")],
)
def test_scatter_projection_separates_planted_groups(con, source, fit):
    con.execute(
        f"""CREATE TABLE vectors AS
            SELECT [9 * (j = i % 5)::INTEGER + hash(i, j) % 100 / 50 FOR j IN range(30)] AS v FROM range(500) _(i);
            CREATE TABLE m AS FROM {fit}"""
    )
    groups = [points.get_offsets() for points in plot.scatter(con, source, "m").axes[0].collections]
    assert silhouette_score(np.vstack(groups), np.repeat(range(len(groups)), list(map(len, groups)))) > 0.7


def test_k_scores_marks_the_selected_k(con):
    con.execute("CREATE TABLE model AS FROM kmeans_fit('customers', ['age', 'spend'], max_k := 6)")
    scores, selected, _ = plot.k_scores(con, "model").axes[0].lines
    assert list(map(tuple, scores.get_xydata())) == fetch_rows(con, "SELECT k, score FROM cluster_k_scores('model')")
    assert list(selected.get_xdata()) == [3]
