"""Dot products of 8-bit codes, for a tile of 4 queries and 32 rows.

Products are summed in 16-bit lanes, which does four times the work of a float32 multiply-add. Partial sums may wrap
around, but a segment's total cannot: its two code vectors each have a norm of at most 181, and 181^2 < 2^15.

A leaf holds one uint16 per row for each pair of dimensions: two codes, each plus CODE_OFFSET. A short leaf is not
padded, so its last lanes read other codes. A query holds one int32 per pair, with its two signed codes twice. Each
segment of those starts with the sum that cancels CODE_OFFSET.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, reduction_kernel

LEAF_SIZE = 32  # Two registers of rows by four queries are eight accumulators, which leaves room for the operands.
TILE_QUERIES = 4
SEGMENT_PAIRS = 64  # Longer segments need coarser codes, and shorter ones more conversions to float32.
CODE_OFFSET = 128  # vpmaddubsw takes one unsigned operand.
MAX_ROW_CODE = 127
MAX_QUERY_CODE = 64  # vpmaddubsw saturates, and 2 * 255 * 64 < 2^15.
MAX_SEGMENT_NORM = 181 - 0.51 * (2 * SEGMENT_PAIRS) ** 0.5  # Before each code is rounded.

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
_LANE_COUNT = 16
_SUMS, _BYTES = ir.VectorType(ir.IntType(16), _LANE_COUNT), ir.VectorType(ir.IntType(8), 2 * _LANE_COUNT)
_FLOATS, _INDEX = ir.VectorType(ir.FloatType(), _LANE_COUNT), ir.IntType(64)

# Reference counting would cost more than these kernels' work on one row.
row_reduction_kernel = replace(reduction_kernel, options={**reduction_kernel.options, "_nrt": False})


def _emit_pair_products(builder: Any, rows: Any, query: Any) -> Any:
    """Returns each lane's two unsigned bytes of `rows`, times its two signed bytes of `query`, summed."""
    if HAS_AVX2:
        function_type = ir.FunctionType(_SUMS, [_BYTES, _BYTES])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.pmadd.ub.sw")
        return builder.call(function, [builder.bitcast(rows, _BYTES), builder.bitcast(query, _BYTES)])
    shift = _SUMS([8] * _LANE_COUNT)
    low = builder.mul(builder.and_(rows, _SUMS([255] * _LANE_COUNT)), builder.ashr(builder.shl(query, shift), shift))
    return builder.add(low, builder.mul(builder.lshr(rows, shift), builder.ashr(query, shift)))


def _emit_broadcast(builder: Any, pointer: Any, index: Any) -> Any:
    """Broadcasts an int32, which unlike an int16 needs no shuffle instruction."""
    words = ir.VectorType(ir.IntType(32), _LANE_COUNT // 2)
    first = builder.insert_element(words(ir.Undefined), builder.load(builder.gep(pointer, [index])), ir.IntType(32)(0))
    return builder.bitcast(builder.shuffle_vector(first, first, words(None)), _SUMS)


class _Tile(NamedTuple):
    """The IR values of one call: pointers to the first elements, and two counts."""

    codes: Any
    words: list[Any]
    sums: Any
    pair_count: Any
    row_count: Any


def _emit_segment_products(builder: Any, tile: _Tile, segment: Any, vector_count: int) -> list[Any]:
    """Returns one segment's products as float32 vectors, query by query."""
    first_pair = builder.mul(segment, _INDEX(SEGMENT_PAIRS))
    remaining = builder.sub(tile.pair_count, first_pair)
    length = builder.select(
        builder.icmp_signed("<", remaining, _INDEX(SEGMENT_PAIRS)), remaining, _INDEX(SEGMENT_PAIRS)
    )
    codes = builder.gep(tile.codes, [builder.mul(first_pair, tile.row_count)])
    words = [builder.gep(pointer, [builder.add(first_pair, segment)]) for pointer in tile.words]
    initial_sums = [_emit_broadcast(builder, pointer, _INDEX(0)) for pointer in words]
    totals = [[cgutils.alloca_once_value(builder, initial) for _ in range(vector_count)] for initial in initial_sums]
    with cgutils.for_range(builder, length) as loop:
        vectors = builder.bitcast(builder.gep(codes, [builder.mul(loop.index, tile.row_count)]), _SUMS.as_pointer())
        rows = [builder.load(builder.gep(vectors, [_INDEX(index)]), align=2) for index in range(vector_count)]
        for pointer, query_totals in zip(words, totals, strict=True):
            query = _emit_broadcast(builder, pointer, builder.add(loop.index, _INDEX(1)))
            for vector, total in zip(rows, query_totals, strict=True):
                builder.store(builder.add(builder.load(total), _emit_pair_products(builder, vector, query)), total)
    return [builder.sitofp(builder.load(total), _FLOATS) for query_totals in totals for total in query_totals]


def _emit_tile_products(builder: Any, tile: _Tile, vector_count: int) -> None:
    """Writes the sums of the first `vector_count` registers of rows."""
    outputs = [
        builder.bitcast(
            builder.gep(tile.sums, [_INDEX(query * LEAF_SIZE + vector * _LANE_COUNT)]), _FLOATS.as_pointer()
        )
        for query in range(TILE_QUERIES)
        for vector in range(vector_count)
    ]
    for output, product in zip(outputs, _emit_segment_products(builder, tile, _INDEX(0), vector_count), strict=True):
        builder.store(product, output, align=4)
    segment_count = builder.udiv(builder.add(tile.pair_count, _INDEX(SEGMENT_PAIRS - 1)), _INDEX(SEGMENT_PAIRS))
    with cgutils.for_range(builder, segment_count, _INDEX(1)) as loop:
        for output, product in zip(
            outputs, _emit_segment_products(builder, tile, loop.index, vector_count), strict=True
        ):
            builder.store(builder.fadd(builder.load(output, align=4), product), output, align=4)


@intrinsic
def compute_tile_products(
    _: Any, codes: Any, start: Any, pair_count: Any, row_count: Any, words: Any, sums: Any
) -> Any:
    """Writes to `sums` the products of the leaf at `codes[start]` and the tuple `words`, query by query."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_data(array_type: Any, array: Any) -> Any:
            return context.make_array(array_type)(context, builder, array).data

        tile = _Tile(
            builder.gep(get_data(codes, arguments[0]), [arguments[1]]),
            [get_data(words.dtype, array) for array in cgutils.unpack_tuple(builder, arguments[4])],
            get_data(sums, arguments[5]),
            *arguments[2:4],
        )
        with builder.if_else(builder.icmp_signed("<=", tile.row_count, _INDEX(_LANE_COUNT))) as branches:
            for vector_count, branch in enumerate(branches, 1):
                with branch:
                    _emit_tile_products(builder, tile, vector_count)

    return types.void(codes, types.int64, types.int64, types.int64, words, sums), emit_ir


@inline_kernel
def get_tile_words(words: Array, queries: Array) -> tuple[Array, ...]:
    return words[queries[0]], words[queries[1]], words[queries[2]], words[queries[3]]


def count_query_words(width: int) -> int:
    pair_count = -(-width // 2)
    return pair_count + -(-pair_count // SEGMENT_PAIRS)


@row_reduction_kernel
def compute_code_step(vector: Array, max_code: float) -> float:
    """Returns the smallest quantization step at which a float32 vector's codes fit the limits."""
    step: Any = 1e-30  # Its inverse is finite in float32.
    for start in range(0, len(vector), 2 * SEGMENT_PAIRS):
        segment, square, max_bits = vector[start : start + 2 * SEGMENT_PAIRS], 0.0, np.int32(0)
        for j in range(len(segment)):
            square += np.float64(segment[j]) * segment[j]
            max_bits = max(max_bits, np.float32(abs(segment[j])).view(np.int32))  # Unlike a float's, this vectorizes.
        step = max(step, np.sqrt(square) / MAX_SEGMENT_NORM, np.int32(max_bits).view(np.float32) / max_code)
    return step


@row_reduction_kernel
def quantize_vector(vector: Array, step: float, codes: Array) -> tuple[float, float]:
    """Writes `vector / step`, rounded, to the int8 array `codes`. Returns the norms of the vector and of the error."""
    inverse, square, error_square = np.float32(1 / step), np.float32(0), np.float32(0)
    for j in range(len(vector)):
        scaled = vector[j] * inverse
        code = np.rint(scaled)
        codes[j] = np.int32(code)
        square, error_square = square + scaled * scaled, error_square + (scaled - code) * (scaled - code)
    return np.sqrt(square) * step, np.sqrt(error_square) * step


@row_reduction_kernel
def pack_query_words(pairs: Array, words: Array) -> None:
    """`pairs` is a query's int8 codes, viewed as int16."""
    for start in range(0, len(pairs), SEGMENT_PAIRS):
        segment, first_word, total = pairs[start : start + SEGMENT_PAIRS], start + start // SEGMENT_PAIRS, 0
        segment_words = words[first_word + 1 :]
        for pair in range(len(segment)):
            segment_words[pair] = (segment[pair] & 0xFFFF) * 0x10001
            total += np.int8(segment[pair]) + (segment[pair] >> 8)
        words[first_word] = (-CODE_OFFSET * total & 0xFFFF) * 0x10001
