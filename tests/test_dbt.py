"""The dbt plugin, and the project in examples/dbt."""

import os
import shutil
import subprocess
import sys

import duckdb
import pytest

from tests.support import OFFLINE, ROOT, connect, fetch_rows, fetch_value

pytest.importorskip("dbt.adapters.duckdb")

STORED_MACRO_COUNT = "SELECT count(*) FROM duckdb_functions() WHERE database_name = current_database()"


def create_plugin(config):
    from dbt.adapters.duckdb.plugins import BasePlugin

    return BasePlugin.create("duckclust.dbt", config=config)


def run_dbt(project, command, **variables):
    arguments = [sys.executable, "-m", "dbt.cli.main", command, "--no-version-check", "--vars", str(variables)]
    subprocess.run(arguments, cwd=project, env={**os.environ, "DO_NOT_TRACK": "1"}, check=True, timeout=200)


def test_example_project(tmp_path):
    """One test runs both jobs, because dbt takes seconds to start."""
    project = shutil.copytree(
        ROOT / "examples/dbt", tmp_path / "dbt", ignore=shutil.ignore_patterns("*.duckdb", "target")
    )
    expected_segments = {"students": 1, "families": 2, "retirees": 3}
    for days, month, cluster_count in [(7, 1, 2), (8, 3, 3), (8, 3, 3)]:
        run_dbt(project, "run", days=days, month=month)
        with connect(project / "requests.duckdb", read_only=True) as con:
            assert fetch_value(con, "SELECT sum(n) FROM clustream_micro('request_snapshots')") == days * 1440
            assert fetch_value(con, "SELECT count(*) FROM last_day") == cluster_count
        # In month 3, a fit alone would give the retirees number 1, and the students 4.
        with duckdb.connect(project / "requests.duckdb", read_only=True, config=OFFLINE) as con:
            assert fetch_value(con, "SELECT count(*) FROM duckdb_functions() WHERE function_name ^@ '_dc_'") == 0
            segments = fetch_rows(con, "SELECT DISTINCT segment_name, segment FROM customer_segments ORDER BY segment")
            assert segments == list(expected_segments.items())
            assert fetch_value(con, "SELECT count(*) FROM segment_models") == (3 if month == 1 else 7)
        expected_segments["executives"] = 4


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([True, "true", "True", " YES ", "on", 1, "1"], True),
        ([False, "false", "False", "no", 0, "0", "", None, "None"], False),
    ],
)
def test_persist_accepts_rendered_text(tmp_path, values, expected):
    plugins = [create_plugin({"persist": value, "memory_limit": "1GB"}) for value in values]
    assert [plugin.persist for plugin in plugins] == [expected] * len(values)
    with duckdb.connect(tmp_path / "shop.duckdb", config=OFFLINE) as con:
        plugins[1].configure_connection(con)
        assert (fetch_value(con, STORED_MACRO_COUNT) > 0) == expected


def test_invalid_persist_raises():
    with pytest.raises(Exception, match="persist must be true or false, not 'ture'"):
        create_plugin({"persist": "ture"})
