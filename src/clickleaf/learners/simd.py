"""Short vectors of float32 for kernels, with `+`, `-`, `*` and `/`.

Embeddings are a few floats long: too short for Numba's loop vectoriser, which would leave them scalar.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import models, overload, register_model

from clickleaf.runtime.arrays import F32, Array
from clickleaf.runtime.intrinsics import INT, address, operation, repeated
from clickleaf.runtime.jit import kernel

_FLOAT = ir.FloatType()


class Floats(numba.types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")

    @property
    def vector(self) -> Any:
        return ir.VectorType(_FLOAT, self.lanes)


@register_model(Floats)
class _InRegister(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Floats) -> None:
        super().__init__(manager, kind, kind.vector)


def _loader(kind: Floats) -> Callable[..., Any]:
    def load(typing: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(address(context, builder, array, arguments[0], arguments[1], kind.vector), align=4)

        return kind(array, numba.int64), emit

    return operation(load)


# Each takes a contiguous array and a flat index.
load4, load8, load16 = _loader(Floats(4)), _loader(Floats(8)), _loader(Floats(16))


@operation
def load_like(typing: Any, array: Any, index: Any, floats: Any) -> Any:
    """As many as `floats` has."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(address(context, builder, array, arguments[0], arguments[1], floats.vector), align=4)

    return floats(array, numba.int64, floats), emit


def _zeros(kind: Floats) -> Callable[..., Any]:
    def zeros(typing: Any) -> Any:
        return numba.core.typing.signature(kind), lambda *_: kind.vector(None)

    return operation(zeros)


zeros8, zeros16, zeros32 = _zeros(Floats(8)), _zeros(Floats(16)), _zeros(Floats(32))


@operation
def store(typing: Any, array: Any, index: Any, floats: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], address(context, builder, array, arguments[0], arguments[1], floats.vector), align=4
        )

    return numba.void(array, numba.int64, floats), emit


@operation
def total(typing: Any, floats: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{floats.lanes}f32"
        reduce = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_FLOAT, [_FLOAT, floats.vector]), name)
        return builder.call(reduce, [_FLOAT(-0.0), arguments[0]], fastmath=("reassoc",))

    return numba.float32(floats), emit


def _define(symbol: Any, instruction: str) -> None:
    """The right operand may be a scalar, which stands for itself in every lane."""

    @operation
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            other = arguments[1] if right == left else repeated(builder, arguments[1], left.lanes)
            return getattr(builder, instruction)(arguments[0], other, flags=("contract",))

        return left(left, right if right == left else numba.float32), emit

    overload(symbol)(lambda left, right: (lambda left, right: apply(left, right)) if isinstance(left, Floats) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _lanewise(builder: Any, name: str, kind: Floats, arguments: Any) -> Any:
    function_type = ir.FunctionType(kind.vector, [kind.vector] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{kind.lanes}f32")
    return builder.call(function, arguments)


@operation
def root(typing: Any, floats: Any) -> Any:
    return floats(floats), lambda context, builder, signature, arguments: _lanewise(builder, "sqrt", floats, arguments)


def _bound(name: str) -> Callable[..., Any]:
    def bound(typing: Any, floats: Any, limit: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _lanewise(builder, name, floats, [arguments[0], repeated(builder, arguments[1], floats.lanes)])

        return floats(floats, numba.float32), emit

    return operation(bound)


at_least, at_most = _bound("maxnum"), _bound("minnum")


def _rearrangement(order: Array) -> Callable[..., Any]:
    """Four vectors of 16 whose floats are those of four others, in this order."""

    def rearrange(typing: Any, vectors: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def pick(left: Any, right: Any, lanes: Iterable[int]) -> Any:
                chosen = list(map(int, lanes))
                return builder.shuffle_vector(left, right, ir.VectorType(INT, len(chosen))(chosen))

            a, b, c, d = cgutils.unpack_tuple(builder, arguments[0])
            halves = pick(a, b, range(32)), pick(c, d, range(32))
            return context.make_tuple(builder, vectors, [pick(*halves, lanes) for lanes in order.reshape(4, 16)])

        return vectors(vectors), emit

    return operation(rearrange)


# A square of four by four quads, with rows and columns exchanged.
transposed = _rearrangement(np.arange(64).reshape(4, 4, 4).swapaxes(0, 1))
# Sixteen quads as a vector of their first floats, one of their second, and so on; and back.
unzipped, zipped = _rearrangement(np.arange(64).reshape(16, 4).T), _rearrangement(np.arange(64).reshape(4, 16).T)


@kernel(allocates=True)
def aligned_zeros(count: int) -> F32:
    """Starting on a cache line, so that no vector of 16 straddles two."""
    padded = np.zeros(count + 16, np.float32)
    start = -np.int64(padded.ctypes.data) % 64 // 4
    return padded[start : start + count]
