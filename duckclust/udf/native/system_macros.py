"""Creates the macros in DuckDB's system catalog, beside the built-in ones.

There, every cursor and trigger sees them, a user's macro of the same name takes precedence, and no export, copy or
transaction involves them. SQL cannot write to that catalog; version 2 of the C API can.
"""

import ctypes
import json
import re
from contextlib import ExitStack
from typing import Any

import duckdb

from duckclust.execution.declarations import Macro, load_declarations
from duckclust.udf.macros import render_body
from duckclust.udf.native.c_api import library
from duckclust.udf.native.extension import Extension

_TYPE_ID_ANY, _STANDARD_PARAMETER = 3, 1  # Values of the enums in duckdb_v2.h.
_PARAMETER = re.compile(r"(\w+)(?: := ('[^']*'|[^,]+))?")


class _Text(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("length", ctypes.c_uint64))


class _ExtensionInput(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("get_api", "extension", "context", "error"))


def _call(name: str, *arguments: Any) -> None:
    """Calls `duckdb_v2_<name>`, with each str as a `duckdb_v2_str` pointer."""
    texts = {value: _Text(value.encode(), len(value.encode())) for value in arguments if isinstance(value, str)}
    converted = [ctypes.byref(texts[value]) if isinstance(value, str) else value for value in arguments]
    if code := getattr(library, f"duckdb_v2_{name}")(*converted, None):
        raise duckdb.InternalException(f"duckclust.register: duckdb_v2_{name} gave error {code} for {list(texts)}")


def _get_handle(name: str, *arguments: Any) -> ctypes.c_void_p:
    _call(name, *arguments, ctypes.byref(handle := ctypes.c_void_p()))
    return handle


class _MacroBuilder(ExitStack):
    """Destroys the handles that it creates, on exit."""

    def __init__(self, context: int) -> None:
        super().__init__()
        self.factory = _get_handle("context_get_factory", ctypes.c_void_p(context))
        self.null_type = self._create("logical_type", "factory_create_type_from_text", '"NULL"')
        self.any_type = self._create(
            "logical_type", "factory_create_type_from_id", _TYPE_ID_ANY, None, None, ctypes.c_uint64(0)
        )

    def _create(self, handle_type: str, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = _get_handle(name, self.factory, *arguments)
        self.callback(getattr(library, f"duckdb_v2_{handle_type}_destroy"), ctypes.byref(handle))
        return handle

    def _create_value(self, literal: str) -> ctypes.c_void_p:
        match literal[1:-1] if literal.startswith("'") else json.loads(literal.lower()):
            case None:
                return self._create("value", "value_create_null", self.null_type)
            case bool(value):
                return self._create("value", "value_create_bool", ctypes.c_bool(value))
            case int(value):
                return self._create("value", "value_create_int", value)
            case float(value):
                return self._create("value", "value_create_double", ctypes.c_double(value))
            case value:
                return self._create("value", "value_create_varchar", value)

    def build(self, macro: Macro) -> ctypes.c_void_p:
        function = self._create("macro_function", "macro_function_create", int(macro.returns_table))
        _call("macro_function_set_name", function, macro.name)
        _call("macro_function_set_body", function, render_body(macro))
        signature = _get_handle("macro_function_get_signature", function)
        for name, default in _PARAMETER.findall(macro.arguments):
            value = self._create_value(default.strip()) if default else None
            _call("function_signature_add_parameter", signature, name, self.any_type, value, _STANDARD_PARAMETER)
        if macro.example:
            _call("function_docs_set_description", _get_handle("macro_function_get_docs", function), macro.description)
        return function


def _create_macros(input_address: int) -> None:
    extension_input = _ExtensionInput.from_address(input_address)
    with _MacroBuilder(extension_input.context) as builder:
        for macro in load_declarations().macros.values():
            _call("extension_register_macro_function", ctypes.c_void_p(extension_input.extension), builder.build(macro))


# DuckDB marks version 2 of its C API as unstable, so it is called only in the release line that the tests ran on.
_extension = Extension("duckclust_macros", 2, _create_macros) if duckdb.__version__.startswith("2.0.") else None


def create_system_macros(connection: duckdb.DuckDBPyConnection) -> bool:
    """Returns False if this database cannot take them."""
    return _extension is not None and _extension.load(connection)
