"""Models that match values, on unseen, missing and oddly spelled ones."""

import itertools

import numpy as np
import pytest

from tests.export.comparison import assert_equals_prediction, fetch_expression, fit_model
from tests.export.databases import Duckdb, quote_name
from tests.support import create_table

FITS = [
    "categorical_fit('fitted', {}, 3)",
    "mixture_fit('fitted', {}, 3)",
    "rock_fit('fitted', {}, 3)",
    "cactus_fit('fitted', {})",
]
ODD_NAMES = ['a "b" `c`', "select'; --", "é.{0}\\%s ?"]
ODD_VALUES = ["a", "A", "á", "a ", "", "it's", "\\", "\\'); --", "line\nbreak", "%s {0} ?", "😀", "NULL"]


def draw_groups(value_count, column_count, row_count=600):
    """Returns the value indices of three groups. Each prefers a third of the values."""
    generator = np.random.default_rng(4)
    groups = np.arange(row_count) % 3
    preferred = groups + 3 * generator.integers(value_count // 3, size=(column_count, row_count))
    return np.where(
        generator.random(preferred.shape) < 0.9, preferred, generator.integers(value_count, size=preferred.shape)
    )


def create_rows(con, name, names, columns):
    create_table(con, name, {"id": np.arange(len(columns[0])), **dict(zip(names, columns, strict=True))})


@pytest.mark.parametrize("fit", FITS)
def test_odd_names_and_values(con, databases, fit):
    create_rows(con, "fitted", ODD_NAMES, np.array(ODD_VALUES, object)[draw_groups(12, 3)].tolist())
    fit_model(con, fit.format("NULL"))
    combinations = list(
        itertools.product([*ODD_VALUES[:9], None, "unseen"], [*ODD_VALUES[5:], None], ["a", "A", "B", None])
    )
    create_rows(con, "source", ODD_NAMES, list(zip(*combinations, strict=True)))
    assert_equals_prediction(con, databases)


@pytest.mark.parametrize(
    "setting", ["default_collation = 'nocase.noaccent'", "integer_division = true", "ieee_floating_point_ops = false"]
)
def test_duckdb_settings_and_collations(con, setting):
    columns = np.array([*ODD_VALUES[:5], "a\0b"], object)[draw_groups(6, 2)].tolist()
    create_rows(con, "source", ["a", "b", "x"], [*columns, np.linspace(0, 1, 600) ** 9])
    fit_model(con, "mixture_fit('source', k := 3)")
    database = Duckdb()
    database.con.execute(f"SET {setting}")
    assert_equals_prediction(con, [database])
    expression = fetch_expression(con, "duckdb")
    expected = database.evaluate(expression)
    database.con.execute(f"ALTER TABLE source ALTER {quote_name('a')} TYPE VARCHAR COLLATE nocase")
    assert database.evaluate(expression) == expected


# How the fitted column spells the index i, and then the other spellings that the model accepts.
SPELLINGS = {
    "integer": [
        "i",
        "i::DOUBLE",
        "i::DECIMAL(9, 3)",
        "i::VARCHAR",
        "i::DOUBLE::VARCHAR",
        "i > 0",
        "if(i = 2, 'nan'::DOUBLE, i)",
    ],
    "float": ["(i / 10)::FLOAT", "i / 10", "(i / 10)::DECIMAL(38, 20)"],
    "small decimal": ["(i / 1e9)::DECIMAL(18, 12)", "i / 1e9", "(i / 1e9)::DECIMAL(18, 9)"],
    "long key": ["9007199254740992 + i"],
    "long decimal": ["9007199254740992 + i", "(9007199254740992 + i)::DECIMAL(30, 2)"],
    "code": ["'0' || i", "i"],
    "boolean": ["i % 3 = 0", "(i % 3 = 0)::INTEGER", "if(i % 3 = 0, 'True', 'f')", "(i % 3 = 0)::DECIMAL(4, 2)"],
    "date": ["DATE '2026-01-01' + i", "(DATE '2026-01-01' + i)::TIMESTAMP", "(DATE '2026-01-01' + i)::VARCHAR"],
    "timestamp": ["make_timestamp(1700000000000001 + i)", "make_timestamptz(1700000000000001 + i)"],
    "enum": ["chr(97 + i)::ENUM('a', 'b', 'c', 'd', 'e', 'f', 'g')", "chr(97 + i)"],
    "interval": ["to_days(15 * i)", "to_hours(360 * i)"],
    "time": ["TIME '10:00:00' + to_milliseconds(500 * i)"],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_values_in_compatible_types(con, databases, list_databases, kind):
    create_rows(con, "indices", ["i", "j", "k"], draw_groups(6, 3).astype(np.int32))
    spellings = SPELLINGS[kind]
    con.execute(f"CREATE TABLE fitted AS SELECT id, {spellings[0]} AS a, 'j' || j AS b, 'k' || k AS c FROM indices")
    fit_model(con, "categorical_fit('fitted', ['a', 'b', 'c'], 3)")
    sources = [
        f"""SELECT row_number() OVER () AS id, {spelling} AS a, b, NULL::VARCHAR AS c
            FROM unnest([0, 1, 2, 3, 4, 5, 6, NULL]) _(i), unnest(['j0', 'j1', 'unseen', NULL]) __(b)"""
        for spelling in spellings
    ]
    is_sqlite_type = kind not in ("float", "long decimal", "interval", "time")
    assert_equals_prediction(con, databases if is_sqlite_type else list_databases, *sources)


@pytest.mark.parametrize("fit", FITS)
def test_binned_columns_and_flags(con, databases, fit):
    a, b, c = draw_groups(3, 3)
    create_rows(con, "fitted", "abc", [a + np.random.default_rng(5).random(600) / 2, b.astype(str), 5 * (c == 0)])
    fit_model(con, fit.format("['a', 'b', 'c']"))
    numbers = [*np.round(np.arange(-0.1, 2.6, 0.05), 2).tolist(), None, np.nan, np.inf, -np.inf]
    combinations = itertools.product(numbers, ["0", "2", "7", None], [0.0, 5.0, 1.0, np.nan])
    create_rows(con, "source", "abc", list(zip(*combinations, strict=True)))
    assert_equals_prediction(con, databases)


@pytest.mark.parametrize("theta", ["NULL", "0", "1 / 3", "0.6"])
def test_rock_thresholds(con, databases, theta):
    """4 columns give similarities of exactly 1/3 and 0.6."""
    create_rows(con, "fitted", "abcd", np.array(list("uvwxyz"))[draw_groups(6, 4, 300)])
    fit_model(con, f"rock_fit('fitted', k := 3, theta := {theta})")
    combinations = itertools.product(["u", "v", "z", "unseen", None], repeat=4)
    create_rows(con, "source", "abcd", list(zip(*combinations, strict=True)))
    assert_equals_prediction(con, databases)


@pytest.mark.parametrize("items", [ODD_VALUES, [index / 2 for index in range(12)]])
def test_rock_baskets(con, list_databases, items):
    baskets = np.array(items, object)[draw_groups(12, 4, 200).T].tolist()
    create_rows(con, "fitted", ["items"], [baskets])
    fit_model(con, "rock_fit('fitted', ['items'], 3)")
    unseen = "unseen" if items is ODD_VALUES else np.nan
    others = [None, [], [None], *([*basket[:2], unseen, None, basket[0]] for basket in baskets[:50])]
    create_rows(con, "source", ["items"], [baskets[:50] + others])
    assert_equals_prediction(con, list_databases)


def test_symmetric_clusters_tie(con, databases):
    create_rows(con, "fitted", "abc", [list("xyz") * 50] * 3)
    create_rows(con, "source", "abc", list(zip(*itertools.product(["x", "y", "z", "w", None], repeat=3), strict=True)))
    for fit in [*FITS[:3], "mixture_fit('fitted', {}, 3, column_weights := {{'a': 0.3, 'b': 0.3, 'c': 0.3}})"]:
        fit_model(con, fit.format("['a', 'b', 'c']"))
        assert_equals_prediction(con, databases, min_cluster_count=3)


def test_500_columns(con, databases):
    create_rows(con, "source", [f"x{j}" for j in range(500)], np.array(list("xyz"))[draw_groups(3, 500, 60)])
    con.execute("CREATE TABLE fitted AS SELECT * EXCLUDE id FROM source")
    fit_model(con, "categorical_fit('fitted', k := 3)")
    assert_equals_prediction(con, databases)
