"""Reads a model's explanations through the SQL functions, not all of which accept every model."""

from typing import Any, NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection, InvalidInputException

from duckclust.errors import format_error
from duckclust.plot.queries import LoadedModel, fetch_records
from duckclust.plot.sampling import LabeledRows, Sample

MAX_EXPRESSION_LENGTH = 200_000  # Characters; after escaping, up to a quarter of the page's 2 MB.
MIN_CONTRIBUTION = 0.15  # A reason with less of a row's deviation is usually an ordinary value.


class Explanations(NamedTuple):
    """By cluster number. A dictionary is empty if the model does not support its function."""

    descriptions: dict[int, str]
    rules: dict[int, dict[str, Any]]
    has_stored_rules: bool  # Otherwise they were learned and measured on the source.
    typical_values: dict[int, dict[str, str]]


def fetch_optional(cursor: DuckDBPyConnection, query: str, **parameters: Any) -> tuple[list[dict[str, Any]], str]:
    """Returns the rows of `query`, or none and the reason. An error would abort a transaction of `cursor`."""
    try:
        return fetch_records(cursor, query, **parameters), ""
    except InvalidInputException as error:
        return [], format_error(error)


def _has_estimated_rules(model: LoadedModel) -> bool:
    texts = model.table["statistics"].drop_null().to_pylist() if "statistics" in model.table.column_names else []
    return any('"is_estimate":true' in text for text in texts)


def read_explanations(cursor: DuckDBPyConnection, sample: Sample, model: LoadedModel) -> Explanations:
    rules: list[dict[str, Any]] = []
    if not _has_estimated_rules(model):
        rules, _ = fetch_optional(cursor, "FROM cluster_rules($model)", model=model.table)
    if not (has_stored_rules := bool(rules)):  # A format 1 model with centers has none.
        # Keeping a row in proportion to its weight makes the stratified sample uniform.
        is_kept = np.random.default_rng(0).random(len(sample.weights)) * sample.weights.max() < sample.weights
        source = sample.random.take(np.flatnonzero(is_kept)).to_table()
        rules, _ = fetch_optional(cursor, "FROM cluster_rules($model, $source)", model=model.table, source=source)
    centers, _ = fetch_optional(cursor, "SELECT cluster, features FROM cluster_centers($model)", model=model.table)
    has_descriptions = "description" in model.table.column_names
    described = model.table.select(["cluster", "description"]).to_pylist() if has_descriptions else rules
    # A series model's predicates are lists of numbers, and a single cluster's is true for every row.
    has_readable_rules = not model.is_series and len(model.table) > 1
    return Explanations(
        {record["cluster"]: record["description"] for record in described},
        {record["cluster"]: record for record in rules if record["predicate"] and has_readable_rules},
        has_stored_rules,
        {record["cluster"]: dict(record["features"]) for record in centers if record["features"]},
    )


def read_reasons(cursor: DuckDBPyConnection, rows: LabeledRows, model: LoadedModel) -> list[list[dict[str, Any]]]:
    """Returns the first of the `reasons` of cluster_explain for each of `rows`, and the others that matter."""
    query, source = "SELECT reasons FROM cluster_explain($source, $model)", rows.to_table()
    records, _ = fetch_optional(cursor, query, source=source, model=model.table)
    reason_lists = [record["reasons"] or [] for record in records] or [[]] * len(rows.clusters)
    return [
        reasons[:1] + [each for each in reasons[1:] if each["contribution"] >= MIN_CONTRIBUTION]
        for reasons in reason_lists
    ]


def read_expression(cursor: DuckDBPyConnection, model: LoadedModel) -> tuple[str, str]:
    """Returns the expression of cluster_sql, or "" and why the page lacks it."""
    records, reason = fetch_optional(cursor, "SELECT expression FROM cluster_sql($model)", model=model.table)
    expression = records[0]["expression"] if records else ""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        return "", f"as one SQL expression the model has {len(expression):,} characters; cluster_sql returns it"
    return expression, reason.partition("cluster_sql: ")[2]
