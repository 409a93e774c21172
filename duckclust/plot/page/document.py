"""Renders the report's template, and writes the page."""

from datetime import date
from functools import cache
from os import PathLike
from pathlib import Path

import jinja2
from duckdb import DuckDBPyConnection
from sqlglot import exp

import duckclust
from duckclust.output_file import replace_file
from duckclust.plot.common import get_cluster_color
from duckclust.plot.formatting import format_count, format_share, shorten_text
from duckclust.plot.page import figures
from duckclust.plot.page.sections import SectionBuilder
from duckclust.plot.queries import TableInput, fetch_records, is_named, load_model
from duckclust.plot.sampling import sample_source


def report(
    connection: DuckDBPyConnection,
    source: TableInput,
    model: TableInput,
    path: str | PathLike[str],
    title: str | None = None,
) -> Path:
    """Writes one self-contained HTML page about the clusters that `model` gives the rows of `source`."""
    _reject_input_path(connection, path := Path(path), source, model)
    with replace_file(path) as temporary_path:
        loaded = load_model(connection, model)
        sample = sample_source(connection, source, loaded)
        # On a cursor, a function that refuses the model cannot abort the caller's transaction.
        with connection.cursor() as cursor, figures.use_page_style():
            duckclust.register(cursor)
            sections = SectionBuilder(cursor, sample, loaded).build_variables()
        page = _load_template().render(
            **sections,
            title=title,
            source_name=Path(source).name if is_named(source) else None,
            source_literal=_format_literal(source, "source"),
            model_literal=_format_literal(model, "model"),
            today=date.today().isoformat(),
            version=duckclust.__version__,
        )
        temporary_path.write_text(page, "utf-8")
    return path


def _reject_input_path(connection: DuckDBPyConnection, path: Path, *tables: TableInput) -> None:
    databases = fetch_records(connection, "SELECT path FROM duckdb_databases() WHERE path IS NOT NULL")
    inputs = [*filter(is_named, tables), *(record["path"] for record in databases)]
    if path.exists() and path.resolve() in [Path(name).resolve() for name in inputs]:
        raise ValueError(f"{path} is the source, the model or a database; pass another output path")


def _format_literal(table: TableInput, default_name: str) -> str:
    return exp.Literal.string(str(table) if is_named(table) else default_name).sql("duckdb")


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "color": get_cluster_color,
        "counted": format_count,
        "percent": lambda fraction: f"{fraction:.1%}",
        "share": format_share,
        "shorten": shorten_text,
        "thousands": "{:,}".format,
    }
    return environment.get_template("report.html.jinja")
