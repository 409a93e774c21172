"""Explicit vectors of float32 or float64 for kernels, with `+`, `-`, `*` and `/`, as wide as this CPU's registers.

`load` and `store` count elements from an array's start, and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from duckclust.core import Array


def _get_lane_count() -> int:
    """Vectors wider than the registers would spill. Numba's cache is keyed by the same CPU features."""
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return 16 if "+avx512f" in features else 4 if config.CPU_NAME == "generic" else 8


LANES = _get_lane_count()
DOUBLE_LANES = LANES // 2
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Vector(types.Type):
    @property
    def llvm_type(self) -> Any:
        return _LLVM_VECTOR if self.name == "Vector" else ir.VectorType(ir.DoubleType(), DOUBLE_LANES)


vector, double_vector = Vector("Vector"), Vector("DoubleVector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _get_vector_type(array: Any) -> Vector:
    return double_vector if array.dtype == types.float64 else vector


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    llvm_type = _get_vector_type(signature.args[0]).llvm_type
    if config.BOUNDSCHECK:
        for index in (arguments[1], builder.add(arguments[1], arguments[1].type(llvm_type.count - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), llvm_type.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, arguments), align=4)

    return _get_vector_type(array)(array, types.intp), emit_ir


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_vector_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _get_vector_type(array)), emit_ir


def _emit_splat(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    llvm_type = signature.return_type.llvm_type
    first = builder.insert_element(ir.Constant(llvm_type, ir.Undefined), arguments[0], ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), llvm_type.count)([0] * llvm_type.count))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Returns a float32 vector with `number` in every lane."""
    return vector(types.float32), _emit_splat


@intrinsic
def splat_double(_: Any, number: Any) -> Any:
    return double_vector(types.float64), _emit_splat


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Returns the lane-wise maximum; `a` where either is NaN."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", arguments[1], arguments[0]), arguments[1], arguments[0])

    return vector(vector, vector), emit_ir


@intrinsic
def compare_less_equal(_: Any, a: Any, b: Any) -> Any:
    """Returns a bit mask of the lanes where a <= b, with the first lane in the lowest bit."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector, vector), emit_ir


def _define_selection(comparison: str) -> Any:
    @intrinsic
    def select(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *arguments[:2]), *arguments[2:])

        return a(a, a, a, a), emit_ir

    return select


select_if_greater, select_if_equal = _define_selection(">"), _define_selection("==")


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{LANES}f32"), arguments
        )

    return vector(vector), emit_ir


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @templates.infer_global(symbol)
    class Typing(templates.AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            is_supported = len(arguments) == 2 and isinstance(arguments[0], Vector) and arguments[0] == arguments[1]
            return arguments[0](*arguments) if is_supported else None

    @lower_builtin(symbol, Vector, Vector)
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])  # Lets a * b + c fuse.


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def allocate_aligned_zeros(count: int) -> Array:
    """Returns float32 zeros that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(count + 16, np.float32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + count]
