"""The operations that a model's expression is built from, in standard SQL. Subclasses adapt them to a database.

sqlglot quotes names and values, and translates function calls. Arithmetic is joined as text, because a syntax tree of
a large model takes seconds to build.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched, count
from typing import ClassVar, Literal

import numpy as np
from sqlglot import exp

from duckclust.core import Array, InputError
from duckclust.models.predicates import format_double

MAX_DOUBLE = sys.float_info.max
MAX_EXPRESSION_LENGTH = 16_000_000  # Characters. A database takes many seconds to parse more.
NUMBER_LENGTH = 20  # The typical characters of a double, to refuse a large model before any is written.
MAX_OPERANDS = 100  # Of one chain or call. SQLite limits an expression's depth to 1000, and before 3.48 a call to 127.

type TypeKind = Literal["number", "time", "interval"]
type Body = Callable[[list[str]], str]


class Vector:
    """Constants of one cluster, written as literals."""

    def __init__(self, writer: SqlWriter, values: Array) -> None:
        self.writer, self.values = writer, values

    def __getitem__(self, index: int) -> str:
        return self.writer.format_parameter(self.values[index])

    def look_up(self, position: str) -> str:
        """Returns the element at the one-based `position`, which is SQL."""
        return self.writer.look_up(self.values, position)

    def multiply(self, factors: Sequence[str]) -> str:
        """Returns the dot product with `factors`."""
        return self.writer.add(self.writer.multiply(self[index], factor) for index, factor in enumerate(factors))


class SqlWriter:
    """Writes plain CASE expressions, without subqueries or lambdas, so a value is repeated wherever it is used."""

    binary_collation: ClassVar[str | None] = None

    def __init__(self, dialect: str) -> None:
        self.dialect = dialect
        self._name_indices = count(1)

    def create_name(self) -> str:
        """Returns a new identifier. No model uses a column with this prefix."""
        return f"_dc_{next(self._name_indices)}"

    def create_error(self, cause: str, remedy: str = "use dialect := 'duckdb'") -> InputError:
        return InputError(f"this model has no exact expression in {self.dialect}: {cause}; {remedy}")

    def require_length(self, length: int) -> None:
        if length > MAX_EXPRESSION_LENGTH:
            raise InputError(
                f"the expression in {self.dialect} would exceed {MAX_EXPRESSION_LENGTH:,} characters; fit fewer "
                f"clusters or columns{'' if self.dialect == 'duckdb' else ", or use dialect := 'duckdb'"}"
            )

    def require_parameter_count(self, parameter_count: int) -> None:
        self.require_length(parameter_count * NUMBER_LENGTH)

    def collect(self, parts: Iterable[str]) -> list[str]:
        """Raises as soon as the parts are too long, so that an oversized expression is never built."""
        collected, length = [], 0
        for part in parts:
            collected.append(part)
            self.require_length(length := length + len(part))
        return collected

    # Literals

    def quote_column(self, name: str) -> str:
        return exp.column(name, quoted=True).sql(self.dialect)

    def quote_text(self, text: str) -> str:
        return exp.Literal.string(text).sql(self.dialect)

    def format_number(self, value: float) -> str:
        return f"({format_double(value)})" if value < 0 else format_double(abs(value))

    def format_parameter(self, value: float) -> str:
        """Formats a constant that is compared with scaled values, or multiplied by them."""
        return self.format_number(value)

    def format_null(self) -> str:
        return exp.cast(exp.null(), "INT").sql(self.dialect)

    # Source columns

    def cast_number(self, value: str) -> str:
        """Returns `value` as a double. Text that is no number gives NULL."""
        raise NotImplementedError

    def cast_text(self, value: str) -> str:
        raise NotImplementedError

    def read_microseconds(self, column: str, is_temporal: bool) -> str:
        """Returns the time since 1970 in UTC. Unless `is_temporal`, the SQL must be valid for any column type."""
        raise NotImplementedError

    def has_type(self, column: str, kind: TypeKind) -> str | None:
        """Returns a test of the column's type, or None if the dialect has none."""
        return None

    def read_days(self, column: str) -> str:
        return f"{self.read_microseconds(column, True)} / 86400e6"

    def read_list(self, column: str, width: int) -> Iterable[str]:
        """Returns the elements as doubles. At least one is NULL if the list has another length."""
        raise self.create_error("it reads a list column", "fit it on separate columns, or use 'duckdb' or 'postgres'")

    def read_items(self, column: str) -> str:
        """Returns the distinct non-NULL items of a list, as a list of texts."""
        raise self.create_error("it reads a list of items", "use dialect := 'duckdb' or 'postgres'")

    def cast_category_number(self, column: str) -> str:
        """Like `cast_number`, but a 4-byte float is read as the decimal number that it prints as."""
        return self.cast_number(column)

    def is_finite(self, number: str) -> str:
        """Not true for NULL, NaN and infinity."""
        return f"ABS({number}) <= {format_double(MAX_DOUBLE)}"

    # Arithmetic

    def call(self, function: str, *arguments: str) -> str:
        return f"{function}({', '.join(arguments)})"

    def reduce(self, combine: Callable[[Sequence[str]], str], operands: Iterable[str]) -> str:
        """Combines operands in groups of MAX_OPERANDS."""
        parts = self.collect(operands)
        while len(parts) > 1:
            parts = [
                combine(group) if len(group) > 1 else group[0] for group in batched(parts, MAX_OPERANDS, strict=False)
            ]
        return parts[0]

    def join(self, operator: str, operands: Iterable[str]) -> str:
        return self.reduce(lambda group: f"({f' {operator} '.join(group)})", operands)

    def add(self, terms: Iterable[str]) -> str:
        return self.join("+", terms)

    def multiply(self, constant: str, factor: str) -> str:
        return f"{constant} * {factor}"

    def square(self, value: str) -> str:
        return f"({value}) * ({value})"

    def cast_double(self, number: str) -> str:
        """Converts an integer or a literal, which PostgreSQL would otherwise compute with as a slow NUMERIC."""
        return f"({number} * 1e0)"

    def count_true(self, condition: str) -> str:
        return f"CASE WHEN {condition} THEN 1 ELSE 0 END"

    def look_up(self, values: Array, position: str) -> str:
        branches = (f"WHEN {index} THEN {self.format_number(value)}" for index, value in enumerate(values.tolist(), 1))
        return f"CASE {position} {' '.join(branches)} END"

    def map_texts(self, text: str, codes: Mapping[str, int], default: int) -> str:
        """Returns the code of the key that equals `text` byte for byte, whatever the column's collation."""
        key = f"{text} COLLATE {self.binary_collation}" if self.binary_collation else text
        return format_switch(key, {self.quote_text(value): code for value, code in codes.items()}, default)

    def map_numbers(self, number: str, codes: Mapping[float, int], default: int) -> str:
        return format_switch(number, {self.format_number(value): code for value, code in codes.items()}, default)

    def compress(self, number: str, log_unit: float, is_precise: bool) -> str:
        """Returns `compress_value` of a finite number. `is_precise` keeps the relative precision of log1p near 0."""
        ratio = f"ABS({number}) / {self.format_number(log_unit)}"
        logarithm = self.call("LN", f"1 + {ratio}")
        if is_precise:  # The quotient cancels the rounding of the sum.
            corrected = f"{logarithm} * ({ratio} / (1 + {ratio} - 1))"
            logarithm = f"CASE WHEN {ratio} < 1e-15 THEN {ratio} WHEN {ratio} < 1 THEN {corrected} ELSE {logarithm} END"
        return f"SIGN({number}) * {logarithm}"

    def standardize(self, value: str, offset: float, divisor: float) -> str:
        value = f"({value} - {self.format_number(offset)})" if offset else value
        return value if divisor == 1 else f"{value} / {self.format_number(divisor)}"

    def scale_number(self, number: str, log_unit: float, offset: float, divisor: float, limit: float) -> str:
        """Returns `Scale.transform` of a number, clipped to ±`limit`; NULL unless the number is finite."""
        # ln(1 + x) has an absolute error of 1e-16, which only a small divisor makes significant.
        value = self.compress(number, log_unit, divisor < 0.01) if log_unit else number
        low, high = self.format_number(-limit), self.format_number(limit)
        clipped = self.call("GREATEST", self.call("LEAST", self.standardize(value, offset, divisor), high), low)
        return f"CASE WHEN {self.is_finite(number)} THEN {clipped} END"

    def divide_by_magnitude(self, value: str, magnitude: str) -> str:
        """Returns `value` / `magnitude`, where the quotient is at most 1; NULL if `magnitude` is 0."""
        return f"{value} / NULLIF({magnitude}, 0)"

    def require_magnitude(self, magnitude: float) -> None:
        """Raises if the dialect cannot compute with scaled centers of this magnitude."""

    # Structure

    def bind(self, values: Iterable[str], body: Body) -> str:
        """Returns `body` of references to `values`, which a database then evaluates only once for a row."""
        return body(self.collect(f"({value})" for value in values))

    def bind_doubles(self, values: Iterable[str], body: Body) -> str:
        """`bind` for values of one type."""
        return self.bind(values, body)

    def select_min(self, costs: Iterable[str], clusters: Sequence[int | None]) -> str:
        """Returns the cluster of the first minimum. No cost may be NULL."""

        def select(names: list[str]) -> str:
            minimum = self.reduce(lambda group: self.call("LEAST", *group), names)
            branches = (f"WHEN {name} THEN {cluster or 'NULL'}" for name, cluster in zip(names, clusters, strict=True))
            return f"CASE {minimum} {' '.join(branches)} END"

        return self.bind(costs, select)

    def select_cheapest(
        self, tables: Sequence[Array], compute_cost: Callable[[list[Vector]], str], clusters: Sequence[int]
    ) -> str:
        """Returns the first cluster of least cost. Each of `tables` has a row of constants for each cluster."""
        self.require_parameter_count(sum(table.size for table in tables))
        costs = (compute_cost([Vector(self, table[index]) for table in tables]) for index in range(len(clusters)))
        return self.select_min(costs, clusters)

    def sum_over_rows(self, table: Array, compute_term: Body) -> str:
        """Returns the sum of a term over the rows of a matrix of integers."""
        return self.add(compute_term(list(map(str, row))) for row in np.asarray(table).tolist())

    def sum_over_baskets(self, items: str, baskets: Sequence[Sequence[str]], weights: Array, compute_term: Body) -> str:
        """Returns the sum of a term of: a basket's overlap with `items`, their two lengths, and its weight."""
        raise NotImplementedError


def format_switch(key: str, results: Mapping[str, int], default: int) -> str:
    branches = " ".join(f"WHEN {literal} THEN {result}" for literal, result in results.items())
    return f"CASE {key} {branches} ELSE {default} END" if results else str(default)


def format_case(branches: Iterable[tuple[str, object]], default: object = None) -> str:
    """Returns the result of the first true condition."""
    text = " ".join(f"WHEN {condition} THEN {result}" for condition, result in branches)
    return f"CASE {text}{'' if default is None else f' ELSE {default}'} END" if text else str(default)
