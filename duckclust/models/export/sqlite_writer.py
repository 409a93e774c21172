"""SQLite's expressions. A value has its own type there, and a time is ISO 8601 text."""

from sqlglot import exp

from duckclust.models.export.subquery_writer import SubqueryWriter
from duckclust.models.export.writer import TypeKind

_FUNCTION_NAMES = {"LEAST": "MIN", "GREATEST": "MAX"}


class SqliteWriter(SubqueryWriter):
    binary_collation = "BINARY"
    max_columns = 2000
    optimization_fence = "LIMIT 1 OFFSET 0"

    def quote_column(self, name: str) -> str:
        """Uses backticks, because SQLite reads a double-quoted name that matches no column as a string."""
        return exp.to_identifier(name, quoted=True).sql("mysql")

    def quote_text(self, text: str) -> str:
        return " || char(0) || ".join(map(super().quote_text, text.split("\0")))

    def call(self, function: str, *arguments: str) -> str:
        return super().call(_FUNCTION_NAMES.get(function, function), *arguments)

    def multiply(self, constant: str, factor: str) -> str:
        """SQLite takes quadratic time to hoist constant operands out of its loop, unless IFNULL hides them."""
        return f"IFNULL({constant}, {factor}) * {factor}"

    def cast_number(self, value: str) -> str:
        """The comparison converts text only if all of it is a number, whereas the cast reads any prefix."""
        return f"CASE WHEN CAST({value} AS NUMERIC) = {value} THEN CAST({value} AS REAL) END"

    def cast_text(self, value: str) -> str:
        return f"CAST({value} AS TEXT)"

    def read_microseconds(self, column: str, is_temporal: bool) -> str:
        """SQLite's functions keep only milliseconds, and reject an offset without minutes, as in +02."""
        zone = f"ltrim(substr({column}, 20), '.0123456789')"
        seconds = f"unixepoch(substr({column}, 1, 19) || {zone} || CASE length({zone}) WHEN 3 THEN ':00' ELSE '' END)"
        fraction = f"CASE substr({column}, 20, 1) WHEN '.' THEN round(substr({column}, 20) * 1e6) ELSE 0 END"
        return f"({seconds} * 1e6 + {fraction})"

    def has_type(self, column: str, kind: TypeKind) -> str | None:
        return f"typeof({column}) IN ('integer', 'real')" if kind == "number" else None
