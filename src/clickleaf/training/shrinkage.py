"""How much of what a model has learned will drift away."""

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.metrics import level_shift, observed
from clickleaf.runtime.arrays import F64

_RUNS, _USUAL_DRIFT = 8, 0.1
_LASTING_SHARES = 0.7, 0.95  # the held-out rows show one stretch of drift, and too much trust costs an auction more


def lasting_share(validation: Batch, bias: float, term: F64) -> float:
    """How much of the model's effects, which are `term`, still held in the later, held-out rows.

    It is one Newton step from 1, in runs of rows that each have their own level, shrunk by how the runs disagree.
    """
    (slopes, curvatures), sampling = np.zeros((2, _RUNS)), (validation.kept_negatives, validation.coverage)
    for run, rows in enumerate(np.array_split(np.arange(len(validation)), _RUNS)):
        logits = bias + validation.offset[rows] + term[rows]
        clicks, trials = validation.clicks[rows], validation.trials[rows]
        p = observed(logits + level_shift(logits, clicks, trials, *sampling), *sampling)
        variances = p * (1 - p) * trials + 1e-12
        centred = term[rows] - np.average(term[rows], weights=variances)
        slopes[run], curvatures[run] = (clicks - p * trials) @ centred, variances @ centred**2
    step = slopes.sum() / (curvatures.sum() + 1e-9)
    error = np.square(slopes - step * curvatures).sum() / (curvatures.sum() + 1e-9) ** 2
    return float(np.clip(1 + step * _USUAL_DRIFT**2 / (_USUAL_DRIFT**2 + error), *_LASTING_SHARES))
