"""Numbered tasks that several threads take from within one kernel, where Python's own queues would be too slow.

Tasks come in stages, and a stage begins once the one before it is done. Any thread takes any task, so a thread that
the system has set aside holds up only the task that it has begun.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from clickleaf.runtime.arrays import I64
from clickleaf.runtime.intrinsics import INT, address, operation
from clickleaf.runtime.jit import kernel

_TAKEN, _DONE = 0, 16  # on cache lines of their own
_WORD = ir.IntType(64)
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def share_tasks(work: Callable[[I64], None], threads: int) -> None:
    """Call `work(counters)` on so many threads. It is to do each `next_task`, and then `finish_task`."""
    counters = np.zeros(2 * _DONE, np.int64)

    def run() -> None:
        try:
            work(counters)
        except BaseException:
            counters[_TAKEN] = 1 << 62  # or the others would wait for its task for ever
            raise

    if threads == 1:
        return run()
    with ThreadPoolExecutor(threads - 1) as pool:
        helpers = [pool.submit(run) for _ in range(threads - 1)]
        run()
    for helper in helpers:
        helper.result()


@operation
def _load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(address(context, builder, array, arguments[0], arguments[1], _WORD), "acquire", 8)

    return numba.int64(array, numba.int64), emit


@operation
def _increment(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = address(context, builder, array, arguments[0], arguments[1], _WORD)
        builder.atomic_rmw("add", pointer, _WORD(1), "acq_rel")

    return numba.void(array, numba.int64), emit


@operation
def _increment_from(typing: Any, array: Any, index: Any, expected: Any) -> Any:
    """Whether it still had the expected value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, old = address(context, builder, array, arguments[0], arguments[1], _WORD), arguments[2]
        return builder.extract_value(builder.cmpxchg(pointer, old, builder.add(old, _WORD(1)), "acq_rel", "acquire"), 1)

    return numba.boolean(array, numba.int64, numba.int64), emit


@operation
def _give_way(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT, []), _YIELD), [])

    return numba.void(), emit


@kernel()
def next_task(counters: I64, rounds: int, first_stage: int, second_stage: int) -> tuple[int, int]:
    """A round, and a task's number in it. Each round has two stages of so many tasks. After the last, -1."""
    while True:
        task = _load(counters, _TAKEN)
        turn, number = divmod(task, first_stage + second_stage)
        if turn >= rounds:
            return -1, -1
        if _load(counters, _DONE) < task - number + first_stage * (number >= first_stage):
            _give_way()
        elif _increment_from(counters, _TAKEN, task):
            return turn, number


@kernel()
def finish_task(counters: I64) -> None:
    _increment(counters, _DONE)
