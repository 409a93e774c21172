import pytest

from duckclust.udf.native import executors
from tests.native.paths import DATABASE_KINDS, connect_as


@pytest.fixture(scope="session")
def databases():
    return {kind: connect_as(kind) for kind in DATABASE_KINDS}


@pytest.fixture(params=DATABASE_KINDS)
def con(request, databases, monkeypatch):
    """A cursor on each path, whose tests create only TEMP objects. Compiled steps take over after one chunk."""
    monkeypatch.setattr(executors, "WARMUP_CHUNKS", 1)
    with databases[request.param].cursor() as cursor:
        yield cursor
    databases[request.param].execute("RESET threads")
