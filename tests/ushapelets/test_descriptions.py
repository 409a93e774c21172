import re

import numpy as np
import pytest

from duckclust.core.ragged import Ragged
from duckclust.ushapelets.anomalies import AnomalyFinder
from duckclust.ushapelets.descriptions import describe_clusters
from duckclust.ushapelets.prototypes import select_prototype
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.time_axis import TimeAxis
from tests.stored.test_stored import load_stored_tables
from tests.support import create_table, fetch_rows, fetch_value
from tests.ushapelets import reference

HOURS = np.arange(48) / 2


def create_bump(center, deviation, times=HOURS):
    return np.exp(-((times - center) ** 2) / (2 * deviation**2))


def create_classes(con, generators, count=16, noise=0.05, **column_sql):
    """Creates `t` with `count` noisy series from each generator, which takes a random generator."""
    rng = np.random.default_rng(0)
    truth = np.arange(count * len(generators)) % len(generators)
    curves = [generators[label](rng) for label in truth]
    series = [curve + rng.normal(0, noise, len(curve)) for curve in curves]
    create_table(con, "generated", {"id": np.arange(len(truth)), "truth": truth, "series": series})
    added = "".join(f", {sql} AS {name}" for name, sql in column_sql.items())
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT *{added} FROM generated")


def fetch_descriptions(con, k, arguments="r := 200"):
    """Returns the description of each planted class's cluster."""
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM ushapelet_fit('t', {k}, {arguments})")
    query = (
        "SELECT mode(description) FROM cluster_predict('t', 'm') JOIN m USING (cluster) GROUP BY truth ORDER BY truth"
    )
    return [description for (description,) in fetch_rows(con, query)]


def assert_matches(descriptions, *patterns):
    for description, pattern in zip(descriptions, patterns, strict=True):
        assert re.fullmatch(pattern, description), description


DAILY_LOADS = [
    lambda rng: 0.3 + 2.0 * ((HOURS >= 8) & (HOURS < 18)),
    lambda rng: 0.3 + create_bump(7, 0.8) + 2 * create_bump(19, 0.8),
    lambda rng: 2 - 1.5 * create_bump(13, 2),
]
DAILY_PATTERNS = [
    r"a plateau of about 10 hours starting around 08:00 \(height 2\)",
    r"a peak of about [34](\.5)? hours around 07:00 \(.*\); a peak of about [34](\.5)? hours around 19:00 \(.*\)",
    r"a dip of about (8.5|9|9.5|10) hours around 13:00 \(depth 1\.[345]\)",
]


@pytest.mark.parametrize("arguments", ["r := 200", "series := 'series', method := 'random', r := 100"])
@pytest.mark.parametrize("start_type", ["DATE", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_daily_curves_are_described_in_local_time(con, start_type, arguments):
    con.execute("SET TimeZone = 'Asia/Kolkata'")
    start = f"(DATE '2026-01-01' + id::INTEGER)::{start_type}"
    create_classes(con, DAILY_LOADS, Start_Time=start, step="INTERVAL 30 MINUTE")
    assert_matches(fetch_descriptions(con, 3, arguments), *DAILY_PATTERNS)


@pytest.mark.parametrize(
    ("start", "step", "expected"),
    [
        ("'text'", "1", "20 points starting around point 17"),
        ("NULL::DATE", "INTERVAL 1 DAY", "20 points starting around point 17"),
        ("'infinity'::TIMESTAMP", "INTERVAL 1 DAY", "20 points starting around point 17"),
        ("0", "0", "20 points starting around point 17"),
        ("100", "0.5", "10 time units starting around time 108"),
        ("id * 1000", "2", "40 time units starting around 32 time units into the series"),
        ("DATE '1990-01-01'", "INTERVAL 1 MONTH", "20 months starting around 1991-05"),
        ("DATE '1900-01-01'", "INTERVAL 1 YEAR", "20 years starting around 1916"),
        ("DATE '2026-03-02' + 7 * id::INTEGER", "INTERVAL 210 MINUTE", "2.9 days starting around Wednesday 08:00"),
        ("TIMESTAMP '2026-01-01' + to_hours(7 * id)", "INTERVAL 1 MINUTE", "20 minutes starting around 16 minutes in"),
    ],
)
def test_times_use_the_clock_on_which_series_agree(con, start, step, expected):
    create_classes(con, DAILY_LOADS[:1], start_time=start, step=step)
    assert f"a plateau of about {expected}" in fetch_descriptions(con, 1)[0]


def test_events_at_random_times_are_described_beside_a_cycle(con):
    hours = np.arange(168)
    wave = np.sin(hours * np.pi / 12)
    generators = [
        lambda rng: wave,
        lambda rng: wave + 6 * (hours == rng.integers(10, 150)),
        lambda rng: wave - 4 * (np.abs(hours - rng.integers(10, 145)) <= 5),
    ]
    create_classes(con, generators, start_time="TIMESTAMP '2026-03-02'", step="INTERVAL 1 HOUR")
    con.execute("UPDATE t SET series = [if(i % 50 = id, NULL, x) FOR x, i IN series[:168 - id % 12]]")
    cycle = r"a smooth cycle of 1 day, highest around 06:00 \(range 2(\.1)?\)"
    assert_matches(
        fetch_descriptions(con, 3),
        cycle,
        cycle + r"; a spike of about 1 hour at varying times \(height (5.9|6|6.1)\)",
        cycle + r"; a flat dip of about 11 hours at varying times \(depth 4\)",
    )


@pytest.mark.parametrize(
    ("generator", "pattern"),
    [
        (lambda t: 3.0 * (t >= 60), r"a step up around point 61 \(by 3\)"),
        (lambda t: -t / 40, r"a falling trend over about 1[12]\d points .*"),
        (lambda t: (t >= 30) * np.exp((30 - t) / 20), r"a sudden rise then a slow decay .* around point 31 .*"),
        (lambda t: np.sin(t * np.pi / 5) * (abs(t - 55) < 15), r"an oscillation .* period of (9.\d|10) points .*"),
        (lambda t: 0.0 * t, "noise without a common shape"),
    ],
)
def test_shapes_are_named(con, generator, pattern):
    create_classes(con, [lambda rng: generator(np.arange(120))])
    assert_matches(fetch_descriptions(con, 1), pattern)


def test_clusters_with_the_same_events_are_contrasted(con):
    create_classes(con, [lambda rng: DAILY_LOADS[0](rng) + rng.normal(0, 0.3, 48), DAILY_LOADS[0]], noise=0.02)
    assert_matches(fetch_descriptions(con, 2), "a plateau .*; noisier than .*", "a plateau .*; smoother than .*")
    create_classes(con, [lambda rng: rng.normal(size=20)], count=60)
    assert fetch_value(con, "SELECT count(DISTINCT description) FROM ushapelet_fit('t', 12, r := 50)") == 12


def test_equal_series_at_different_times_are_described_alike_in_any_order(con):
    create_classes(con, DAILY_LOADS, noise=0, start_time="DATE '2026-01-01' + id::INTEGER", step="INTERVAL 1 DAY")
    expected = fetch_descriptions(con, 3)
    con.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY id DESC")
    assert fetch_descriptions(con, 3) == expected


def test_prototype_is_a_complete_member_of_typical_scale(con):
    create_table(con, "generated", reference.generate_sine_series())
    con.execute("""CREATE TABLE t AS SELECT id,
        [if(id % 3 = 0 AND i <= 20, NULL, 50 + x * if(id % 5 = 0, 1000, 1)) FOR x, i IN series] AS series
        FROM generated;
        CREATE TABLE m AS FROM ushapelet_fit('t', 3, r := 200)""")
    query = """SELECT c.cluster, p.cluster, id % 3 > 0 AND id % 5 > 0
        FROM cluster_centers('m') c JOIN cluster_predict('t', 'm') p ON center = series ORDER BY ALL"""
    assert fetch_rows(con, query) == [(1, 1, True), (2, 2, True), (3, 3, True)]


def test_channels_are_described_by_name_and_concatenated_in_centers(con):
    create_classes(con, DAILY_LOADS, other="[-x FOR x IN series[:40]]")
    descriptions = fetch_descriptions(con, 3, "series := ['series', 'other'], r := 200")
    assert re.fullmatch(r"series: a plateau .*\. other: a flat dip .*", descriptions[0])
    assert fetch_value(con, "SELECT count(*) FROM cluster_centers('m') JOIN t ON center = series || other") == 3


@pytest.mark.parametrize("name", ["ushapelet", "ushapelet_rls"])
def test_format1_centers_are_shapelets_of_their_cluster(con, name):
    load_stored_tables(con, f"format1/{name}")
    query = """SELECT avg(sdist(center, series)) FILTER (c.cluster = p.cluster) / avg(sdist(center, series))
        FROM cluster_centers('model') c, cluster_predict('source', 'model') p GROUP BY c.cluster"""
    ratios = [ratio for (ratio,) in fetch_rows(con, query)]
    assert len(ratios) == 4
    assert np.nanmedian(np.array(ratios, float)) < 0.8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(18))
def test_degenerate_series_are_summarized_without_errors(seed):
    rng = np.random.default_rng(seed)
    max_length, count = rng.choice([3, 5, 12, 90]), rng.choice([4, 7, 30])

    def generate_values():
        times = np.arange(max_length if seed % 2 else rng.integers(max_length + 1))
        shapes = [0 * times, times % 2, times % 3, times, times == 2, rng.normal(size=len(times))]
        values = shapes[seed % 6 if rng.random() < 0.8 else rng.integers(6)] * rng.choice([1, 1e-300, -1e300])
        return np.where(rng.random(len(times)) < rng.choice([0, 0, 0.3, 1]), rng.choice([np.nan, np.inf]), values)

    series = Ragged.from_rows([generate_values() for _ in range(count)])
    series_set, labels = SeriesSet([series]), np.arange(count) % 3
    axis = TimeAxis("calendar", rng.choice([0, -1e17, 1.7e15], count), np.full(count, rng.choice([1, 6e7, 3e12, 1e16])))
    assert len(set(describe_clusters({"": series}, labels, axis))) == 3
    assert labels[select_prototype(series_set, np.flatnonzero(labels == 1), rng.random(count))] == 1
    scores, starts, lengths, _ = AnomalyFinder(series_set).find_anomalies(
        SeriesSet([Ragged(-series.values, series.offsets)])
    )
    assert (np.isnan(scores) | ((scores >= 0) & (scores <= 1) & (starts + lengths <= series.lengths))).all()
