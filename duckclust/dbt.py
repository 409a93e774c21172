"""A dbt-duckdb plugin. List it in a profile as `plugins: [{module: duckclust.dbt}]`."""

from configparser import ConfigParser
from typing import Any

from dbt.adapters.duckdb.plugins import BasePlugin
from dbt_common.exceptions import DbtConfigError
from duckdb import DuckDBPyConnection

from duckclust import register

# Jinja renders an unset value as "" or "None".
_BOOLEANS = {**ConfigParser.BOOLEAN_STATES, "": False, "none": False}


class Plugin(BasePlugin):
    """Registers the SQL functions. Stores their macros in the database only if the config has `persist: true`."""

    def initialize(self, plugin_config: dict[str, Any]) -> None:
        """dbt renders a template such as env_var(...) to text. The config also holds the profile's `settings`."""
        value = plugin_config.get("persist")
        if (text := str(value).strip().lower()) not in _BOOLEANS:
            raise DbtConfigError(f"duckclust.dbt: persist must be true or false, not {value!r}")
        self.persist = _BOOLEANS[text]

    def configure_connection(self, conn: DuckDBPyConnection) -> None:
        register(conn, self.persist)

    def configure_cursor(self, cursor: DuckDBPyConnection) -> None:
        if not self.persist:  # Where the macros are TEMP, as after DuckDB 2.0, each cursor needs its own.
            register(cursor)
