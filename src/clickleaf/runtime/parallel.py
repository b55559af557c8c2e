"""Threads whose results come back in order, so that no result depends on their number."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import chain, islice
lazy import ctypes

_AHEAD = 3
_MOST_THREADS = ContextVar("most threads", default=1024)


def thread_count(requested: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(requested or cores, _MOST_THREADS.get())


@contextmanager
def at_most(threads: int) -> Iterator[None]:
    """For work that has only its share of a machine, whatever it asks for."""
    token = _MOST_THREADS.set(threads)
    try:
        yield
    finally:
        _MOST_THREADS.reset(token)


def in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Iterator[Result]:
    """`map` on threads, never more than a few items ahead of the consumer."""
    threads = thread_count(threads)
    items = iter(items)
    first = list(islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(function, chain(first, items))
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[Result]] = deque(pool.submit(function, item) for item in first)
    del first
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def ahead[Item](items: Iterable[Item], threads: int | None) -> Iterator[Item]:
    """The same items, made a few in advance on another thread, so that a serial consumer does nothing else."""
    if thread_count(threads) == 1:
        yield from items
        return
    boxed, context, pool = zip(items, strict=True), copy_context(), ThreadPoolExecutor(1)

    def advance() -> tuple[Item] | None:
        return context.run(lambda: next(boxed, None))

    coming = deque(pool.submit(advance) for _ in range(_AHEAD))
    try:
        while box := coming.popleft().result():
            coming.append(pool.submit(advance))
            yield box[0]
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int | None
) -> list[Result]:
    """`map` of a few long jobs, which share the threads among them."""
    share = max(thread_count(threads) // max(len(items), 1), 1)

    def run(item: Item) -> Result:
        with at_most(share):
            return function(item)

    return list(in_order(run, items, threads))


def spans(rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def die_with_parent() -> None:
    """So that `kill -9` of a stream or server leaves nothing behind that holds its port or writes in its folder."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def stop_on_signals(stopping: threading.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
