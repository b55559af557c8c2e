"""A request's deadline. Past it the caller has moved on, so the work is dropped and nothing is logged as ranked."""

import time
from contextvars import ContextVar

ARRIVED = "clickleaf.arrived"
"""In a request's scope: when its first bytes were read."""
HEADER = "deadline-ms"
_DEADLINE = ContextVar("deadline", default=float("inf"))


class DeadlineError(Exception):
    pass


def begin(arrived: float, seconds: float | None) -> None:
    _DEADLINE.set(arrived + (seconds or float("inf")))
    check()


def check() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise DeadlineError("The request's deadline has passed.")
