"""The expression of a model whose clusters are unions of boxes."""

from collections.abc import Iterator, Sequence
from typing import Any

from duckclust.core import Array
from duckclust.models.export.duckdb_writer import DuckdbWriter, get_elements
from duckclust.models.export.features import are_all_finite, read_numbers
from duckclust.models.export.writer import MAX_DOUBLE, SqlWriter, format_case
from duckclust.subspace.boxes import Cluster


def build_box_expression(
    writer: SqlWriter, header: dict[str, Any], clusters: Sequence[Cluster], cluster_numbers: Array
) -> str:
    """`clusters` are in descending priority."""

    def label_numbers(numbers: list[str], is_complete: str) -> str:
        conditions = writer.collect(writer.join("OR", _format_boxes(writer, numbers, cluster)) for cluster in clusters)
        return format_case([(is_complete, format_case(zip(conditions, cluster_numbers.tolist(), strict=True)))])

    if isinstance(writer, DuckdbWriter) and header["is_list"]:
        width = header["width"]

        def label_list(name: str) -> str:
            is_complete = f"list_sum({writer.transform(name, 'isfinite({})::INTEGER'.format)}) = {width}"
            return label_numbers(get_elements(name, width), is_complete)

        return writer.bind_value(writer.cast_numbers(writer.quote_column(header["columns"][0]), width), label_list)
    return writer.bind_doubles(
        read_numbers(writer, header, header["columns"]),
        lambda numbers: label_numbers(numbers, are_all_finite(writer, numbers)),
    )


def _format_boxes(writer: SqlWriter, numbers: list[str], cluster: Cluster) -> Iterator[str]:
    for lows, highs in zip(cluster.low.tolist(), cluster.high.tolist(), strict=True):
        comparisons = [
            f"{numbers[dimension]} {operator} {writer.format_number(bound)}"
            for dimension, low, high in zip(cluster.dimensions.tolist(), lows, highs, strict=True)
            for operator, bound in [(">=", low), ("<", high)]
            if abs(bound) <= MAX_DOUBLE
        ]
        yield writer.join("AND", comparisons or ["1 = 1"])
