import pytest
from hypothesis import settings

import duckclust
from tests.support import OFFLINE, connect, fetch_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")


# Registering takes longer than most tests, so a database is reused if its initial state can be restored.
_database_pool = []
_DATABASE_STATE = """SELECT name || value FROM duckdb_settings() UNION ALL SELECT sequence_name FROM duckdb_sequences()
             UNION ALL SELECT database_name || schema_name FROM duckdb_schemas() ORDER BY 1"""
_CREATED_OBJECTS = """SELECT 'VIEW', view_name FROM duckdb_views() WHERE NOT internal AND NOT temporary
           UNION ALL SELECT 'TABLE', table_name FROM duckdb_tables() WHERE NOT temporary"""


@pytest.fixture(autouse=True)
def disable_autoinstall(monkeypatch):
    """Turns off extension downloads for code that opens its own connection, such as the CLI and the examples."""
    original_connect = duckclust.connect

    def connect_offline(*arguments, config=None, **options):
        return original_connect(*arguments, config={**(config or {}), **OFFLINE}, **options)

    monkeypatch.setattr(duckclust, "connect", connect_offline)


@pytest.fixture
def con():
    database = _database_pool.pop() if _database_pool else connect()
    initial_state = fetch_rows(database, _DATABASE_STATE)
    with database.cursor() as cursor:
        yield cursor
    if fetch_rows(database, _DATABASE_STATE) == initial_state:
        for object_type, name in fetch_rows(database, _CREATED_OBJECTS):
            database.execute(f"""DROP {object_type} "{name.replace('"', '""')}" """)
        _database_pool.append(database)
