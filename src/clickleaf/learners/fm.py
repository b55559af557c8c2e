"""Factorization machine (Rendle, 2010): a linear model, plus the dot product of each pair's vectors."""

from typing import Self

import numpy as np
lazy from scipy import sparse

from clickleaf.data.batch import offsets_of
from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.embeddings import (
    DECAY,
    LEAST_SIGHTINGS,
    ROW,
    START_SIZE,
    Embedded,
    Embeddings,
    active_scratch,
    check_embeddings,
    find_active,
    new_embeddings,
    set_rates,
    sight,
    start_values,
)
from clickleaf.learners.linear import adagrad_step, gradient, linear_logit, step_scratch
from clickleaf.learners.simd import load8, store, total
from clickleaf.runtime.arrays import F32, F64, I64, Bools, require
from clickleaf.runtime.jit import kernel


class Fm(Embedded, tag="fm"):
    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        start = start_values(spec.config.factors or 8, 8, START_SIZE)
        rates = spec.rates(0.025)
        return cls(rates, spec.weights(2), new_embeddings(spec, start, 20), 0.1 * float(rates[0]))

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.table, self.rates, self.embeddings, self.vector_rate, examples, start, stop)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, examples, start, stop, logits)

    def tower(self, examples: Examples, fields: Bools) -> tuple[F32, F64]:
        """Each row's summed vector and logit from some fields alone.

        A whole row's logit is that of one side, plus that of the other, plus the dot product of their vectors.
        """
        kept, (vectors, _, sightings, paired, *_) = fields[examples.fields], self.embeddings
        offsets = offsets_of(kept)[examples.offsets]
        side = examples._replace(
            offsets=offsets, fields=examples.fields[kept], hashes=examples.hashes[kept], values=examples.values[kept]
        )
        active = (sightings[side.hashes & (len(sightings) - 1)] >= LEAST_SIGHTINGS) & (paired[side.fields] >= 0)
        entries = (side.values * active, side.hashes & (len(vectors) - 1), offsets)
        return sparse.csr_array(entries, (examples.rows, len(vectors))) @ vectors, self.logits(side)

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2 if learns else 1)
        width = self.embeddings.vectors.shape[-1]
        require(width > 0 and width % 8 == 0, "factors")
        check_embeddings(self.embeddings, fields, fields, width, learns)


@kernel()
def _pairs(vectors: F32, active: I64, values: F32, count: int, sums: F32) -> float:
    """Half of (the square of the sum) minus (the sum of the squares). Leaves the sum in `sums`."""
    result = np.float32(0)
    for lane in range(0, len(sums), 8):
        summed = squared = load8(vectors, 0) * 0
        for index in range(count):
            scaled = load8(vectors, active[index, ROW] * len(sums) + lane) * values[index]
            summed, squared = summed + scaled, squared + scaled * scaled
        store(sums, lane, summed)
        result += total(summed * summed - squared)
    return float(result) / 2


@kernel(allocates=True)
def _score(table: F32, embeddings: Embeddings, examples: Examples, start: int, stop: int, logits: F64) -> None:
    active, values = active_scratch(examples, start, stop)
    sums = np.empty(embeddings.vectors.shape[1], np.float32)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logits[row] = linear_logit(table, examples, row) + _pairs(embeddings.vectors, active, values, count, sums)


@kernel(allocates=True)
def _learn(
    table: F32, rates: F32, embeddings: Embeddings, rate: float, examples: Examples, start: int, stop: int
) -> None:
    active, values = active_scratch(examples, start, stop)
    sums, scratch = np.empty(embeddings.vectors.shape[1], np.float32), step_scratch(examples, start, stop)
    own_rates = scratch[1]
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logit = linear_logit(table, examples, row) + _pairs(embeddings.vectors, active, values, count, sums)
        slope = gradient(examples, row, logit)
        adagrad_step(table, rates, examples, row, slope, scratch)
        _step(embeddings, rate, active, values, count, sums, slope, own_rates)
        sight(embeddings, examples, row)


@kernel()
def _step(
    embeddings: Embeddings, rate: float, active: I64, values: F32, count: int, sums: F32, slope: np.float32, rates: F32
) -> None:
    """A vector's gradient is the slope times the sum of the others. Its rate goes by the whole sum, for speed."""
    vectors, square = embeddings.vectors, np.float32(0)
    for lane in range(0, len(sums), 8):
        square += total(load8(sums, lane) * load8(sums, lane)) * slope * slope / np.float32(len(sums))
    for index in range(count):
        rates[index] = square * values[index] * values[index]
    set_rates(embeddings, rate, active, count, rates)
    for lane in range(0, len(sums), 8):
        summed = load8(sums, lane)
        for index in range(count):
            at, value = active[index, ROW] * len(sums) + lane, values[index]
            vector = load8(vectors, at)
            store(vectors, at, vector - ((summed - vector * value) * (slope * value) + vector * DECAY) * rates[index])
