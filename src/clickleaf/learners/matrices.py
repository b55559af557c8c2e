"""Products of small float32 matrices.

Not by BLAS, whose rounding depends on a row's place in the batch and on its threads. OpenBLAS also takes some recent
processors for older ones, and is then half as fast as this.
"""

from typing import Any

import numpy as np
from numba.core.codegen import get_host_cpu_features

from clickleaf.learners.simd import at_least, load_like, store, zeros8, zeros16, zeros32
from clickleaf.runtime.arrays import F32, unsigned
from clickleaf.runtime.jit import kernel

SPARE = 16
"""The floats that must follow a right-hand factor, so that a vector can be loaded from any of its values."""
_ROWS = 8
# Two vectors side by side need 16 registers for their sums, which only AVX-512 has to spare.
_NARROW, _WIDE = (16, 32) if "+avx512f" in get_host_cpu_features() else (8, 8)
_zeros = {8: zeros8, 16: zeros16, 32: zeros32}
_narrow_zeros, _wide_zeros = _zeros[_NARROW], _zeros[_WIDE]


@kernel(allocates=True)
def new_matrix(rows: int, columns: int) -> F32:
    """Unfilled, starting on a cache line, and with its spare floats."""
    padded = np.empty(rows * columns + 2 * SPARE, np.float32)
    start = -np.int64(padded.ctypes.data) % 64 // 4
    return padded[start : start + rows * columns].reshape(rows, columns)


@kernel()
def transpose(matrix: F32, out: F32) -> None:
    rows, columns = unsigned(matrix.shape[0]), unsigned(matrix.shape[1])
    for column in range(columns):
        for row in range(rows):
            out[column, row] = matrix[row, column]


@kernel()
def _multiply_tile(left: F32, first: int, right: F32, column: int, zeros: Any) -> tuple[Any, ...]:
    """Eight rows by one vector, in registers. Rows and lanes past the last are computed too, and go unused."""
    last, columns = len(left) - 1, right.shape[1]
    a = b = c = d = e = f = g = h = zeros
    r0, r1, r2, r3 = left[first], left[min(first + 1, last)], left[min(first + 2, last)], left[min(first + 3, last)]
    r4, r5 = left[min(first + 4, last)], left[min(first + 5, last)]
    r6, r7 = left[min(first + 6, last)], left[min(first + 7, last)]
    for at in range(len(right)):
        w = load_like(right, at * columns + column, zeros)
        a, b, c, d = a + w * r0[at], b + w * r1[at], c + w * r2[at], d + w * r3[at]
        e, f, g, h = e + w * r4[at], f + w * r5[at], g + w * r6[at], h + w * r7[at]
    return a, b, c, d, e, f, g, h


@kernel()
def _multiply_wide(left: F32, first: int, right: F32, column: int, added: F32, floor: np.float32, out: F32) -> None:
    zeros = _wide_zeros()
    a, b, c, d, e, f, g, h = _multiply_tile(left, first, right, column, zeros)
    extra, step = load_like(added, column, zeros) if len(added) else zeros, right.shape[1]
    at = first * step + column
    store(out, at, at_least(a + extra, floor))
    store(out, at + step, at_least(b + extra, floor))
    store(out, at + 2 * step, at_least(c + extra, floor))
    store(out, at + 3 * step, at_least(d + extra, floor))
    store(out, at + 4 * step, at_least(e + extra, floor))
    store(out, at + 5 * step, at_least(f + extra, floor))
    store(out, at + 6 * step, at_least(g + extra, floor))
    store(out, at + 7 * step, at_least(h + extra, floor))


@kernel(allocates=True)
def multiply(left: F32, right: F32, added: F32, floor: np.float32, out: F32) -> None:
    """`out = max(left @ right + added, floor)`. `left` may be a transposed view, and `added` empty."""
    tile, (rows, columns), zeros = np.empty(_NARROW, np.float32), out.shape, _narrow_zeros()
    for first in range(0, rows, _ROWS):
        wide = columns // _WIDE * _WIDE if first + _ROWS <= rows else 0
        for column in range(0, wide, _WIDE):
            _multiply_wide(left, first, right, column, added, floor, out)
        for column in range(wide, columns, _NARROW):
            extra = load_like(added, column, zeros) if len(added) else zeros
            for row, sums in enumerate(_multiply_tile(left, first, right, column, zeros)):
                if first + row < rows and column + _NARROW <= columns:
                    store(out, (first + row) * columns + column, at_least(sums + extra, floor))
                elif first + row < rows:
                    store(tile, 0, at_least(sums + extra, floor))
                    for lane in range(columns - column):
                        out[first + row, column + lane] = tile[lane]
