"""CSV files as spreadsheets save them give the clean file's clusters, or an error that names the cause."""

import pytest

from tests.support import assert_query_fails, fetch_rows

NUMBERS = [["age", "income"]] + [[f"{20 + i % 2 * 30 + i % 7}", f"{1000 + i % 2 * 8000 + i * 7.25}"] for i in range(60)]
WORDS = [["plan", "region", "device"]] + [
    [["free", "team"][i % 2], ["north", "south", "east", "west"][i % 4], ["phone", "laptop"][i % 2]] for i in range(60)
]
parametrize_tables = pytest.mark.parametrize(("algorithm", "rows"), [("kmeans", NUMBERS), ("categorical", WORDS)])


def write_query(directory, algorithm, rows, separator=","):
    path = directory / "input.csv"
    path.write_text("".join(separator.join(row) + "\n" for row in rows), encoding="utf-8")
    return f"SELECT cluster FROM {algorithm}_cluster('{path.as_posix()}', k := 2)"


def assert_clusters_alternate(labels):
    assert {labels[0], labels[1]} == {(1,), (2,)}
    assert labels == labels[:2] * 30


@parametrize_tables
@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_separators_and_padding(con, tmp_path, algorithm, rows, separator):
    assert_clusters_alternate(fetch_rows(con, write_query(tmp_path, algorithm, rows, separator)))


@parametrize_tables
@pytest.mark.parametrize("last_line", ["header", "blank", "separators"])
def test_line_without_data_changes_no_cluster(con, tmp_path, algorithm, rows, last_line):
    line = {"header": rows[0], "blank": [], "separators": [""] * len(rows[0])}[last_line]
    assert_clusters_alternate(fetch_rows(con, write_query(tmp_path, algorithm, [*rows, line]))[:60])


def test_total_row_changes_no_cluster(con, tmp_path):
    total = ["Total", str(sum(float(income) for _, income in NUMBERS[1:]))]
    assert_clusters_alternate(fetch_rows(con, write_query(tmp_path, "kmeans", [*NUMBERS, total]))[:60])


@parametrize_tables
def test_title_line_is_reported(con, tmp_path, algorithm, rows):
    title = ["Report"] + [""] * (len(rows[0]) - 1)
    assert_query_fails(con, write_query(tmp_path, algorithm, [title, *rows]), f'"{rows[0][0]}"', "header", "skip")


def test_trailing_separator_is_reported_where_it_hides_the_header(con, tmp_path):
    assert_clusters_alternate(fetch_rows(con, write_query(tmp_path, "kmeans", [[*row, ""] for row in NUMBERS])))
    query = write_query(tmp_path, "categorical", [[*row, ""] for row in WORDS])
    assert_query_fails(con, query, '"plan"', "trailing separators", "header := true")


@parametrize_tables
def test_file_without_header_is_accepted(con, tmp_path, algorithm, rows):
    write_query(tmp_path, algorithm, rows[1:])
    source = f"WITH t AS (FROM read_csv('{(tmp_path / 'input.csv').as_posix()}', header := false))"
    assert_clusters_alternate(fetch_rows(con, f"{source} SELECT cluster FROM {algorithm}_cluster('t', k := 2)"))


@parametrize_tables
def test_line_of_spaces_is_reported(con, tmp_path, algorithm, rows):
    assert_query_fails(con, write_query(tmp_path, algorithm, [*rows[:3], ["  "], *rows[3:]]), "ragged line", "delim")


@pytest.mark.parametrize("algorithm", ["kmeans", "categorical"])
@pytest.mark.parametrize(
    ("format_number", "remedy"),
    [
        (lambda number: f"{number:.2f}".replace(".", ","), "decimal_separator"),
        (lambda number: f"{number:,.2f}", "thousands"),
        (lambda number: f"{number:,.2f}".replace(",", " "), "thousands"),
        (lambda number: f"${number}", "regexp_replace"),
        (lambda number: f"{number} €", "regexp_replace"),
        (lambda number: "".join(chr(0xFF10 + int(digit)) for digit in str(int(number))), "formatted numbers"),
    ],
)
def test_formatted_numbers_are_reported(con, tmp_path, algorithm, format_number, remedy):
    rows = [NUMBERS[0]] + [[age, format_number(float(income))] for age, income in NUMBERS[1:]]
    assert_query_fails(con, write_query(tmp_path, algorithm, rows, ";"), '"income"', remedy)
