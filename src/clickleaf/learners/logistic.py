"""Logistic regression by stochastic gradient descent, with He et al.'s five learning-rate schedules."""

from typing import ClassVar, Self, get_args

import numpy as np

from clickleaf.config.training import Schedule
from clickleaf.learners.base import Examples, Learner, LearnerSpec, check_table
from clickleaf.learners.linear import (
    LOWEST_RATE,
    adagrad_step,
    entries,
    gradient,
    linear_logit,
    place,
    score_linear,
    step_scratch,
)
from clickleaf.runtime.arrays import F32, F64
from clickleaf.runtime.jit import kernel

PAPER_RATES: dict[Schedule, float] = {
    "per-coordinate": 0.1,
    "per-weight-sqrt": 0.01,
    "per-weight": 0.01,
    "global": 0.01,
    "constant": 0.0005,
}
_PRIOR_PRECISION, _FORGETTING = 10.0, 3.0
_PER_COORDINATE, _PER_WEIGHT_SQRT, _PER_WEIGHT, _GLOBAL, _CONSTANT = range(5)


class Logistic(Learner, tag="logistic"):
    table: F32
    """Each input's weight, and its sum of squared gradients or its count, as the schedule needs."""
    schedule: Schedule
    forgetting: float = 0.0
    """A tracker's L2 penalty on a weight, each time it is used: what it follows, such as a storm, also passes."""
    rows: int = 0

    most_passes: ClassVar[int] = 10

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        schedule = spec.config.schedule or ("constant" if spec.tracking else "per-coordinate")
        forgetting = _FORGETTING * _click_variance(spec.sample) if spec.tracking else 0.0
        return cls(spec.rates(PAPER_RATES[schedule]), spec.weights(2), schedule, forgetting)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        schedule = get_args(Schedule).index(self.schedule)
        _learn(self.table, self.rates, schedule, self.forgetting, self.rows - start, examples, start, stop)
        self.rows += stop - start

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        score_linear(self.table, examples, start, stop, logits)

    def spreads(self, examples: Examples) -> F64 | None:
        """A weight's precision grows by its squared gradients, whose expectation is x² p (1 - p)."""
        if self.schedule != "per-coordinate":
            return None
        variances = examples.values**2 / (_PRIOR_PRECISION + self.table[examples.hashes & (len(self.table) - 1), 1])
        return np.sqrt(np.diff(np.append(0, np.cumsum(variances, dtype=np.float64))[examples.offsets]))

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2)


def _click_variance(sample: Examples) -> float:
    clicks = sample.clicks.sum() + 0.5
    rate = clicks / (clicks + ((sample.trials - sample.clicks) / sample.kept_negatives).sum() + 0.5)
    return float(rate * (1 - rate))


@kernel(allocates=True)
def _learn(
    table: F32,
    rates: F32,
    schedule: int,
    forgetting: float,
    rows_before: int,
    examples: Examples,
    start: int,
    stop: int,
) -> None:
    scratch = step_scratch(examples, start, stop)
    for row in range(start, stop):
        slope = gradient(examples, row, linear_logit(table, examples, row))
        if schedule == _PER_COORDINATE:
            adagrad_step(table, rates, examples, row, slope, scratch)
        else:
            _scheduled_step(table, rates, schedule, forgetting, rows_before + row + 1, examples, row, slope)


@kernel()
def _scheduled_step(
    table: F32, rates: F32, schedule: int, forgetting: float, t: int, examples: Examples, row: int, slope: np.float32
) -> None:
    # These schedules ignore a gradient's size, so a heavy row gets no more than a Newton step.
    heavy = max(examples.trials[row] - 1, 0) * (examples.offsets[row + 1] - examples.offsets[row]) / 4
    for entry in entries(examples, row):
        at, rate = place(table, examples.hashes[entry]), rates[examples.fields[entry]]
        table[at, 1] += 1
        if schedule == _PER_WEIGHT_SQRT:
            rate /= np.sqrt(table[at, 1])
        elif schedule == _PER_WEIGHT:
            rate /= table[at, 1]
        elif schedule == _GLOBAL:
            rate /= np.float32(np.sqrt(t))
        rate = max(rate, LOWEST_RATE)
        penalty = forgetting * examples.trials[row] * table[at, 0]
        table[at, 0] -= rate / (1 + rate * heavy) * (slope * examples.values[entry] + penalty)
