"""Creates the macros by SQL: stored in the database for `persist`, or TEMP where the system catalog cannot serve."""

import hashlib
from functools import cache
from typing import NamedTuple

import duckdb

from duckclust.core.private_database import lock_private_database
from duckclust.execution.declarations import load_declarations
from duckclust.execution.quoting import quote_name
from duckclust.udf.macros import render_definition


@cache
def _render_definitions() -> dict[str, str]:
    """Returns each macro's definition by name. The last macro's name holds a digest of the others."""
    definitions = {name: render_definition(macro) for name, macro in load_declarations().macros.items()}
    marker = f"_dc_version_{hashlib.blake2b(repr(definitions).encode(), digest_size=8).hexdigest()}"
    return {**definitions, marker: f"{marker}() AS true"}


class _Entry(NamedTuple):
    """A function on the connection's search path that has one of duckclust's names."""

    name: str
    location: str  # 'system', 'temp', 'current' for the default schema, or 'other'.
    is_table_macro: bool
    is_ours: bool


class CatalogMacros:
    """What a connection's catalogs hold of duckclust."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        names = " ".join(macro.name for macro in load_declarations().public_macros)
        # The names are ours, and a bound parameter would make DuckDB import pandas.
        rows = connection.execute(
            rf"""SELECT lower(function_name),
                   CASE WHEN database_name IN ('system', 'temp') THEN database_name
                        WHEN (database_name, schema_name) = (current_database(), current_schema()) THEN 'current'
                        ELSE 'other' END,
                   function_type = 'table_macro',
                   regexp_matches(concat(function_name, ' ', macro_definition), '(?i)\b_dc_')
            FROM duckdb_functions()
            WHERE (starts_with(lower(function_name), '_dc_') OR lower(function_name) IN string_split('{names}', ' '))
              AND (database_name IN ('system', 'temp') OR in_search_path(database_name, schema_name))
            ORDER BY function_oid DESC"""
        ).fetchall()
        self.entries = [_Entry(*row) for row in rows]

    def get_names(self, *locations: str) -> set[str]:
        return {entry.name for entry in self.entries if entry.is_ours and entry.location in locations}

    @property
    def user_names(self) -> set[str]:
        """The public names that a macro of the user's has taken."""
        return {entry.name for entry in self.entries if not entry.is_ours and entry.location != "system"}

    def is_current(self, *locations: str) -> bool:
        return next(reversed(_render_definitions())) in self.get_names(*locations)

    def ensure_visible(self, has_system_macros: bool) -> None:
        """Creates TEMP macros if no others serve, as when an earlier release stored its own in the database."""
        is_served = self.is_current("current", "other") if self.get_names("current", "other") else has_system_macros
        if not is_served and not self.is_current("temp"):
            self._execute(self._render_drops("temp") + self._render_creates("TEMP"))

    def store(self, is_in_transaction: bool) -> None:
        """Replaces the macros in the current database, unless they are up to date."""
        statements = self._render_drops("temp")  # A trigger cannot call a TEMP macro, which would take precedence.
        if not self.is_current("current"):
            drop_triggers, create_triggers = self._render_dependent_triggers()
            statements += drop_triggers + self._render_drops("current") + self._render_creates("") + create_triggers
        if is_in_transaction:
            return self._execute(statements)
        self.connection.begin()
        try:
            self._execute(statements)
        except BaseException:
            self.connection.rollback()
            raise
        self.connection.commit()

    def _render_creates(self, scope: str) -> list[str]:
        definitions, user_names = _render_definitions(), self.user_names
        return [f"CREATE {scope} MACRO {text}" for name, text in definitions.items() if name not in user_names]

    def _render_drops(self, location: str) -> list[str]:
        """Newest first, since a macro may depend on older ones."""
        return [
            f"DROP MACRO {'TABLE' * entry.is_table_macro} {'temp.' * (location == 'temp')}{quote_name(entry.name)}"
            for entry in self.entries
            if entry.is_ours and entry.location == location
        ]

    def _render_dependent_triggers(self) -> tuple[list[str], list[str]]:
        """Returns statements that drop, and that create again, the triggers that prevent replacing the macros."""
        if not self.get_names("current"):
            return [], []
        triggers = self.connection.execute(
            """SELECT trigger_name, schema_name, table_name, sql FROM duckdb_triggers()
               WHERE database_name = current_database() ORDER BY trigger_oid ASC"""
        ).fetchall()
        drops = [
            f"DROP TRIGGER {quote_name(name)} ON {quote_name(schema)}.{quote_name(table)}"
            for name, schema, table, _ in triggers
        ]
        return drops, [sql for *_, sql in triggers]

    def _execute(self, statements: list[str]) -> None:
        if statements:
            with lock_private_database() as parser:  # The user's preserve_identifier_case could fold the names.
                parsed_statements = parser.extract_statements(";\n".join(statements))
            for statement in parsed_statements:
                self.connection.execute(statement).fetchall()
