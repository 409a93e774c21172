"""DuckDB extensions that are written in Python.

DuckDB offers a static extension to every database that is opened after its registration. An `Extension` declines that
offer, so a connection that never registers is unchanged, and accepts when `load` runs `LOAD` on a database.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import duckdb

from duckclust.udf.native.c_api import get_address, keep_alive, library


class _Descriptor(ctypes.Structure):
    """`duckdb_extension_descriptor` of duckdb_static_extension.h, layout 2."""

    _fields_ = (
        ("version", ctypes.c_uint32),
        ("set_error", ctypes.c_void_p),
        ("internal", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("extension_version", ctypes.c_char_p),
        ("api_version", ctypes.c_char_p),
        ("entry_cpp", ctypes.c_void_p),
        ("entry_capi_v1", ctypes.c_void_p),
        ("entry_capi_v2", ctypes.c_void_p),
        ("database_callback", ctypes.c_void_p),
    )


_do_nothing = keep_alive(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _database: None))


class Extension:
    """Calls `initialize` with the arguments of the entry point of C API version 1 or 2."""

    def __init__(self, name: str, api_version: int, initialize: Callable[..., None]) -> None:
        self.name, self.api_version, self.initialize = name.encode(), api_version, initialize
        self._loading_thread_id: int | None = threading.get_ident()
        self._error: BaseException | None = None
        prototype = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * (2 if api_version == 1 else 1))
        self._entry_point = prototype(self._run_entry_point)
        self._describe = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(_Descriptor))(self._fill_descriptor)
        keep_alive(self)
        # DuckDB offers LOAD only for what has an entry point at its registration.
        library.duckdb_register_static_extension(self._describe)
        self._loading_thread_id = None

    def _fill_descriptor(self, pointer: Any) -> int:
        descriptor = pointer[0]
        descriptor.version, descriptor.name = 2, self.name
        descriptor.api_version = b"v1.2.0" if self.api_version == 1 else b"v2.0.0"
        # LOAD runs on its caller's thread or on one of DuckDB's. Any other Python thread is opening a database.
        is_duckdb_thread = sys._getframe().f_back is None
        if self._loading_thread_id == threading.get_ident() or (self._loading_thread_id and is_duckdb_thread):
            setattr(descriptor, f"entry_capi_v{self.api_version}", get_address(self._entry_point))
        else:
            descriptor.database_callback = get_address(_do_nothing)
        return 0

    def _run_entry_point(self, *arguments: int) -> bool:
        try:
            self.initialize(*arguments)
        except BaseException as error:  # An exception cannot cross DuckDB's frames, so `load` raises it.
            self._error = error
        return True

    def load(self, connection: duckdb.DuckDBPyConnection) -> bool:
        """Returns False for a database that was opened before the import. Calls must not overlap."""
        self._loading_thread_id, self._error = threading.get_ident(), None
        try:
            connection.execute(f"LOAD {self.name.decode()}").fetchall()
        except duckdb.IOException, duckdb.PermissionException:
            return False
        finally:
            self._loading_thread_id = None
        if self._error:
            raise self._error
        return True
