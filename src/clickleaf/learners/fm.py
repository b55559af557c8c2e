"""Factorization machine (Rendle, 2010): a linear model, plus the dot product of each pair's vectors."""

from typing import ClassVar, Self

import msgspec
import numpy as np

from clickleaf.arrays import F32, F64, I64, require
from clickleaf.jit import kernel
from clickleaf.learners.base import Blueprint, Examples, Learner, check_table
from clickleaf.learners.embeddings import (
    Embeddings,
    check_embeddings,
    find_active,
    most_inputs,
    new_embeddings,
    sight,
    start_values,
    vector_rate,
    without_squares,
)
from clickleaf.learners.linear import adagrad_step, gradient, linear_logit
from clickleaf.learners.simd import load8, store, total

START_SIZE = 0.02
DECAY = np.float32(0.01)
"""The L2 penalty on a vector, each time it is used."""


class Factorized(Learner):
    """What FM and FFM have in common."""

    table: F32
    embeddings: Embeddings
    vector_rate: float

    most_passes: ClassVar[int] = 10
    most_trees: ClassVar[int] = 30

    def snapshot(self) -> Self:
        return msgspec.structs.replace(
            self, table=self.table[:, :1].copy(), embeddings=without_squares(self.embeddings)
        )

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2 if learns else 1)


class Fm(Factorized, tag="fm"):
    @classmethod
    def create(cls, blueprint: Blueprint) -> Self:
        start = start_values(blueprint.config.factors or 8, 8, START_SIZE)
        rates = blueprint.rates(0.025)
        return cls(rates, blueprint.weights(2), new_embeddings(blueprint, start, 20), 0.1 * float(rates[0]))

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(
            self.table,
            self.rates,
            self.embeddings,
            self.vector_rate,
            examples,
            start,
            stop,
            most_inputs(examples, start, stop),
        )

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, examples, start, stop, most_inputs(examples, start, stop), logits)

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        width = self.embeddings.vectors.shape[-1]
        require(width % 8 == 0, "factors")
        check_embeddings(self.embeddings, fields, fields, width, learns)


@kernel()
def _pairs(vectors: F32, active: I64, values: F32, count: int, sums: F32) -> float:
    """Half of (the square of the sum) minus (the sum of the squares). Leaves the sum in `sums`."""
    result = np.float32(0)
    for lane in range(0, len(sums), 8):
        summed = squared = load8(vectors, 0) * 0
        for index in range(count):
            scaled = load8(vectors, active[index, 0] + lane) * values[index]
            summed, squared = summed + scaled, squared + scaled * scaled
        store(sums, lane, summed)
        result += total(summed * summed - squared)
    return float(result) / 2


@kernel(allocates=True)
def _score(
    table: F32, embeddings: Embeddings, examples: Examples, start: int, stop: int, most: int, logits: F64
) -> None:
    active, values = np.empty((most + 1, 3), np.int64), np.empty(most + 1, np.float32)
    sums = np.empty(embeddings.vectors.shape[1], np.float32)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logits[row] = linear_logit(table, examples, row) + _pairs(embeddings.vectors, active, values, count, sums)


@kernel(allocates=True)
def _learn(
    table: F32, rates: F32, embeddings: Embeddings, rate: float, examples: Examples, start: int, stop: int, most: int
) -> None:
    active, values = np.empty((most + 1, 3), np.int64), np.empty(most + 1, np.float32)
    vectors = embeddings.vectors
    sums = np.empty(vectors.shape[1], np.float32)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logit = linear_logit(table, examples, row) + _pairs(vectors, active, values, count, sums)
        slope = gradient(examples, row, logit)
        adagrad_step(table, rates, examples, row, slope)
        _step(embeddings, np.float32(rate), active, values, count, sums, slope)
        sight(embeddings, examples, row)


@kernel()
def _step(
    embeddings: Embeddings, rate: np.float32, active: I64, values: F32, count: int, sums: F32, slope: np.float32
) -> None:
    vectors = embeddings.vectors
    for index in range(count):
        at, value = active[index, 0], values[index]
        square = np.float32(0)
        for lane in range(0, len(sums), 8):
            step = (load8(sums, lane) - load8(vectors, at + lane) * value) * (slope * value)
            square += total(step * step)
        own_rate = vector_rate(embeddings, active[index, 2], rate, square / np.float32(len(sums)))
        for lane in range(0, len(sums), 8):
            vector = load8(vectors, at + lane)
            step = (load8(sums, lane) - vector * value) * (slope * value) + vector * DECAY
            store(vectors, at + lane, vector - step * own_rate)
