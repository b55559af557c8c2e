"""FTRL-Proximal (McMahan et al., 2013): per-coordinate rates, with an L1 penalty that leaves weights at 0."""

from typing import ClassVar, Self

import msgspec

from clickleaf.learners.base import Examples, Learner, LearnerSpec, check_table
from clickleaf.learners.linear import ftrl_step, gradient, linear_logit, score_linear, step_scratch
from clickleaf.runtime.arrays import F32, F64, require
from clickleaf.runtime.jit import kernel


class Ftrl(Learner, tag="ftrl"):
    table: F32
    l1: float
    l2: float

    most_passes: ClassVar[int] = 10

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        return cls(spec.rates(0.1), spec.weights(4), spec.config.l1, spec.config.l2)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.table, self.rates, self.l1, self.l2, examples, start, stop)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        score_linear(self.table, examples, start, stop, logits)

    def snapshot(self) -> Self:
        return msgspec.structs.replace(self, table=self.table[:, :1].copy())

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 1)
        require(not learns or self.table.shape[1] == 4, "weights")


@kernel(allocates=True)
def _learn(table: F32, rates: F32, l1: float, l2: float, examples: Examples, start: int, stop: int) -> None:
    scratch = step_scratch(examples, start, stop)
    for row in range(start, stop):
        ftrl_step(
            table, rates, l1, l2, examples, row, gradient(examples, row, linear_logit(table, examples, row)), scratch
        )
