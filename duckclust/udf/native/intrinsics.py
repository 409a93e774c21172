"""What compiled steps need beyond numba: DuckDB's vector accessors, raw memory, and a C entry point."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from duckclust.core import Array
from duckclust.core.compiler import force_jit
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.kernel_cache import enable_disk_cache, rename_closure
from duckclust.udf.native.c_api import get_address, library


def _declare_function(name: str, argument_count: int) -> Any:
    """Binds a C function by its symbol name, so that its callers can be cached."""
    llvm.add_symbol(f"duckdb_{name}", get_address(library[f"duckdb_{name}"]))
    return types.ExternalFunction(f"duckdb_{name}", types.intp(*[types.intp] * argument_count))


get_chunk_size = _declare_function("data_chunk_get_size", 1)
get_vector = _declare_function("data_chunk_get_vector", 2)
get_child = _declare_function("struct_vector_get_child", 2)
get_data = _declare_function("vector_get_data", 1)
get_validity = _declare_function("vector_get_validity", 1)
ensure_validity = _declare_function("vector_ensure_validity_writable", 1)


@intrinsic
def view_memory(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """Like `numba.carray`, which a kernel without reference counting cannot call."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, item_type = context.make_array(array_type)(context, builder), context.get_data_type(array_type.dtype)
        item_size = context.get_constant(types.intp, context.get_abi_sizeof(item_type))
        data = builder.inttoptr(arguments[0], item_type.as_pointer())
        context.populate_array(
            array, data=data, shape=[arguments[1]], strides=[item_size], itemsize=item_size, meminfo=None
        )
        return array._getvalue()

    return array_type(types.intp, types.intp, dtype), emit_ir


@intrinsic
def get_array_address(_: Any, array: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, cgutils.intp_t)

    return types.intp(array), emit_ir


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), emit_ir


@nonallocating_kernel
def is_valid(validity: int, row: int) -> bool:
    """`validity` is the address of a vector's bitmap, or 0 if DuckDB has allocated none."""
    return not validity or (view_memory(validity, row // 8 + 1, np.uint8)[row // 8] >> (row & 7)) & 1 != 0


@nonallocating_kernel
def has_nulls(validity: int, row_count: int) -> bool:
    bitmap, null_bits = view_memory(validity, (row_count + 63) // 64 if validity else 0, np.uint64), np.uint64(0)
    for word in range(len(bitmap)):
        null_bits |= ~bitmap[word] << np.uint64(max(64 * (word + 1) - row_count, 0))
    return bool(null_bits)


@nonallocating_kernel
def belongs_to_job(chunk: int, token: int, row_count: int) -> bool:
    """True if every row of a chunk of (token, row) has this token, and no NULL in place of either."""
    token_vector = get_vector(chunk, 0)
    tokens, difference = view_memory(get_data(token_vector), row_count, np.int64), 0
    for row in range(row_count):
        difference |= tokens[row] ^ token
    return not (
        difference
        or has_nulls(get_validity(token_vector), row_count)
        or has_nulls(get_validity(get_vector(chunk, 1)), row_count)
    )


@nonallocating_kernel
def locate_string(strings: int, row: int) -> tuple[int, int]:
    """Returns the address and length of a valid row's `duckdb_string_t`, which holds up to 12 bytes inline."""
    address = strings + 16 * row
    length = int(view_memory(address, 1, np.uint32)[0])
    return address + 4 if length <= 12 else view_memory(address + 8, 1, np.int64)[0], length


@intrinsic
def _store_value(_: Any, value: Any, buffer: Any) -> Any:
    """Copies a value's native representation to `buffer` if it fits, and returns its size."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(buffer)(context, builder, arguments[1])
        size = ir.IntType(64)(context.get_abi_sizeof(arguments[0].type))
        with builder.if_then(builder.icmp_signed("<=", size, array.nitems)):
            builder.store(arguments[0], builder.bitcast(array.data, arguments[0].type.as_pointer()), align=1)
        return size

    return types.int64(value, buffer), emit_ir


@nonallocating_kernel
def _serialize_arguments(arguments: Any, buffer: Array) -> int:
    """Without reference counting, each array is stored as a plain pointer, shape and strides."""
    return _store_value(arguments, buffer)


@cache
def _compile_entry_point(step: Any, arguments_type: Any) -> Any:
    @intrinsic
    def load_arguments(_: Any, address: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value_type = context.get_value_type(arguments_type)
            return builder.load(builder.inttoptr(arguments[0], value_type.as_pointer()), align=1)

        return arguments_type(types.intp), emit_ir

    def run_step(address: int, chunk: int, output: int) -> int:
        return int(step(load_arguments(address), chunk, output))

    rename_closure(run_step, step.__name__, arguments_type)
    entry_point = CFunc(run_step, ((types.intp,) * 3, types.intp), {}, {"error_model": "numpy"})
    enable_disk_cache(entry_point, run_step)
    with force_jit():
        entry_point.compile()
    return entry_point


class CompiledStep(NamedTuple):
    """A kernel `step(arguments, chunk, output)` that C can call. It keeps the arrays in `arguments` alive."""

    address: int
    serialized_arguments: Array
    arguments: Any

    @classmethod
    def from_kernel(cls, step: Callable[..., bool], arguments: Any) -> CompiledStep:
        buffer = np.empty(_serialize_arguments(arguments, np.empty(0, np.uint8)), np.uint8)
        _serialize_arguments(arguments, buffer)
        return cls(_compile_entry_point(step, numba.typeof(arguments)).address, buffer, arguments)
