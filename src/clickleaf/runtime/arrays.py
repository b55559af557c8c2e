"""Names for array types, and the check that an allocation will fit."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import psutil

from clickleaf.runtime.errors import InputError

Array = NDArray[Any]
Bools = NDArray[np.bool_]
F32 = NDArray[np.float32]
F64 = NDArray[np.float64]
I32 = NDArray[np.int32]
I64 = NDArray[np.int64]
U8 = NDArray[np.uint8]
U16 = NDArray[np.uint16]
U32 = NDArray[np.uint32]
U64 = NDArray[np.uint64]
Spans = tuple[Array, Array, U8]
"""Texts, as where each starts and stops in some bytes."""

# Casts for kernels, where either is just an integer. An unsigned index spares the check for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)


def allocate(shape: tuple[int, ...], dtype: DTypeLike, what: str, advice: str) -> Array:
    """Zeros that start on a cache line. Refuses what the system would grant now and kill us for later."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed > 2**28:
        available = psutil.virtual_memory().available
        if needed > available:
            raise InputError(
                f"{what} needs {needed / 2**30:,.1f} GB of memory, and {available / 2**30:,.1f} GB is free. {advice}"
            )
    padded = np.zeros(needed + 64, np.uint8)
    start = -padded.ctypes.data % 64
    return padded[start : start + needed].view(dtype).reshape(shape)


def require(condition: object, what: str) -> None:
    """Check stored state before a kernel, which checks no bounds, may see it."""
    if not condition:
        raise ValueError(f"inconsistent {what}")


def within(indices: Array, stop: int) -> bool:
    return indices.size == 0 or bool(indices.min() >= 0 and indices.max() < stop)
