"""Field-aware factorization machine (Juan et al., 2016): an input has a vector for each field that it meets."""

from typing import Self

import numpy as np

from clickleaf.arrays import F32, F64, I64, require
from clickleaf.jit import kernel
from clickleaf.learners.base import Blueprint, Examples
from clickleaf.learners.embeddings import (
    Embeddings,
    check_embeddings,
    find_active,
    most_inputs,
    new_embeddings,
    sight,
    start_values,
    vector_rate,
)
from clickleaf.learners.fm import DECAY, START_SIZE, Factorized
from clickleaf.learners.linear import adagrad_step, gradient, linear_logit
from clickleaf.learners.simd import load4, load16, store, total


class Ffm(Factorized, tag="ffm"):
    """An input's vectors lie end to end, `stride` floats apart, so that its whole update is vector arithmetic."""

    stride: int

    @classmethod
    def create(cls, blueprint: Blueprint) -> Self:
        one = start_values(blueprint.config.factors or 4, 4, START_SIZE)
        every = np.tile(one, max(int(blueprint.paired.max()) + 1, 1))
        embeddings = new_embeddings(blueprint, np.pad(every, (0, -len(every) % 16)), 18)
        rates = blueprint.rates(0.018)
        return cls(rates, blueprint.weights(2), embeddings, 0.6 * float(rates[0]), len(one))

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        most = most_inputs(examples, start, stop)
        _learn(self.table, self.rates, self.embeddings, self.stride, self.vector_rate, examples, start, stop, most)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(
            self.table, self.embeddings, self.stride, examples, start, stop, most_inputs(examples, start, stop), logits
        )

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        width = self.embeddings.vectors.shape[-1]
        require(self.stride > 0 and self.stride % 4 == 0 and width % 16 == 0, "factors")
        check_embeddings(self.embeddings, fields, width // self.stride, width, learns)


@kernel()
def _pairs(vectors: F32, stride: int, active: I64, values: F32, count: int, sums: F32, facing: F32) -> float:
    """`sums[f]` adds up the vectors of field f's inputs, and `facing[f]` what every field turns toward f.

    Their dot product counts each pair twice, and each input once with itself.
    """
    places, width = sums.shape
    sums[:] = 0
    own = load4(vectors, 0) * 0
    for index in range(count):
        at, place, value = active[index, 0], active[index, 1], values[index]
        for lane in range(0, width, 16):
            store(sums, place * width + lane, load16(sums, place * width + lane) + load16(vectors, at + lane) * value)
        for lane in range(place * stride, (place + 1) * stride, 4):
            scaled = load4(vectors, at + lane) * value
            own = own + scaled * scaled
    for lane in range(0, stride, 4):
        for place in range(places):
            for other in range(places):
                store(facing, place * width + other * stride + lane, load4(sums, other * width + place * stride + lane))
    even = odd = load16(sums, 0) * 0
    for lane in range(0, places * width, 16):
        even, odd = odd + load16(sums, lane) * load16(facing, lane), even
    return float(total(even + odd) - total(own)) / 2


@kernel(allocates=True)
def _scratch(embeddings: Embeddings, most: int) -> tuple[I64, F32, F32, F32]:
    shape = (max(embeddings.paired.max() + 1, 1), embeddings.vectors.shape[1])
    return (
        np.empty((most + 1, 3), np.int64),
        np.empty(most + 1, np.float32),
        np.zeros(shape, np.float32),
        np.zeros(shape, np.float32),
    )


@kernel(allocates=True)
def _score(
    table: F32, embeddings: Embeddings, stride: int, examples: Examples, start: int, stop: int, most: int, logits: F64
) -> None:
    active, values, sums, facing = _scratch(embeddings, most)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logits[row] = linear_logit(table, examples, row) + _pairs(
            embeddings.vectors, stride, active, values, count, sums, facing
        )


@kernel(allocates=True)
def _learn(
    table: F32,
    rates: F32,
    embeddings: Embeddings,
    stride: int,
    rate: float,
    examples: Examples,
    start: int,
    stop: int,
    most: int,
) -> None:
    active, values, sums, facing = _scratch(embeddings, most)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        logit = linear_logit(table, examples, row) + _pairs(
            embeddings.vectors, stride, active, values, count, sums, facing
        )
        slope = gradient(examples, row, logit)
        adagrad_step(table, rates, examples, row, slope)
        _step(embeddings, stride, np.float32(rate), active, values, count, facing, slope)
        sight(embeddings, examples, row)


@kernel()
def _step(
    embeddings: Embeddings,
    stride: int,
    rate: np.float32,
    active: I64,
    values: F32,
    count: int,
    facing: F32,
    slope: np.float32,
) -> None:
    vectors, width = embeddings.vectors, facing.shape[1]
    for index in range(count):
        at, place, value = active[index, 0], active[index, 1], values[index]
        pull, toward = slope * value, place * width
        square = load16(facing, 0) * 0
        for lane in range(0, width, 16):
            square = square + load16(facing, toward + lane) * load16(facing, toward + lane)
        own_rate = vector_rate(embeddings, active[index, 2], rate, total(square) * pull * pull / np.float32(width))
        # `facing` includes the input itself, which is no partner: cancel that part of the step to come.
        for lane in range(place * stride, (place + 1) * stride, 4):
            store(vectors, at + lane, load4(vectors, at + lane) * (np.float32(1) + own_rate * pull * value))
        for lane in range(0, width, 16):
            kept = load16(vectors, at + lane) * (np.float32(1) - own_rate * DECAY)
            store(vectors, at + lane, kept - load16(facing, toward + lane) * (own_rate * pull))
