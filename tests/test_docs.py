"""The examples in the manual and in examples/ run, and print the output that is documented for them.

On a page, a `text` block directly after a `sql` or `python` block is that block's expected output. For a file in
examples/, it is in examples/output/. To document a new output, add an empty `text` block. To rewrite all outputs, run
this, and review the diff:

    DUCKCLUST_UPDATE_OUTPUTS=1 pytest tests/test_docs.py
"""

import os
import re
import runpy

import pytest

from docs.make_reference import render_reference
from duckclust.cli import main
from duckclust.execution.declarations import load_declarations
from tests.printed_output import format_relation, is_same_output
from tests.support import ROOT, create_demo_tables, fetch_value

UPDATE_OUTPUTS = os.environ.get("DUCKCLUST_UPDATE_OUTPUTS") == "1"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_FILES = sorted((ROOT / "examples").glob("*.*"))
_BLOCK_BODY = r"(?:(?!```).*\n)*"
EXAMPLE_BLOCK = re.compile(
    rf"^```(?P<language>sql|python)\n(?P<code>{_BLOCK_BODY})```(?:\n+```text\n(?P<output>{_BLOCK_BODY})```)?", re.M
)
# The structure that each example plants in its data, so that updating its output cannot accept a wrong result.
PLANTED_PATTERNS = {
    "sensors.py": [r"dropped out +│ +30 ", r"spiked +│ +30 ", "a spike of about", "a flat dip of about 10 hours"],
    "segments.sql": [r"\"department\" IN \('games', 'music'\)", r"│ +2000 │\n└"],
    "feed.py": [r"added +│ +120 │ +91\d", r"(retained.*\n.*){2}"],
    "monthly_segments.py": [r"4 │ +4 │ created", r"5 │ +\d │ eliminated │ +7\d"],
    "similar_items.sql": [
        r"(chair .* chair .*\n.*){3}(rug .* rug .*\n.*){3}",
        r"10000 │ \['features\[1\]'[^\n]*'features\[4\]'\]",
    ],
}


@pytest.fixture
def con(con, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_demo_tables(con)
    con.execute("COPY readings TO 'readings.csv'; COPY customers TO 'customers.csv'")
    (tmp_path / "Trace_TRAIN.tsv").write_text("1\t0.5\t0.7\t0.1\n")
    return con


def find_examples(page):
    return list(EXAMPLE_BLOCK.finditer(page.read_text("utf-8")))


def run_sql_block(con, code):
    """Runs every statement, and returns the results of the queries, separated by blank lines."""
    outputs = []
    for statement in con.extract_statements(code):
        if statement.type.name == "SELECT":
            result = con.sql(statement).to_arrow_table()
            assert len(result), f"the query returns no rows: {statement.query}"
            outputs.append(format_relation(con.from_arrow(result)))
        else:
            con.execute(statement).fetchall()
    return "\n".join(outputs)


def assert_same_output(actual, expected):
    assert is_same_output(actual, expected), f"expected:\n{expected}\nactual:\n{actual}\n{__doc__}"


def test_reference_is_current_and_has_every_function():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert page == render_reference(), "run docs/make_reference.py"
    for macro in load_declarations().public_macros:
        assert f"### {macro.name}\n" in page
        assert macro.description.endswith(".")
        assert f"{macro.name}(" in macro.example


def test_every_function_is_on_a_manual_page():
    manual = " ".join(page.read_text("utf-8") for page in PAGES if page.stem not in ("reference", "benchmarks"))
    assert [
        macro.name for macro in load_declarations().public_macros if (macro.fit_name or macro.name) not in manual
    ] == []


def is_runnable(example):
    """A Python block without an output may be a fragment, or need a Dask cluster."""
    return example["language"] == "sql" or example["output"] is not None


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_runnable, find_examples(page)))], ids=lambda page: page.name
)
def test_page_examples_print_documented_output(con, page, capsys):
    outputs = []
    for example in filter(is_runnable, find_examples(page)):
        if example["language"] == "sql":
            actual = run_sql_block(con, example["code"])
        else:
            exec(example["code"], {})
            actual = capsys.readouterr().out.rstrip() + "\n"
        if example["output"] is not None:
            outputs.append((example, actual))
    if UPDATE_OUTPUTS and outputs:
        text = page.read_text("utf-8")
        for example, actual in reversed(outputs):
            text = text[: example.start("output")] + actual + text[example.end("output") :]
        page.write_text(text, "utf-8")
    documented = [example["output"] for example in find_examples(page) if example["output"] is not None]
    for (_, actual), expected in zip(outputs, documented, strict=True):
        assert_same_output(actual, expected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_readme_script_writes_labels_report_and_sql(con, tmp_path):
    [example] = [example for example in find_examples(ROOT / "README.md") if example["language"] == "python"]
    exec(example["code"], variables := {})
    assert fetch_value(con, "SELECT rand_index(id % 3, cluster) FROM 'labelled.csv'") == 1
    assert "high spend" in (tmp_path / "report.html").read_text("utf-8")
    assert '"spend"' in variables["expression"]


@pytest.mark.parametrize("path", EXAMPLE_FILES, ids=lambda path: path.name)
def test_example_file_prints_documented_output(con, path, capsys):
    if path.suffix == ".sql":
        assert main(["-f", str(path)]) == 0
    else:
        runpy.run_path(str(path))
    actual = capsys.readouterr().out
    assert all(re.search(pattern, actual) for pattern in PLANTED_PATTERNS[path.name]), actual
    output_path = path.parent / "output" / f"{path.stem}.txt"
    if UPDATE_OUTPUTS:
        output_path.write_text(actual.rstrip() + "\n", "utf-8")
    assert_same_output(actual, output_path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("actual", "expected", "is_same"),
    [
        ("n  center\n2  [0.874, -1.0]", "┌──┐\n│ n │ center │\n│ 2 │ [0.875, -0.99] │\n", True),
        ("0.12345678", "0.12345699", True),
        ("0.874", "0.876", False),
        ("1.0", "0.9", False),
        ("0.5", "-0.5", False),
        ("1.5e-09", "2.5e-09", False),
        ("200", "201", False),
        ("created", "moved", False),
        ("1\n2", "1 2", False),
        ("1\n2", "1", False),
        ("1", "", False),
    ],
)
def test_output_comparison_tolerates_only_layout_and_rounding(actual, expected, is_same):
    assert is_same_output(actual, expected) == is_same
