"""Machine operations that Numba has no name for. They can be called from kernels only."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

BYTE, INT = ir.IntType(8), ir.IntType(32)


def operation(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    """A pointer to the element at a flat index of a contiguous array."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def repeated(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


@operation
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to fetch an element, by flat index, so that cache misses overlap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = address(context, builder, array, arguments[0], arguments[1], BYTE)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT(0), INT(3), INT(1)])

    return numba.void(array, numba.int64), emit


@operation
def load_word(typing: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `index` on, as one number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = address(context, builder, data, arguments[0], arguments[1], ir.IntType(64))
        return builder.load(pointer, align=1)

    return numba.uint64(data, numba.int64), emit


@operation
def copy_16_bytes(typing: Any, source: Any, start: Any, target: Any, to: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sixteen = ir.VectorType(BYTE, 16)
        loaded = builder.load(address(context, builder, source, arguments[0], arguments[1], sixteen), align=1)
        builder.store(loaded, address(context, builder, target, arguments[2], arguments[3], sixteen), align=1)

    return numba.void(source, numba.int64, target, numba.int64), emit


def _byte_test(comparison: str) -> Callable[..., Any]:
    def test(typing: Any, data: Any, start: Any, byte: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            line = address(context, builder, data, arguments[0], arguments[1], ir.VectorType(BYTE, 64))
            passes = builder.icmp_unsigned(comparison, builder.load(line, align=1), repeated(builder, arguments[2], 64))
            return builder.bitcast(passes, ir.IntType(64))

        return numba.uint64(data, numba.int64, numba.uint8), emit

    return operation(test)


# Each gives a bit for each of the 64 bytes from `start` on: how it compares with `byte`.
matching_bytes, bytes_up_to = _byte_test("=="), _byte_test("<=")


@operation
def lowest_bit(typing: Any, word: Any) -> Any:
    """Its place, or 64 if no bit is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(numba.uint64), emit


@operation
def set_bits(typing: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
