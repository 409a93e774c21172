"""Expressions for the databases that have no writer of their own. sqlglot translates each cast and call."""

from collections.abc import Mapping
from functools import cache

import sqlglot
from sqlglot import ErrorLevel, UnsupportedError

from duckclust.models.export.writer import SqlWriter, format_switch

# The dialects whose arithmetic, CASE and literals are standard, with double-precision literals such as 1e0.
DIALECTS = (
    "athena",
    "bigquery",
    "clickhouse",
    "databricks",
    "hive",
    "mysql",
    "presto",
    "redshift",
    "snowflake",
    "spark",
    "trino",
    "tsql",
)

# Where TRY_CAST accepts only text, or sqlglot's substitute reads a prefix of a text. `{0}` is the value.
_NUMBER_CASTS = {
    "mysql": "CASE WHEN TRIM({0}) REGEXP '^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$' "
    "THEN CAST({0} AS DOUBLE) END",
    "snowflake": "CAST({0} AS DOUBLE)",
    "clickhouse": "toFloat64OrNull(toString({0}))",
}
_MICROSECONDS = {
    "bigquery": "UNIX_MICROS(CAST({0} AS TIMESTAMP))",
    "clickhouse": "toUnixTimestamp64Micro(toDateTime64({0}, 6, 'UTC'))",
    "databricks": "UNIX_MICROS(CAST({0} AS TIMESTAMP))",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {0})",
    "snowflake": "DATE_PART(EPOCH_MICROSECOND, CAST({0} AS TIMESTAMP))",
    "spark": "UNIX_MICROS(CAST({0} AS TIMESTAMP))",
    "tsql": "DATEDIFF_BIG(MICROSECOND, '1970-01-01', {0})",
}
# Where text is compared without regard to case or trailing spaces by default.
_BINARY_KEYS = {"mysql": "CAST({0} AS BINARY)", "tsql": "({0} + N'.') COLLATE Latin1_General_BIN2"}


@cache
def _transpile_template(sql: str, dialect: str) -> str:
    """Translates DuckDB SQL over the names _0, _1 and so on into a format string."""
    tree = sqlglot.parse_one(sql, "duckdb").transform(
        lambda node: sqlglot.exp.var(f"{{{node.name[1:]}}}") if isinstance(node, sqlglot.exp.Column) else node
    )
    return tree.sql(dialect, unsupported_level=ErrorLevel.RAISE)


class TranspilingWriter(SqlWriter):
    def _transpile(self, sql: str, *arguments: str) -> str:
        try:
            return _transpile_template(sql, self.dialect).format(*arguments)
        except UnsupportedError as error:
            raise self.create_error(str(error)) from None

    def quote_text(self, text: str) -> str:
        if "\0" in text:
            raise self.create_error("a category holds a NUL character")
        return "N" * (self.dialect == "tsql") + super().quote_text(text)

    def call(self, function: str, *arguments: str) -> str:
        """sqlglot would add DuckDB's handling of NULL to LEAST and GREATEST, whose arguments here are never NULL."""
        return self._transpile("LN(_0)", *arguments) if function == "LN" else super().call(function, *arguments)

    def square(self, value: str) -> str:
        return f"POWER({value}, 2)"

    def cast_number(self, value: str) -> str:
        if self.dialect in _NUMBER_CASTS:
            return _NUMBER_CASTS[self.dialect].format(value)
        return self._transpile("TRY_CAST(_0 AS DOUBLE)", value)

    def cast_text(self, value: str) -> str:
        return f"CAST({value} AS NVARCHAR(MAX))" if self.dialect == "tsql" else self._transpile("_0::VARCHAR", value)

    def read_microseconds(self, column: str, is_temporal: bool) -> str:
        if self.dialect not in _MICROSECONDS:
            raise self.create_error("it reads a time in microseconds", "convert that column to a number, and fit again")
        return _MICROSECONDS[self.dialect].format(column)

    def map_texts(self, text: str, codes: Mapping[str, int], default: int) -> str:
        format_key = _BINARY_KEYS.get(self.dialect, "{0}").format
        results = {format_key(self.quote_text(value)): code for value, code in codes.items()}
        return format_switch(format_key(text), results, default)
