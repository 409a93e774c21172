"""The expression of a model that assigns each row to its nearest center."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from duckclust.core import Array
from duckclust.core.assignment import CenterParameters
from duckclust.core.scaling import MAX_MAGNITUDE, Scale
from duckclust.models.export.duckdb_writer import DuckdbWriter, format_list, format_struct, get_fields
from duckclust.models.export.features import are_all_finite, read_numbers, scale_numbers
from duckclust.models.export.writer import MAX_DOUBLE, Body, SqlWriter, Vector, format_case

OVERFLOW_LIMIT = 1e155  # Its square overflows. Without `uses_incomplete_rows`, such a row gets no cluster.
SHRINK_FACTOR = 2.0**-20  # Keeps a sum of 10,000 such squares finite, and rounds nothing.
MAX_SQUARE_SUM = MAX_DOUBLE * SHRINK_FACTOR**2 * (1 - 1e-8)  # Leaves room for the tie factors.


def build_center_expression(
    writer: SqlWriter, header: dict[str, Any], scale: Scale, parameters: CenterParameters
) -> str:
    writer.require_parameter_count(parameters.centers.size)
    writer.require_magnitude(float(np.abs(parameters.centers).max()))
    is_cosine, limit = header.get("metric") == "cosine", MAX_MAGNITUDE
    if not parameters.uses_incomplete_rows:
        limit = OVERFLOW_LIMIT
    if isinstance(writer, DuckdbWriter) and header["is_list"]:
        return _label_duckdb_list(writer, header, scale, parameters)

    def label_numbers(numbers: list[str]) -> str:
        scaled = scale_numbers(writer, numbers, scale, limit)
        if isinstance(writer, DuckdbWriter):
            return writer.bind_value(format_list(scaled), lambda point: _select_by_lists(writer, point, parameters))
        return writer.bind(scaled, lambda values: _select_by_sums(writer, values, parameters))

    return writer.bind_doubles(
        read_numbers(writer, header, header["columns"]),
        lambda numbers: _bind_unit_vector(writer, numbers, label_numbers) if is_cosine else label_numbers(numbers),
    )


def _get_tie_factors(parameters: CenterParameters) -> Array:
    return 1 + parameters.tie_margin * np.arange(len(parameters.centers))


def _bind_unit_vector(writer: SqlWriter, numbers: Sequence[str], body: Body) -> str:
    """The counterpart of `to_unit_length`."""

    def divide_by_length(ratios: list[str]) -> str:
        length = writer.call("SQRT", writer.add(map(writer.square, ratios)))
        return writer.bind([length], lambda names: writer.bind((f"{ratio} / {names[0]}" for ratio in ratios), body))

    def divide_by_maximum(names: list[str]) -> str:
        return writer.bind((writer.divide_by_magnitude(number, *names) for number in numbers), divide_by_length)

    maximum = writer.reduce(lambda group: writer.call("GREATEST", *group), (f"ABS({number})" for number in numbers))
    return format_case([(are_all_finite(writer, numbers), writer.bind([maximum], divide_by_maximum))])


def _select_by_sums(writer: SqlWriter, values: list[str], parameters: CenterParameters) -> str:
    def compute_cost(vectors: list[Vector]) -> str:
        center, tie_factor = vectors
        squares = (writer.square(f"{value} - {center[index]}") for index, value in enumerate(values))
        if parameters.uses_incomplete_rows:
            squares = (f"COALESCE({square}, 0)" for square in squares)
        return f"{writer.add(squares)} * {tie_factor[0]}"

    if parameters.uses_incomplete_rows:
        has_cluster = writer.join("OR", (f"{value} IS NOT NULL" for value in values))
    else:
        square_sum = writer.add(writer.square(f"{value} * {writer.format_number(SHRINK_FACTOR)}") for value in values)
        has_cluster = f"{square_sum} < {writer.format_number(MAX_SQUARE_SUM)}"
    tables = [parameters.centers, _get_tie_factors(parameters)[:, None]]
    return format_case([(has_cluster, writer.select_cheapest(tables, compute_cost, _get_clusters(parameters)))])


def _get_clusters(parameters: CenterParameters) -> list[int]:
    return parameters.cluster_numbers[1:].tolist()


def _select_by_lists(writer: DuckdbWriter, point: str, parameters: CenterParameters) -> str:
    """Uses list_distance, which is five times as fast as a sum of squares. `point` has NULL for a missing value."""
    tie_factors = map(writer.format_number, np.sqrt(_get_tie_factors(parameters)).tolist())
    rows = zip(map(writer.format_numbers, parameters.centers), tie_factors, strict=True)
    is_complete = f"list_count({point}) = {parameters.centers.shape[1]}"

    def select(values: str) -> str:
        def compute_cost(row: str) -> str:
            center, tie_factor = get_fields(row, 2)
            distance = f"list_distance({values}, {center})"
            if parameters.uses_incomplete_rows:
                is_present = writer.transform(point, "{} IS NOT NULL".format)
                partial_distance = f"list_distance({values}, list_where({center}, {is_present}))"
                distance = f"if(len({values}) = len({point}), {distance}, {partial_distance})"
            return f"{distance} * {tie_factor}"

        costs = writer.transform(format_list(map(format_struct, rows)), compute_cost)
        return writer.select_list_min(costs, _get_clusters(parameters))

    has_cluster = f"list_count({point}) > 0"
    if not parameters.uses_incomplete_rows:
        has_cluster = f"{is_complete} AND isfinite(list_sum({writer.transform(point, writer.square)}))"
    # Even complete rows are filtered, because list_distance rejects a NULL in any row of its chunk.
    name = writer.create_name()
    return format_case(
        [(has_cluster, writer.bind_value(f"list_filter({point}, lambda {name}: {name} IS NOT NULL)", select))]
    )


def _label_duckdb_list(writer: DuckdbWriter, header: dict[str, Any], scale: Scale, parameters: CenterParameters) -> str:
    """Works on the whole list, so that an embedding's width adds nothing but constants to the expression."""
    point = writer.cast_numbers(writer.quote_column(header["columns"][0]), header["width"])
    if header.get("metric") == "cosine":
        point = _divide_list(writer, point, lambda name: f"list_max({writer.transform(name, 'abs({})'.format)})")
        point = _divide_list(writer, point, lambda name: f"sqrt(list_sum({writer.transform(name, writer.square)}))")
    if scale.log_units.any():  # All elements share one method.
        log_unit = float(scale.log_units[0])
        point = writer.transform(point, lambda value: writer.compress(value, log_unit, True))
    if scale.offset.any() or (scale.divisor != 1).any():
        triples = f"list_zip({point}, {writer.format_numbers(scale.offset)}, {writer.format_numbers(scale.divisor)})"
        point = writer.transform(triples, lambda triple: f"({triple}[1] - {triple}[2]) / {triple}[3]")
    return writer.bind_value(point, lambda name: _select_by_lists(writer, name, parameters))


def _divide_list(writer: DuckdbWriter, values: str, compute_divisor: Callable[[str], str]) -> str:
    def divide(name: str) -> str:
        return writer.bind_value(
            compute_divisor(name),
            lambda divisor: writer.transform(name, lambda value: writer.divide_by_magnitude(value, divisor)),
        )

    return writer.bind_value(values, divide)
