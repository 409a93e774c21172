"""The report's figures equal those of plain SQL, for every kind of model and source."""

import re
import stat
from pathlib import Path

import duckdb
import matplotlib.pyplot as plt
import numpy as np
import pytest

from duckclust import plot
from duckclust.plot import sampling
from duckclust.plot.page.curves import build_chart
from tests.plot.pages import HOSTILE_TEXT, create_hostile_tables, get_text, read_image_texts, read_rows, read_sizes
from tests.support import ROOT, connect, fetch_rows, fetch_value

STORED_MODELS = [path for path in sorted(ROOT.glob("tests/stored/*/*.model.parquet")) if "index" not in path.name]
CATALOG_QUERY = """SELECT table_name FROM duckdb_tables() UNION ALL SELECT view_name FROM duckdb_views()
                   UNION ALL SELECT name || value FROM duckdb_settings() ORDER BY 1"""


@pytest.fixture
def con(con):
    con.execute("CREATE TABLE m AS FROM kmeans_fit('customers', ['age', 'spend'], 3)")
    return con


def count_labels(con, source, model):
    return dict(fetch_rows(con, "SELECT cluster, count(*) FROM cluster_predict(?, ?) GROUP BY 1", [source, model]))


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")
def test_stored_model_gets_a_complete_page(con, render_report, path):
    page = render_report(path.with_name(path.name.replace(".model.", ".source.")), path)
    labeling_query = page.select_one("#sql code").get_text().removesuffix(";")
    expected = dict(fetch_rows(con, f"SELECT cluster, count(*) FROM ({labeling_query}) GROUP BY 1"))
    assert {cluster: size for cluster, size in read_sizes(page).items() if size} == expected
    assert len(page.select("article")) == len(expected.keys() - {None})
    assert all(card.select(".profile tbody tr, .chart path") for card in page.select("article"))
    assert not any(re.fullmatch(r"Cluster \d+", row[1]) for row in read_rows(page, "#sizes tbody tr") if row[-1] != "0")
    assert bool(page.select("#unassigned tbody tr")) == (None in expected)
    assert all(image["alt"] and read_image_texts(image) for image in page.select("img"))
    assert all(page.select(link["href"]) for link in page.select("a"))
    assert not {"None", "nan", "nan%"} & set(get_text(page.body).split())


def test_profiles_and_rows_match_sql(con, render_report):
    con.execute(
        """CREATE TABLE t AS SELECT id, age, if(id % 50 = 0, NULL, spend) AS spend, 'EUR' AS currency,
                  ['a', 'b', 'c'][1 + if(id % 7 = 0, 0, id % 3)] AS plan, DATE '2026-01-01' + age AS joined
           FROM customers;
           CREATE TABLE segments AS FROM mixture_fit('t', k := 3);
           CREATE TABLE labeled AS FROM cluster_predict('t', 'segments')"""
    )
    page = render_report("t", "segments")
    for cluster in (1, 2, 3):
        card = page.select_one(f"#cluster-{cluster}")
        profile = {name: values for name, _, *values in read_rows(card, ".profile tbody tr")}
        [(plan, member_ids)] = fetch_rows(
            con,
            f"""SELECT mode(plan), min_by(id::VARCHAR, (spend IS NULL, cluster_distance, id), 3)
                FROM labeled WHERE cluster = {cluster}""",
        )
        for index, condition in enumerate([f"cluster = {cluster}", "true"]):
            query = f"SELECT median(spend), avg((plan = '{plan}')::INTEGER) FROM labeled WHERE {condition}"
            [(median, share)] = fetch_rows(con, query)
            assert float(profile["spend"][index].replace(",", "")) == pytest.approx(median, abs=0.5)
            assert profile[f"plan: {plan}"][index] == f"{share:.0%}"
        assert read_rows(card, ".transposed tr")[0] == ["id", *member_ids]
    expected_keys = fetch_value(con, "SELECT max_by('id ' || id, cluster_distance, 10) FROM labeled")
    assert list(map(get_text, page.select("#unusual p > b"))) == expected_keys
    assert ["currency", "excluded", "constant"] in read_rows(page, "#columns tbody tr")


def test_explanations_are_those_of_the_sql_functions(con, render_report):
    con.execute("UPDATE customers SET spend = 2500 WHERE id = 7")
    page = render_report("customers", "m")
    descriptions = fetch_value(con, "SELECT list(description ORDER BY cluster) FROM m")
    assert [row[1] for row in read_rows(page, "#sizes tbody tr")] == descriptions
    rules = fetch_value(con, "SELECT list(description ORDER BY cluster) FROM cluster_rules('m')")
    assert list(map(get_text, page.select(".rule"))) == rules
    spends = [float(row[2].strip(" ▲▼").replace(",", "")) for row in read_rows(page, ".comparison tbody tr")]
    assert spends == pytest.approx(fetch_value(con, "SELECT list(center[2] ORDER BY cluster) FROM m"), abs=1)
    assert get_text(page.select_one("#unusual tbody p")).startswith("id 7: spend is 2,500.00 (typical: 1,4")
    expression = page.select_one("#expression").get_text()
    assert fetch_value(con, f"SELECT bool_and(cluster = {expression}) FROM cluster_predict('customers', 'm')")


def test_rules_of_an_updated_model_are_measured_on_the_source(con, render_report):
    con.execute("""CREATE TABLE fitted AS FROM fuzzy_fit('customers', ['age', 'spend'], 3);
                   CREATE TABLE updated AS FROM fuzzy_update('new_customers', 'fitted')""")
    for model, expected in [("fitted", "In the fitted data, this rule"), ("updated", "In this table, this rule")]:
        assert expected in get_text(render_report("customers", model).select_one("#cluster-1"))


def test_series_page_marks_a_planted_dropout(con, render_report):
    con.execute(
        """CREATE TABLE sensors AS FROM to_series('readings', 'sensor', 'ts', 'value');
           CREATE TABLE shapes AS FROM ushapelet_fit('sensors', 3);
           UPDATE sensors SET series = series[:60] || [0, 0, 0] || series[64:] WHERE sensor = 'sensor 7'"""
    )
    page = render_report("sensors", "shapes")
    figure = page.select_one("#unusual figure")
    assert figure.b.string == "sensor 7"
    start, width = (float(number) / 100 * 95 for number in re.findall(r"[\d.]+", figure.select_one(".span")["style"]))
    assert start - 0.5 <= 62 and start + width + 0.5 >= 60
    assert "1 hour apart" in get_text(page.select_one(".axis"))


def test_downsampled_curve_keeps_spikes_and_gaps():
    values = np.zeros(10_001)
    values[[2500, 7500]], values[4000:6000] = [9, -9], np.nan
    [path] = build_chart([values], [], 100).paths
    assert path.count("M") == 2 and path.count(",") <= 100
    assert {"250,0", "750,200"} <= set(path.split())


def test_sampled_source_keeps_exact_sizes_and_extremes(con, render_report, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 3000)
    con.execute(
        """CREATE TABLE large AS SELECT id + 1000 * copy AS id, age, spend FROM customers, range(60) _(copy)
           WHERE id % 3 = 0 OR copy = 0 UNION ALL VALUES (-1, 41, 9000), (-2, NULL, NULL)"""
    )
    page = render_report("large", "m")
    assert read_sizes(page) == count_labels(con, "large", "m")
    assert get_text(page.select_one("#unusual p > b")) == "id -1"
    assert read_rows(page, "#unassigned tbody tr") == [["-2", "missing", "missing"]]
    # The small clusters are oversampled, so only a weighted median is near the table's.
    overall_spend = read_rows(page, "#cluster-1 .profile tbody tr")[1][-1]
    assert float(overall_spend) == pytest.approx(fetch_value(con, "SELECT median(spend) FROM large"), abs=8)
    assert "estimates from a sample" in get_text(page.select_one("#profiles"))


def test_large_series_set_is_labeled_in_part(con, render_report, monkeypatch):
    for name, value in {"MAX_LABELED_POINTS": 50_000, "SAMPLED_POINTS": 27_500, "MIN_LABELED_SERIES": 10}.items():
        monkeypatch.setattr(sampling, name, value)
    con.execute("CREATE TABLE shapes AS FROM ushapelet_fit('trace', 2)")
    page = render_report("trace", "shapes")
    assert sum(read_sizes(page).values()) == 200
    assert read_sizes(page) == pytest.approx({1: 100, 2: 100}, abs=25)
    assert "Sizes are estimates" in get_text(page.select_one(".note"))


def test_cluster_numbers_with_gaps_and_an_empty_cluster(con, render_report):
    con.execute(
        """CREATE TABLE previous AS FROM kmeans_fit('customers', ['age', 'spend'], 12);
           CREATE TABLE aligned AS FROM cluster_align('customers', 'm', 'previous');
           CREATE VIEW part AS FROM customers WHERE age < 55"""
    )
    numbers = fetch_value(con, "SELECT list(cluster) FROM aligned")
    assert max(numbers) > 3
    assert read_sizes(render_report("part", "aligned")) == dict.fromkeys(numbers, 0) | count_labels(
        con, "part", "aligned"
    )


def test_one_cluster_is_explained(con, render_report):
    con.execute("CREATE VIEW young AS FROM customers WHERE id % 3 = 0; CREATE TABLE one AS FROM kmeans_fit('young')")
    page = render_report("young", "one")
    assert page.h1.string == "1 cluster in young"
    assert "no evidence of separate groups" in page.select_one(".note").string
    assert "Selected: k = 1" in read_image_texts(page.select_one("#k img"))


@pytest.mark.parametrize(
    ("fit", "source", "expected_text"),
    [
        ("clustream_fit('events', 'ts')", "events", "Cluster 3 goes from 0% to 3"),
        ("stream_fit('events', ['latency'], 3)", "events", "Cluster 3 goes from 0% to 3"),
        ("stream_fit('customers', ['age'], 3)", "customers", "by row number"),
        ("fuzzy_update('new_customers', 'first')", "customers", "center in age, by update"),
    ],
)
def test_stream_models_show_time(con, render_report, fit, source, expected_text):
    con.execute(f"CREATE TABLE s AS WITH first AS (FROM fuzzy_fit('customers', ['age', 'spend'], 3)) FROM {fit}")
    assert expected_text in render_report(source, "s").select_one("#time img")["alt"]


def test_users_text_stays_text(con, render_report):
    source, model = create_hostile_tables(con)
    with plt.rc_context({"text.usetex": True}):
        page = render_report(source, model, title=HOSTILE_TEXT)
    displayed_text = HOSTILE_TEXT.replace("\x01", " ")
    assert not page.select("script") and len(page.select("style")) == 1
    assert page.h1.string == displayed_text
    assert displayed_text in [name for name, *_ in read_rows(page, "#columns tr")]
    assert any("</style><script>" in text for text in read_image_texts(page.select_one("#map img")))
    assert all(element["src"].startswith("data:") for element in page.select("[src]"))
    assert len(fetch_rows(con, page.select_one("#sql code").get_text())) == 600


@pytest.mark.parametrize("method", ["df", "pl", "to_arrow_table", "distinct"])
def test_frames_and_relations_leave_nothing_behind(con, render_report, method):
    catalog = fetch_rows(con, CATALOG_QUERY)
    page = render_report(*(getattr(con.table(name), method)() for name in ("customers", "m")))
    assert read_sizes(page) == {1: 200, 2: 200, 3: 200}
    assert fetch_rows(con, CATALOG_QUERY) == catalog
    assert not plt.get_fignums()


def test_open_transaction_survives_functions_that_refuse_the_model(con, render_report):
    con.execute("BEGIN; CREATE TEMP TABLE regions AS FROM cactus_fit('orders')")
    assert read_sizes(render_report("orders", "regions")) == count_labels(con, "orders", "regions")
    con.execute("ROLLBACK")


def test_settings_and_labeled_source_change_nothing(tmp_path):
    pages = []
    with connect() as con:
        con.execute(
            """CREATE TABLE t AS SELECT i AS id, i % 2 * 50 + i / 9 AS "X", ['a', 'A'][1 + i % 2] AS "Kind"
               FROM range(90) _(i);
               CREATE TABLE m AS FROM mixture_fit('t', k := 2)"""
        )
        for statement in [
            "SELECT 1",
            """CREATE OR REPLACE TABLE t AS FROM cluster_predict('t', 'm');
               SET default_order = 'DESC'; SET default_collation = 'nocase'; SET integer_division = true;
               SET preserve_identifier_case = 'uppercase'; SET arrow_lossless_conversion = true;
               SET arrow_output_version = '1.5'; SET produce_arrow_string_view = true;
               SET arrow_output_list_view = true; SET enable_external_access = false; SET lock_configuration = true""",
        ]:
            con.execute(statement).fetchall()
            pages.append(plot.report(con, "t", "m", tmp_path / "report.html").read_text("utf-8"))
    assert pages[0] == pages[1]


@pytest.mark.parametrize(
    ("source", "model", "message"),
    [
        ("m", "customers", 'customers has no "model" column'),
        ("orders", "m", 'lacks the model\'s column "age", "spend"'),
        ("no_rows", "m", "no_rows has no rows"),
        ("customers", "damaged", "damaged"),
        ("absent", "m", "absent"),
    ],
)
def test_bad_input_keeps_the_previous_page(con, tmp_path, source, model, message):
    con.execute("CREATE VIEW no_rows AS FROM customers LIMIT 0; CREATE VIEW damaged AS FROM m LIMIT 2")
    (path := tmp_path / "report.html").write_text("previous")
    with pytest.raises((ValueError, duckdb.Error), match=message):
        plot.report(con, source, model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_output_keeps_its_mode_and_never_replaces_an_input(con, tmp_path):
    source, path = tmp_path / "customers.csv", tmp_path / "report.html"
    con.execute("COPY customers TO ?", [str(source)])
    with pytest.raises(ValueError, match="is the source"):
        plot.report(con, source, "m", source)
    path.touch(0o600)
    mode = stat.S_IMODE(path.stat().st_mode)
    assert "3 clusters in customers.csv" in Path(plot.report(con, source, "m", str(path))).read_text("utf-8")
    assert stat.S_IMODE(path.stat().st_mode) == mode
