"""Short vectors of float32 for kernels, with `+`, `-` and `*`.

Embeddings are a few floats long: too short for Numba's loop vectoriser, which would leave them scalar.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import models, overload, register_model

from clickleaf.intrinsics import INT, address, operation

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
            return builder.load(address(context, builder, array, *arguments, kind.vector), align=4)

        return kind(array, numba.int64), emit

    return operation(load)


# Each takes a contiguous array and a flat index.
load4, load8, load16 = _loader(Floats(4)), _loader(Floats(8)), _loader(Floats(16))


@operation
def store(typing: Any, array: Any, index: Any, floats: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], address(context, builder, array, *arguments[:2], floats.vector), align=4)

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
            other = arguments[1]
            if right != left:
                other = builder.insert_element(left.vector(ir.Undefined), other, INT(0))
                other = builder.shuffle_vector(other, other, ir.VectorType(INT, left.lanes)(None))
            return getattr(builder, instruction)(arguments[0], other, flags=("contract",))

        return left(left, right if right == left else numba.float32), emit

    overload(symbol)(lambda left, right: (lambda left, right: apply(left, right)) if isinstance(left, Floats) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
