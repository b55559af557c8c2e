"""Iterative parameter mixing (McDonald, Hall and Mann, 2010): copies learn apart, and are then averaged."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from clickleaf.learners.base import Examples, Learner
from clickleaf.runtime.arrays import F32, U16, Array
from clickleaf.runtime.jit import kernel


def mix(learner: Learner, copies: Iterable[Learner]) -> None:
    """A value becomes the mean over the copies that moved it, so that a rare input keeps all that it learned.

    Counts take the largest. The few rows of a copy's unfinished minibatch are not learned.
    """
    starts = list(_arrays(learner))
    changes = [np.zeros(start.size, np.float32) for start in starts]
    movers = [np.zeros(start.size, np.uint16) for start in starts]
    for copy in copies:
        for start, moved, change, count in zip(starts, _arrays(copy), changes, movers, strict=True):
            if start.dtype == np.float32:
                _add_changes(start.ravel(), np.require(moved.ravel(), requirements=["A", "W"]), change, count)
            else:
                np.maximum(start, moved, out=start)
        for name in (name for name in learner.__struct_fields__ if type(getattr(learner, name)) is int):
            setattr(learner, name, max(getattr(learner, name), getattr(copy, name)))
    for start, change, count in zip(starts, changes, movers, strict=True):
        if start.dtype == np.float32:
            _apply_changes(start.ravel(), change, count)


def _arrays(state: object) -> Iterator[Array]:
    if isinstance(state, np.ndarray):
        yield state
    elif isinstance(state, Learner | tuple) and not isinstance(state, Examples):
        for part in state if isinstance(state, tuple) else msgspec.structs.astuple(state):
            yield from _arrays(part)


@kernel()
def _add_changes(start: F32, moved: F32, changes: F32, movers: U16) -> None:
    for at in range(len(start)):
        changes[at] += moved[at] - start[at]
        movers[at] += moved[at] != start[at]


@kernel()
def _apply_changes(values: F32, changes: F32, movers: U16) -> None:
    for at in range(len(values)):
        values[at] += changes[at] / np.float32(max(movers[at], 1))
