import pytest
from bs4 import BeautifulSoup

from duckclust import plot
from tests.support import create_demo_tables


@pytest.fixture
def con(con):
    create_demo_tables(con)
    return con


@pytest.fixture
def render_report(con, tmp_path):
    """Returns a function that writes a report, and returns its parsed page."""

    def render_report(source, model, **options):
        path = plot.report(con, source, model, tmp_path / "report.html", **options)
        return BeautifulSoup(path.read_text("utf-8"), "html.parser")

    return render_report
