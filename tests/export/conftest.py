import shutil

import pytest

from tests.export.databases import Duckdb, Sqlite, start_postgres


@pytest.fixture(scope="session")
def postgres():
    """None where PostgreSQL is not installed, which test_postgres_is_available reports as a skip."""
    if not (initdb := shutil.which("initdb")):
        yield None
        return
    with start_postgres(initdb) as database:
        yield database


@pytest.fixture(scope="session")
def list_databases(postgres):
    """The databases that have a list type."""
    return [Duckdb(), *filter(None, [postgres])]


@pytest.fixture(scope="session")
def databases(list_databases):
    """A test loops over these, because a fit takes longer than all of them."""
    return [*list_databases, Sqlite()]
