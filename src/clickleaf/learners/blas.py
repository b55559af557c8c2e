"""Keeping BLAS on the calling thread: our matrices are small, and its own threads would spin against ours."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_counts_before: list[int] = []
_users = 0


@functools.cache
def _libraries() -> list[Any]:
    import scipy.linalg.cython_blas  # noqa: F401  (the BLAS that Numba calls)
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Unlike threadpoolctl's own limit, it may be entered from several threads at once."""
    global _users
    with _lock:
        if not _users:
            _counts_before[:] = [library.get_num_threads() for library in _libraries()]
            _set([1] * len(_counts_before))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _set(_counts_before)


def _set(counts: list[int]) -> None:
    from threadpoolctl import OpenBLASController

    for library, count in zip(_libraries(), counts, strict=True):
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()  # or it would ignore every thread but the first to call
