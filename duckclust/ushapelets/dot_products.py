"""Sliding dot products of two shapelets with a block of series, directly or by FFT.

One vector holds the same position of LANES series. A *pair* is two shapelets, interleaved and zero-padded, so that one
complex FFT transforms both. The output is interleaved too, with PAIR_WIDTH floats for each window.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.simd import LANES, load, splat, store
from duckclust.ushapelets.codegen import disable_unrolling

PAIR_WIDTH = 2 * LANES  # One vector for each shapelet of a pair, or for the real and imaginary parts.
TILE_SIZE = 6  # Windows per iteration: 12 accumulators and 3 operands fit in 16 vector registers.
FFT_BLOCK_SIZE = 256  # An FFT of this size runs within the L1 cache.


@nonallocating_kernel
def compute_direct_dot_products(
    series: Array,
    pair: Array,
    length: int,
    first_window: int,
    end_window: int,
    window_stride: int,
    point_stride: int,
    out: Array,
) -> None:
    """Writes the dot products of `pair` with windows `first_window` to `end_window`, rounded up to a whole tile.

    Windows start `window_stride` floats apart, and the points of a window are `point_stride` floats apart.
    """
    disable_unrolling()
    for window in range(first_window, end_window, TILE_SIZE):
        a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat(0)
        offset = window * window_stride
        for i in range(length):
            a, b = splat(pair[np.uintp(2 * i)]), splat(pair[np.uintp(2 * i + 1)])
            x = load(series, offset)
            a0, b0 = a0 + a * x, b0 + b * x
            x = load(series, offset + window_stride)
            a1, b1 = a1 + a * x, b1 + b * x
            x = load(series, offset + 2 * window_stride)
            a2, b2 = a2 + a * x, b2 + b * x
            x = load(series, offset + 3 * window_stride)
            a3, b3 = a3 + a * x, b3 + b * x
            x = load(series, offset + 4 * window_stride)
            a4, b4 = a4 + a * x, b4 + b * x
            x = load(series, offset + 5 * window_stride)
            a5, b5 = a5 + a * x, b5 + b * x
            offset += point_stride
        offset = window * PAIR_WIDTH
        for total in (a0, b0, a1, b1, a2, b2, a3, b3, a4, b4, a5, b5):
            store(out, offset, total)
            offset += LANES


class FftPlan(NamedTuple):
    """The lookup tables for an FFT whose size is a power of two."""

    bit_reversal: Array
    twiddles: Array  # From index 6 * (h + j): w, w^2 and w^3, for w = exp(2 pi i j / 4h).
    ones: Array  # The factors that leave a spectrum unchanged.


@cache
def get_fft_plan(size: int) -> FftPlan:
    order = np.zeros(1, np.int64)
    while len(order) < size:
        order = np.concatenate([2 * order, 2 * order + 1])
    indices = np.arange(size).clip(1)
    h = 2 ** np.floor(np.log2(indices))
    twiddles = np.exp(0.5j * np.pi * np.outer((indices - h) / h, [1, 2, 3])).astype(np.complex64)
    return FftPlan(order, twiddles.ravel().view(np.float32), np.ones(size, np.complex64).view(np.float32))


def compute_pair_spectra(pairs: Array, plan: FftPlan) -> Array:
    """Returns the spectra of the complex64 `pairs` in bit-reversed order, for `compute_fft_dot_products`."""
    size = len(plan.bit_reversal)
    # Padded here, because np.fft's padding uses a code path that is not vectorized.
    padded: Array = np.zeros((len(pairs), size), np.complex64)
    padded[:, : pairs.shape[1]] = pairs[:, :size]
    return np.fft.ifft(padded, out=padded).take(plan.bit_reversal, axis=1).view(np.float32)


@inline_kernel
def _multiply_complex(data: Array, point: int, factors: Array, offset: int) -> tuple[Any, Any]:
    """Returns the complex vector at `point` of `data`, times the complex scalar at `offset` of `factors`."""
    real, imag = load(data, point * PAIR_WIDTH), load(data, point * PAIR_WIDTH + LANES)
    cos, sin = splat(factors[np.uintp(offset)]), splat(factors[np.uintp(offset + 1)])
    return real * cos - imag * sin, real * sin + imag * cos


@inline_kernel
def _store_butterfly(a: Any, b: Any, c: Any, d: Any, data: Array, point: int, h: int) -> None:
    """Stores the radix-4 butterfly of four complex vectors at `point` + (0, h, 2h, 3h) of `data`."""
    offset, step = point * PAIR_WIDTH, h * PAIR_WIDTH
    sum_real, sum_imag, other_real, other_imag = a[0] + b[0], a[1] + b[1], c[0] + d[0], c[1] + d[1]
    store(data, offset, sum_real + other_real)
    store(data, offset + LANES, sum_imag + other_imag)
    store(data, offset + 2 * step, sum_real - other_real)
    store(data, offset + 2 * step + LANES, sum_imag - other_imag)
    diff_real, diff_imag, other_real, other_imag = a[0] - b[0], a[1] - b[1], c[0] - d[0], c[1] - d[1]
    store(data, offset + step, diff_real - other_imag)
    store(data, offset + step + LANES, diff_imag + other_real)
    store(data, offset + 3 * step, diff_real + other_imag)
    store(data, offset + 3 * step + LANES, diff_imag - other_real)


@nonallocating_kernel
def compute_fft_dot_products(spectrum: Array, factors: Array, plan: FftPlan, out: Array) -> None:
    """Writes the radix-4 inverse FFT of `spectrum * factors`, both in bit-reversed order, to `out`."""
    disable_unrolling()
    size, twiddles = len(plan.bit_reversal), plan.twiddles
    block_size, h = min(size, FFT_BLOCK_SIZE), to_runtime_int(4)
    for start in range(0, size, block_size):
        end = start + block_size
        for p in range(start, end, 4):
            a = _multiply_complex(spectrum, p, factors, 2 * p)
            b = _multiply_complex(spectrum, p + 1, factors, 2 * p + 2)
            c = _multiply_complex(spectrum, p + 2, factors, 2 * p + 4)
            d = _multiply_complex(spectrum, p + 3, factors, 2 * p + 6)
            _store_butterfly(a, b, c, d, out, p, to_runtime_int(1))
        h = to_runtime_int(4)
        while end % (4 * h) == 0:  # Depth first: each stage runs while its inputs are still in the cache.
            for group in range(end - max(block_size, 4 * h), end, 4 * h):
                for j in range(h):
                    p, w = group + j, 6 * (h + j)
                    a = (load(out, p * PAIR_WIDTH), load(out, p * PAIR_WIDTH + LANES))
                    b = _multiply_complex(out, p + h, twiddles, w + 2)
                    c = _multiply_complex(out, p + 2 * h, twiddles, w)
                    d = _multiply_complex(out, p + 3 * h, twiddles, w + 4)
                    _store_butterfly(a, b, c, d, out, p, h)
            h *= 4
    if h < size:  # An odd power of two needs a final radix-2 stage.
        for j in range(h):
            real, imag = load(out, j * PAIR_WIDTH), load(out, j * PAIR_WIDTH + LANES)
            other = _multiply_complex(out, j + h, twiddles, 6 * (h + j) + 2)
            store(out, j * PAIR_WIDTH, real + other[0])
            store(out, j * PAIR_WIDTH + LANES, imag + other[1])
            store(out, (j + h) * PAIR_WIDTH, real - other[0])
            store(out, (j + h) * PAIR_WIDTH + LANES, imag - other[1])


@inline_kernel
def correct_wraparound(series: Array, pair: Array, length: int, fft_size: int, end_window: int, out: Array) -> None:
    """Corrects the windows before `end_window` that extend past `fft_size`, where the circular convolution wraps."""
    for window in range(fft_size - length + 1, end_window):
        a, b = load(out, window * PAIR_WIDTH), load(out, window * PAIR_WIDTH + LANES)
        for i in range(fft_size - window, length):
            correction = load(series, (window + i) * LANES) - load(series, (window + i - fft_size) * LANES)
            a, b = a + splat(pair[np.uintp(2 * i)]) * correction, b + splat(pair[np.uintp(2 * i + 1)]) * correction
        store(out, window * PAIR_WIDTH, a)
        store(out, window * PAIR_WIDTH + LANES, b)


@nonallocating_kernel
def compute_series_spectrum(series: Array, plan: FftPlan, scratch: Array, spectrum: Array) -> None:
    """Writes the FFT of `series` in bit-reversed order. For real input it is the conjugate of the inverse FFT."""
    order = plan.bit_reversal
    for p in range(len(order)):
        store(spectrum, p * PAIR_WIDTH, load(series, order[p] * LANES))
        store(spectrum, p * PAIR_WIDTH + LANES, splat(0))
    compute_fft_dot_products(spectrum, plan.ones, plan, scratch)
    for p in range(len(order)):
        store(spectrum, p * PAIR_WIDTH, load(scratch, order[p] * PAIR_WIDTH))
        store(spectrum, p * PAIR_WIDTH + LANES, splat(0) - load(scratch, order[p] * PAIR_WIDTH + LANES))
