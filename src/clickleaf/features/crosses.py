"""Finding the crosses of two and three columns that a first model has missed."""

import threading
from bisect import insort
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import NamedTuple

import numpy as np

from clickleaf.features.rates import Cross, cross_keys
from clickleaf.features.table import RateTable, claim, fetch
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, U64
from clickleaf.runtime.jit import kernel

_STRENGTH = 4.0  # stronger than for codes: most of a key's effect is in the first model already
_LEAST_GAIN = 1.0  # in nats over the sample
_PAIRS_EXTENDED, _REDONE_AT_ONCE = 12, 8
_NEARLY = 0.8  # of the most that any other could gain, which is an old and so too high figure


class _Trial(NamedTuple):
    loss: float
    cross: Cross
    corrections: F32


@kernel()
def _correct(
    words: U64, slots: F32, keys: U64, residuals: F32, curvatures: F32, corrections: F32
) -> tuple[float, float]:
    """Correct each row's logit by its key's earlier residuals. Returns the log loss saved at the best
    multiple of those corrections, and that multiple.

    A row is scored before it is counted, so a key that only memorises gains nothing.
    """
    slope, curvature = 0.0, 1e-9
    for row in range(len(keys)):
        fetch(words, keys[min(row + 16, len(keys) - 1)])
        slot, _ = claim(words, keys[row])
        correction = corrections[row] = slots[slot, 2] / (slots[slot, 3] + np.float32(_STRENGTH))
        slope += correction * residuals[row]
        curvature += correction * correction * curvatures[row]
        slots[slot, 2] += residuals[row]
        slots[slot, 3] += curvatures[row]
    multiple = min(max(slope / curvature, 0.0), 2.0)
    return multiple * (slope - multiple * curvature / 2), multiple


def screen_crosses(
    keys: U64, columns: Sequence[int], residuals: F32, curvatures: F32, most: int, threads: int | None
) -> list[Cross]:
    """The best crosses of `columns`. `residuals` are clicks minus their expectation, `curvatures` the variance."""
    residuals, own = residuals.copy(), threading.local()

    def trial(cross: Cross) -> _Trial:
        if not hasattr(own, "table"):
            own.table = RateTable.empty(1, 0, keys=len(residuals))
        own.table.slots.fill(0)
        corrections, table = np.empty_like(residuals), own.table
        gain, multiple = _correct(table.words, table.slots, cross_keys(keys, cross), residuals, curvatures, corrections)
        return _Trial(-gain, cross, corrections * np.float32(multiple))

    def ranked(crosses: Iterable[Cross]) -> list[tuple[float, Cross]]:
        return sorted(pool.map(lambda cross: trial(cross)[:2], crosses))

    with ThreadPoolExecutor(parallel.thread_count(threads)) as pool:
        pairs = ranked(combinations(sorted(columns), 2))
        extended = [pair for loss, pair in pairs[:_PAIRS_EXTENDED] if -loss > _LEAST_GAIN]
        triples = {tuple(sorted((*pair, column))) for pair in extended for column in columns if column not in pair}
        queue = sorted(pairs + ranked(triples))
        chosen: list[Cross] = []
        # Greedy, so that ten variants of one cross do not crowd out the rest. Gains only fall, so few need redoing.
        while queue and len(chosen) < most and -queue[0][0] > _LEAST_GAIN:
            best, *others = sorted(pool.map(trial, [cross for _, cross in queue[:_REDONE_AT_ONCE]]))
            queue = sorted([*queue[_REDONE_AT_ONCE:], *(tried[:2] for tried in others)])
            if queue and best.loss > _NEARLY * queue[0][0]:
                insort(queue, best[:2])
            elif -best.loss > _LEAST_GAIN:
                chosen.append(best.cross)
                residuals -= 0.5 * best.corrections * curvatures
    return chosen
