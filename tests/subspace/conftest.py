import pytest

from tests.support import connect, fetch_rows


@pytest.fixture(scope="session")
def subspace_database():
    with connect() as connection:
        yield connection


@pytest.fixture
def con(subspace_database):
    """Yields a cursor on a shared database, emptied after each test, because registration is slower than most tests."""
    with subspace_database.cursor() as cursor:
        yield cursor
    for object_type in ("view", "table"):
        catalog_query = f"SELECT schema_name, {object_type}_name FROM duckdb_{object_type}s() WHERE NOT internal"
        for schema, name in fetch_rows(subspace_database, catalog_query):
            subspace_database.execute(f'DROP {object_type} {schema}."{name}"')
