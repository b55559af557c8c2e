"""Finding the crosses of two and three columns that a first model has missed."""

import heapq
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from clickleaf.features.rates import Cross, cross_keys
from clickleaf.features.table import RateTable, claim, fetch
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, U64
from clickleaf.runtime.jit import kernel

_STRENGTH = 4.0  # stronger than for codes: most of a key's effect is in the first model already
_LEAST_GAIN = 1.0  # in nats over the sample
_PAIRS_EXTENDED = 12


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
    residuals = residuals.copy()

    def trial(crosses: Sequence[Cross], corrections: F32) -> list[tuple[float, Cross, float]]:
        table = RateTable.empty(1, 0, keys=len(residuals))
        results = []
        for cross in crosses:
            table.slots.fill(0)
            gain, multiple = _correct(
                table.words, table.slots, cross_keys(keys, cross), residuals, curvatures, corrections
            )
            results.append((-gain, cross, multiple))
        return results

    def ranked(crosses: list[Cross]) -> list[tuple[float, Cross]]:
        groups = (crosses[span] for span in parallel.spans(len(crosses), 32))
        trials = parallel.in_order(lambda group: trial(group, np.empty_like(residuals)), groups, threads)
        return sorted(result[:2] for group in trials for result in group)

    pairs = ranked(list(combinations(sorted(columns), 2)))
    extended = [pair for loss, pair in pairs[:_PAIRS_EXTENDED] if -loss > _LEAST_GAIN]
    triples = {tuple(sorted((*pair, column))) for pair in extended for column in columns if column not in pair}
    queue = sorted(pairs + ranked(sorted(triples)))
    chosen: list[Cross] = []
    corrections = np.empty_like(residuals)
    # Greedy, so that ten variants of one cross do not crowd out the rest. Gains only fall, so few need redoing.
    while queue and len(chosen) < most and -queue[0][0] > _LEAST_GAIN:
        loss, cross, multiple = trial([heapq.heappop(queue)[1]], corrections)[0]
        if queue and loss > queue[0][0]:
            heapq.heappush(queue, (loss, cross))
        elif -loss > _LEAST_GAIN:
            chosen.append(cross)
            residuals -= 0.5 * multiple * corrections * curvatures
    return chosen
