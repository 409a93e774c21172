"""The base of the dialects that name intermediate values in correlated subqueries."""

from collections.abc import Iterable
from typing import ClassVar

from duckclust.core import Array
from duckclust.models.export.writer import Body, SqlWriter


class SubqueryWriter(SqlWriter):
    max_columns: ClassVar[int]  # Of a SELECT list.
    optimization_fence: ClassVar[str]  # Stops the planner from copying a subquery's expressions into each use.

    def require_column_count(self, column_count: int) -> None:
        if column_count > self.max_columns:
            raise self.create_error(f"it needs {column_count} values in a SELECT list, which holds {self.max_columns}")

    def bind(self, values: Iterable[str], body: Body) -> str:
        parts = self.collect(values)
        self.require_column_count(len(parts))
        names = [self.create_name() for _ in parts]
        columns = ", ".join(f"{part} AS {name}" for part, name in zip(parts, names, strict=True))
        return f"(SELECT {body(names)} FROM (SELECT {columns} {self.optimization_fence}) AS {self.create_name()})"

    def sum_over_rows(self, table: Array, compute_term: Body) -> str:
        self.require_column_count(table.shape[1])
        return self.sum_over_values([list(map(str, row)) for row in table.tolist()], compute_term)

    def sum_over_values(self, rows: list[list[str]], compute_term: Body) -> str:
        name, values = self.create_name(), ", ".join(self.collect(f"({', '.join(row)})" for row in rows))
        term = compute_term([f"{name}.column{position}" for position in range(1, len(rows[0]) + 1)])
        return f"(SELECT SUM({term}) FROM (VALUES {values}) AS {name})"
