"""Connections for each way in which rows reach a job."""

from unittest.mock import patch

from duckclust.udf import registration
from tests.support import connect

DATABASE_KINDS = ("native", "adapter")


def connect_as(kind, *arguments, **options):
    """'adapter' gives the Arrow UDFs of a database that was opened before the import."""
    if kind == "native":
        return connect(*arguments, **options)
    with patch.object(registration, "create_native_functions", return_value=set()):
        return connect(*arguments, **options)
