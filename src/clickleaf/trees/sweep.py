"""The innermost loop of tree scoring, in vector instructions.

Each row holds one byte: the first leaf under the node that it stands on. Visiting the splits in preorder, the
rows that stand on a split and pass its test move to the first leaf of its right child. A whole block of rows
stays in registers for a whole tree, which Numba's own vectoriser does not manage; LLVM fits the vectors to
whatever width the processor has.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from clickleaf.runtime.intrinsics import BYTE, INT, address, operation, repeated
from clickleaf.trees.layout import LANE

BLOCK = 256
_BLOCK_OF_BYTES = ir.VectorType(BYTE, BLOCK)


@operation
def sweep(typing: Any, lanes: Any, tests: Any, links: Any, start: Any, stop: Any, out: Any) -> Any:
    """Write to `out` the leaf of each of BLOCK rows, in the tree of splits `start` to `stop`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def at(argument: int, index: Any, stride: int, offset: int, pointee: Any) -> Any:
            flat = builder.add(builder.mul(index, index.type(stride)), index.type(offset))
            return address(context, builder, signature.args[argument], arguments[argument], flat, pointee)

        one = arguments[3].type(1)
        standing = cgutils.alloca_once_value(builder, _BLOCK_OF_BYTES(None))
        with cgutils.for_range_slice(builder, arguments[3], arguments[4], one) as (split, _):
            test = (builder.load(at(1, split, 8, offset, BYTE)) for offset in range(5))
            add, mask, limit, first_leaf, right_leaf = (repeated(builder, byte, BLOCK) for byte in test)
            lane = builder.sext(builder.load(at(2, split, 3, LANE, INT)), split.type)
            values = builder.load(at(0, lane, BLOCK, 0, _BLOCK_OF_BYTES), align=1)
            passes = builder.icmp_unsigned(">", builder.and_(builder.add(values, add), mask), limit)
            leaves = builder.load(standing)
            moves = builder.and_(passes, builder.icmp_unsigned("==", leaves, first_leaf))
            builder.store(builder.select(moves, right_leaf, leaves), standing)
        builder.store(builder.load(standing), at(5, one, 0, 0, _BLOCK_OF_BYTES), align=1)

    return numba.void(lanes, tests, links, numba.int64, numba.int64, out), emit
