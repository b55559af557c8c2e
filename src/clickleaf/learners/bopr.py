"""Bayesian online probit regression (Graepel et al., 2010): a mean and a variance for each weight."""

import math
from typing import Self

import numpy as np

from clickleaf.learners.base import Examples, Learner, LearnerSpec, check_table
from clickleaf.learners.linear import entries, fetch_ahead, gradient, place
from clickleaf.metrics import LOGIT_LIMIT
from clickleaf.runtime.arrays import F32, F64
from clickleaf.runtime.jit import kernel

_LEAST_VARIANCE = np.float32(1e-6)  # like the floor on a rate, it keeps old inputs learning
_FARTHEST = 7.0  # deviations; the normal's tail there is about as thin as the logit limit's


class Bopr(Learner, tag="bopr"):
    """`rates` are the prior variances, and the noise has variance 1. A variance of 0 stands for the prior's."""

    table: F32

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        return cls(spec.rates(0.01), spec.weights(2))

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.table, self.rates, examples, start, stop)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.rates, examples, start, stop, logits, np.empty(0))

    def spreads(self, examples: Examples) -> F64:
        logits, spreads = np.empty((2, examples.rows))
        _score(self.table, self.rates, examples, 0, examples.rows, logits, spreads)
        return np.asarray(spreads)

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2)


@kernel()
def _link(t: float) -> tuple[float, float, float]:
    """logit Φ(t), N(t) / Φ(t) and N(t) / Φ(-t). The small tail comes from erfc, which keeps its digits."""
    tail = 0.5 * math.erfc(abs(t) / math.sqrt(2))
    below, above = (tail, 1 - tail) if t < 0 else (1 - tail, tail)
    density = math.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    return math.log(below / above), density / below, density / above


@kernel()
def _probit(logit: float) -> float:
    """The inverse of `_link`, by Newton's method."""
    logit = min(max(logit, -LOGIT_LIMIT), LOGIT_LIMIT)
    t = math.copysign(min(abs(logit) / 1.6, math.sqrt(2 * abs(logit))), logit)
    for _ in range(3):
        reached, if_click, if_none = _link(t)
        t -= (reached - logit) / (if_click + if_none)
    return t


@kernel()
def _variance(table: F32, at: np.uint64, prior: np.float32) -> np.float32:
    return np.float32(table[at, 1] if table[at, 1] > 0 else prior)


@kernel()
def _belief(table: F32, priors: F32, examples: Examples, row: int, offset: float) -> tuple[float, float]:
    """t, and the variance that the weights give the sum."""
    mean = variance = np.float32(0)
    for entry in entries(examples, row):
        fetch_ahead(table, examples, entry)
        at, value = place(table, examples.hashes[entry]), examples.values[entry]
        mean += table[at, 0] * value
        variance += _variance(table, at, priors[examples.fields[entry]]) * value * value
    t = float(offset + mean / math.sqrt(1.0 + variance))
    return min(max(t, -_FARTHEST), _FARTHEST), float(variance)


@kernel()
def _score(table: F32, priors: F32, examples: Examples, start: int, stop: int, logits: F64, spreads: F64) -> None:
    base, offset = 0.0, 0.0
    for row in range(start, stop):
        if examples.base[row] != base:
            base, offset = examples.base[row], _probit(examples.base[row])
        t, variance = _belief(table, priors, examples, row, offset)
        logits[row], if_click, if_none = _link(t)
        if len(spreads):
            spreads[row] = (if_click + if_none) * math.sqrt(variance / (1 + variance))


@kernel()
def _learn(table: F32, priors: F32, examples: Examples, start: int, stop: int) -> None:
    """For a plain row `pull` is the paper's s v and `curvature` its w. Weights and sampling generalise them."""
    base, offset = 0.0, 0.0
    for row in range(start, stop):
        if examples.base[row] != base:
            base, offset = examples.base[row], _probit(examples.base[row])
        t, variance = _belief(table, priors, examples, row, offset)
        logit, if_click, if_none = _link(t)
        clicks, trials = examples.clicks[row], examples.trials[row]
        pull = -gradient(examples, row, logit) * (if_click + if_none)
        curvature = clicks * if_click * (if_click + t) + (trials - clicks) * if_none * (if_none - t)
        damping = 1 + max(1 - 1 / trials, 0.0) * curvature * variance / (1 + variance) if trials > 1 else 1.0
        mean_step = np.float32(pull / damping / math.sqrt(1 + variance))
        shrink = np.float32(curvature / damping / (1 + variance))
        for entry in entries(examples, row):
            at, value = place(table, examples.hashes[entry]), examples.values[entry]
            own = _variance(table, at, priors[examples.fields[entry]])
            table[at, 0] += own * value * mean_step
            table[at, 1] = max(own - own * own * value * value * shrink, min(own, _LEAST_VARIANCE))
