"""Field-aware factorization machine (Juan et al., 2016): an input has a vector for each field that it meets."""

from typing import Self

import numpy as np

from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.embeddings import (
    DECAY,
    PLACE,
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
from clickleaf.learners.simd import aligned_zeros, load4, load16, store, total, transposed
from clickleaf.runtime.arrays import F32, F64, I64, U8, require
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel


class Ffm(Embedded, tag="ffm"):
    """An input's floats are laid out as (planes, fields, 4), so that four fields fill one vector register.

    Each plane is in effect an FFM of four factors.
    """

    planes: int

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        planes = start_values(spec.config.factors or 4, 4, START_SIZE).reshape(-1, 1, 4)
        places = max(int(spec.paired.max()) + 1, 1)
        start = np.pad(planes.repeat(places, axis=1), ((0, 0), (0, -places % 4), (0, 0)))
        embeddings, rates = new_embeddings(spec, start.ravel(), 18), spec.rates(0.018)
        return cls(rates, spec.weights(2), embeddings, 0.6 * float(rates[0]), len(planes))

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.table, self.rates, self.embeddings, self.planes, self.vector_rate, examples, start, stop)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, self.planes, examples, start, stop, logits)

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2 if learns else 1)
        width = self.embeddings.vectors.shape[-1]
        require(self.planes > 0 and width > 0 and width % (16 * self.planes) == 0, "factors")
        check_embeddings(self.embeddings, fields, width // (4 * self.planes), width, learns)


@kernel()
def _sum_fields(vectors: F32, active: I64, values: F32, count: int, sums: F32, filled: U8) -> float:
    """`sums[f]` becomes the sum of the vectors of field f's inputs. Returns what each input gives with itself."""
    places, width = sums.shape
    filled[:] = 0
    own = load4(sums, 0) * 0
    for index in range(count):
        at, place, value = active[index, ROW] * width, active[index, PLACE], values[index]
        if index + 2 < count:
            for lane in range(0, width, 16):
                prefetch(vectors, active[index + 2, ROW] * width + lane)
        kept, filled[place] = np.float32(filled[place]), 1
        for lane in range(0, width, 16):
            to = place * width + lane
            store(sums, to, load16(vectors, at + lane) * value + load16(sums, to) * kept)
        for lane in range(4 * place, width, 4 * places):
            scaled = load4(vectors, at + lane) * value
            own = own + scaled * scaled
    for place in range(places):
        for lane in range(0, 0 if filled[place] else width, 16):
            store(sums, place * width + lane, load16(sums, 0) * 0)
    return float(total(own))


@kernel()
def _pairs(vectors: F32, active: I64, values: F32, count: int, sums: F32, filled: U8, learning: bool) -> float:
    """The sum over pairs of inputs. If `learning`, `sums[f]` is left as what every field turns toward f.

    Both come from transposing `sums`, in squares of four fields by four.
    """
    own = _sum_fields(vectors, active, values, count, sums, filled)
    places, width = sums.shape
    pairs = load16(sums, 0) * 0
    for plane in range(0, width, 4 * places):
        for first in range(0, places, 4):
            for second in range(first, places, 4):
                here, there = first * width + plane + 4 * second, second * width + plane + 4 * first
                a, b, c, d = _square(sums, here, width)
                e, f, g, h = transposed(_square(sums, there, width))
                pairs = pairs + ((a * e + b * f) + (c * g + d * h)) * (0.5 if first == second else 1.0)
                if learning:
                    _store_square(sums, there, width, transposed((a, b, c, d)))
                    _store_square(sums, here, width, (e, f, g, h))
    return float(total(pairs)) - own / 2


@kernel()
def _square(sums: F32, at: int, width: int) -> tuple[F32, ...]:
    return load16(sums, at), load16(sums, at + width), load16(sums, at + 2 * width), load16(sums, at + 3 * width)


@kernel()
def _store_square(sums: F32, at: int, width: int, rows: tuple[F32, ...]) -> None:
    for row in range(4):
        store(sums, at + row * width, rows[row])


@kernel(allocates=True)
def _scratch(embeddings: Embeddings, planes: int) -> tuple[F32, U8]:
    width = embeddings.vectors.shape[1]
    places = width // (4 * planes)
    sums = aligned_zeros(places * width).reshape(places, width)
    return sums, np.empty(places, np.uint8)


@kernel(allocates=True)
def _score(
    table: F32, embeddings: Embeddings, planes: int, examples: Examples, start: int, stop: int, logits: F64
) -> None:
    (active, values), (sums, filled) = active_scratch(examples, start, stop), _scratch(embeddings, planes)
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        linear = linear_logit(table, examples, row)
        logits[row] = linear + _pairs(embeddings.vectors, active, values, count, sums, filled, False)


@kernel(allocates=True)
def _learn(
    table: F32, rates: F32, embeddings: Embeddings, planes: int, rate: float, examples: Examples, start: int, stop: int
) -> None:
    (active, values), (sums, filled) = active_scratch(examples, start, stop), _scratch(embeddings, planes)
    scratch = step_scratch(examples, start, stop)
    own_rates = scratch[1]
    for row in range(start, stop):
        count = find_active(embeddings, examples, row, active, values)
        linear = linear_logit(table, examples, row)
        slope = gradient(examples, row, linear + _pairs(embeddings.vectors, active, values, count, sums, filled, True))
        adagrad_step(table, rates, examples, row, slope, scratch)
        _step(embeddings, rate, active, values, count, sums, slope, own_rates)
        sight(embeddings, examples, row)


@kernel()
def _step(
    embeddings: Embeddings,
    rate: float,
    active: I64,
    values: F32,
    count: int,
    facing: F32,
    slope: np.float32,
    rates: F32,
) -> None:
    vectors, (places, width) = embeddings.vectors, facing.shape
    for index in range(count):
        square, pull, toward = load16(facing, 0) * 0, slope * values[index], active[index, PLACE] * width
        for lane in range(toward, toward + width, 16):
            square = square + load16(facing, lane) * load16(facing, lane)
        rates[index] = total(square) * pull * pull * np.float32(1 / width)
    set_rates(embeddings, rate, active, count, rates)
    for index in range(count):
        place, value, own_rate = active[index, PLACE], values[index], rates[index]
        at, pull, toward = active[index, ROW] * width, slope * value, place * width
        kept = np.float32(1) - own_rate * DECAY
        for plane in range(0, width, 4 * places):
            # `facing` includes the input itself, which is no partner: that part of the step is given back.
            with_itself = load4(vectors, at + plane + 4 * place) * (kept + own_rate * pull * value)
            with_itself = with_itself - load4(facing, toward + plane + 4 * place) * (own_rate * pull)
            for lane in range(plane, plane + 4 * places, 16):
                store(
                    vectors,
                    at + lane,
                    load16(vectors, at + lane) * kept - load16(facing, toward + lane) * (own_rate * pull),
                )
            store(vectors, at + plane + 4 * place, with_itself)
