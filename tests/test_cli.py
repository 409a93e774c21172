import io
import json
import os
import re
import stat

import pyarrow.parquet as pq
import pytest

import duckclust
from duckclust.cli import main

CREATE_POINTS = "CREATE TABLE t AS SELECT i AS id, i % 2 * 10 AS x FROM range(5) _(i);"
SELECT_SIZES = "SELECT cluster, n FROM kmeans_fit('t', ['x'], 2)"


@pytest.fixture
def run_cli(capfd, monkeypatch, tmp_path):
    """Returns a function that runs the CLI, checks its exit status, and returns stdout, or stderr on failure."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, stdin=b"", status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        assert main(list(arguments)) == status
        stdout, stderr = capfd.readouterr()
        assert stderr.count("\n") == status
        return stderr if status else stdout

    return run_cli


def test_output_formats(run_cli):
    assert run_cli(CREATE_POINTS + SELECT_SIZES, "--format", "csv") == "cluster,n\n1,3\n2,2\n"
    assert json.loads(run_cli(CREATE_POINTS + SELECT_SIZES, "--format", "json")) == [
        {"cluster": 1, "n": 3},
        {"cluster": 2, "n": 2},
    ]
    assert run_cli(CREATE_POINTS + "SELECT 'first';" + SELECT_SIZES, "-o", "it's.PARQUET") == ""
    assert pq.read_table("it's.PARQUET").to_pydict() == {"cluster": [1, 2], "n": [3, 2]}
    output = run_cli(CREATE_POINTS + "SELECT 'first';" + SELECT_SIZES)
    assert output.count("┌") == 2
    assert "cluster" in output


def test_sql_from_file_and_stdin_with_database(run_cli, tmp_path):
    (tmp_path / "load.sql").write_bytes(f"\ufeff-- Größe\r\n{CREATE_POINTS}\r\n".encode())
    assert run_cli("-f", "load.sql", "--db", "shop.duckdb") == ""
    assert (
        run_cli("--db", "shop.duckdb", "--read-only", "--format", "tsv", stdin=SELECT_SIZES.encode())
        == "cluster\tn\n1\t3\n2\t2\n"
    )


def test_failure_prints_one_line_and_preserves_output_file(run_cli, tmp_path):
    (tmp_path / "out.csv").write_text("old")
    assert 'kmeans_fit: the source has no column "y"' in run_cli(
        CREATE_POINTS + "FROM kmeans_fit('t', ['y'])", "-o", "out.csv", status=1
    )
    assert "syntax error" in run_cli("SELEC 1 FROM", status=1)
    assert "sdist: the series" in run_cli("SELECT sdist([1], 'a')", status=1)
    assert "missing.sql" in run_cli("-f", "missing.sql", status=1)
    assert "UTF-8" in run_cli(stdin="SELECT 1".encode("utf-16"), status=1)
    assert "--format" in run_cli("SELECT 1", "-o", "out.xyz", status=1)
    assert "no rows" in run_cli(CREATE_POINTS, "-o", "out.csv", status=1)
    assert "is the database" in run_cli("SELECT 1", "--db", "out.csv", "-o", "out.csv", status=1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


def test_demo_prints_its_sql_and_preserves_existing_tables(run_cli):
    output = run_cli("demo", "--db", "demo.duckdb")
    assert "synthetic" in output
    assert "SELECT * FROM rls_ushapelets('trace')" in output
    assert "ringing rise" in output
    run_cli("CREATE TABLE orders AS SELECT 7 AS user_value", "--db", "user.duckdb")
    assert "already exists" in run_cli("demo", "--db", "user.duckdb", status=1)
    assert (
        run_cli("FROM orders; SHOW TABLES", "--db", "user.duckdb", "--format", "csv") == "user_value\n7\nname\norders\n"
    )


def test_functions_and_version(run_cli, capfd):
    assert "rls_ushapelets(source, series := NULL" in run_cli("functions")
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capfd.readouterr().out == f"duckclust {duckclust.__version__}\n"


CLEAN_CSV = "day,size,price\n2026-03-14,1,0.5\n2026-03-15,2,0.75\n2026-03-16,9,1.25\n"


@pytest.mark.parametrize(
    "csv_text",
    [
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace("\n", "\r\n"),
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.upper(),
        re.sub(r"2026-03-(\d+)", r"\1/03/2026", CLEAN_CSV),
        re.sub(r"2026-03-(\d+)", r"03/\1/2026", CLEAN_CSV),
    ],
)
def test_csv_dialects_give_the_same_result(run_cli, tmp_path, csv_text):
    (tmp_path / "clean.csv").write_text(CLEAN_CSV)
    (tmp_path / "variant.csv").write_bytes(csv_text.encode())
    query = "SELECT center FROM kmeans_fit('{0}.csv', k := 2); FROM to_series('{0}.csv', NULL, 'day', 'price')"
    assert run_cli(query.format("variant")) == run_cli(query.format("clean"))


@pytest.mark.parametrize(
    "call",
    ["kmeans_fit('t.csv')", "kmeans_fit('t.csv', ['price'])", "clustream_fit('t.csv', 'day')", "cactus_fit('t.csv')"],
)
def test_decimal_commas_raise_an_error_that_names_the_column(run_cli, tmp_path, call):
    (tmp_path / "t.csv").write_text(CLEAN_CSV.replace(",", ";").replace(".", ","))
    assert re.search('"price".*decimal_separator', run_cli(f"FROM {call}", status=1))


@pytest.mark.parametrize("ending", ["; -- comment", " /* a; */ ; /* b */ ;", ";; -- c;\nSELECT 2; -- d", " -- e;"])
@pytest.mark.parametrize(
    "query", ["SELECT 'größe; -- x' AS a", "PIVOT (SELECT 'größe; -- x' AS a) ON a USING count(*)"]
)
def test_comment_after_semicolon(run_cli, query, ending):
    assert "größe; -- x" in run_cli(query + ending)


def test_csv_output_with_uppercase_identifiers(run_cli):
    assert run_cli("SET preserve_identifier_case = 'uppercase'; SELECT 1 AS \"a\"", "--format", "csv") == "a\n1\n"


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_output_keeps_permissions_and_symlink(run_cli, tmp_path, mode):
    target = tmp_path / "target.csv"
    target.write_text("old")
    target.chmod(mode)
    os.utime(target, (0, 0))
    (tmp_path / "link.csv").symlink_to(target)
    run_cli("SELECT 1 AS a", "-o", "link.csv")
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("a\n1\n", mode)
    assert target.stat().st_mtime > 0
    assert (tmp_path / "link.csv").is_symlink()


def test_report_reads_a_database_without_changing_it(run_cli, tmp_path):
    run_cli(f"{CREATE_POINTS} CREATE TABLE m AS FROM kmeans_fit('t', ['x'], 2)", "--db", "shop.duckdb")
    content = (tmp_path / "shop.duckdb").read_bytes()
    assert run_cli("report", "--db", "shop.duckdb", "t", "m", "--title", "Q1 & Q2", "-o", "page.html") == ""
    assert "<h1>Q1 &amp; Q2</h1>" in (tmp_path / "page.html").read_text("utf-8")
    assert "database" in run_cli("--db", "shop.duckdb", "report", "t", "m", "-o", "shop.duckdb", status=1)
    assert "absent.duckdb" in run_cli("report", "t", "m", "--db", "absent.duckdb", "-o", "page.html", status=1)
    assert "SOURCE MODEL -o" in run_cli("report", "t", "m", status=1)
    assert "SOURCE MODEL -o" in run_cli("report", "t", "-o", "page.html", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "shop.duckdb"]
    assert (tmp_path / "shop.duckdb").read_bytes() == content
