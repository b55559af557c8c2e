"""Numbered tasks that several threads take from within one kernel, where Python's own queues would be too slow.

Tasks come in rounds of two stages, and a stage begins once the one before it is done. A thread prefers the same tasks
in each round, whose data its core still has. But it takes any, so one that the system has set aside holds up only the
task that it has begun.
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

_ROUNDS, _FIRST_STAGE, _SECOND_STAGE, _THREADS = range(4)
_APART = 16  # what changes is on cache lines of its own
_TAKEN, _DONE, _CLAIMS = _APART, 2 * _APART, 3 * _APART
_WORD = ir.IntType(64)
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def share_tasks(
    work: Callable[[I64, int], None], threads: int, rounds: int, first_stage: int, second_stage: int
) -> None:
    """Call `work(counters, thread)` on so many threads. It is to do each `next_task`, and then `finish_task`."""
    counters = np.zeros(_CLAIMS + _APART * (first_stage + second_stage), np.int64)
    counters[: _THREADS + 1] = rounds, first_stage, second_stage, threads

    def run(thread: int) -> None:
        try:
            work(counters, thread)
        except BaseException:
            counters[_TAKEN] = 1 << 62  # or the others would wait for its task for ever
            raise

    if threads == 1:
        return run(0)
    with ThreadPoolExecutor(threads - 1) as pool:
        helpers = [pool.submit(run, thread) for thread in range(1, threads)]
        run(0)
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
def next_task(counters: I64, thread: int) -> tuple[int, int]:
    """A round, and a task's number in it. After the last, -1."""
    first_stage, tasks = counters[_FIRST_STAGE], counters[_FIRST_STAGE] + counters[_SECOND_STAGE]
    while True:
        taken = _load(counters, _TAKEN)
        turn, number = divmod(taken, tasks)
        if turn >= counters[_ROUNDS]:
            return -1, -1
        start, stop = (0, first_stage) if number < first_stage else (first_stage, tasks)
        if _load(counters, _DONE) < taken - number + start:
            _give_way()
        elif _increment_from(counters, _TAKEN, taken):  # one of the stage's tasks is now kept for this thread
            for other in range(thread, thread + counters[_THREADS]):
                for task in range(start + other % counters[_THREADS], stop, counters[_THREADS]):
                    if _increment_from(counters, _CLAIMS + _APART * task, turn):
                        return turn, task


@kernel()
def finish_task(counters: I64) -> None:
    _increment(counters, _DONE)
