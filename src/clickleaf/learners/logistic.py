"""Logistic regression by stochastic gradient descent, with He et al.'s five learning-rate schedules."""

from typing import ClassVar, Self, get_args

import numpy as np

from clickleaf.arrays import F32, F64
from clickleaf.config import Schedule
from clickleaf.jit import kernel
from clickleaf.learners.base import Blueprint, Examples, Learner, check_table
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

PAPER_RATES: dict[Schedule, float] = {
    "per-coordinate": 0.1,
    "per-weight-sqrt": 0.01,
    "per-weight": 0.01,
    "global": 0.01,
    "constant": 0.0005,
}
_PRIOR_PRECISION = 10.0
_PER_COORDINATE, _PER_WEIGHT_SQRT, _PER_WEIGHT, _GLOBAL, _CONSTANT = range(5)


class Logistic(Learner, tag="logistic"):
    table: F32
    """Each input's weight, and its sum of squared gradients or its count, as the schedule needs."""
    schedule: Schedule
    rows: int = 0

    most_passes: ClassVar[int] = 10

    @classmethod
    def create(cls, blueprint: Blueprint) -> Self:
        schedule = blueprint.config.schedule or ("constant" if blueprint.tracking else "per-coordinate")
        return cls(blueprint.rates(PAPER_RATES[schedule]), blueprint.weights(2), schedule)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(
            self.table, self.rates, get_args(Schedule).index(self.schedule), self.rows - start, examples, start, stop
        )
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


@kernel(allocates=True)
def _learn(table: F32, rates: F32, schedule: int, rows_before: int, examples: Examples, start: int, stop: int) -> None:
    scratch = step_scratch(examples, start, stop)
    for row in range(start, stop):
        slope = gradient(examples, row, linear_logit(table, examples, row))
        if schedule == _PER_COORDINATE:
            adagrad_step(table, rates, examples, row, slope, scratch)
        else:
            _scheduled_step(table, rates, schedule, rows_before + row + 1, examples, row, slope)


@kernel()
def _scheduled_step(
    table: F32, rates: F32, schedule: int, t: int, examples: Examples, row: int, slope: np.float32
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
        table[at, 0] -= rate / (1 + rate * heavy) * slope * examples.values[entry]
