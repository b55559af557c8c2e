"""Wide & Deep (Cheng et al., 2016): FTRL over raw and crossed inputs, and a network over embeddings and numbers."""

from typing import ClassVar, Self

import msgspec
import numpy as np

from clickleaf.learners import network
from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.blas import single_threaded_blas
from clickleaf.learners.embeddings import (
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
from clickleaf.learners.linear import ftrl_step, gradient, linear_logit, most_inputs, step_scratch
from clickleaf.learners.network import MINIBATCH, TILE, adagrad, backward, forward
from clickleaf.learners.simd import load8, store, total
from clickleaf.runtime.arrays import F32, F64, I64, allocate, require
from clickleaf.runtime.jit import kernel


class WideDeep(Embedded, tag="wide-deep"):
    l1: float
    l2: float
    sizes: I64
    """The network's widths, from its input (each field's embedding, then the numbers) to 1."""
    parameters: F32
    squares: F32
    network_rate: float
    unfinished: Examples
    """Rows that wait for their minibatch to fill."""

    takes_dense: ClassVar[bool] = True
    takes_crosses: ClassVar[bool] = True

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        config, rates = spec.config, spec.rates(0.025)
        embeddings = new_embeddings(spec, start_values(config.factors or 8, 8, START_SIZE), 20)
        inputs = (spec.paired.max() + 1) * len(embeddings.start) + spec.dense
        sizes = np.array([max(inputs, 1), *config.hidden, 1], np.int64)
        squares = allocate((network.parameter_count(sizes),), np.float32, "The network", "Lower --hidden.")
        parameters = network.initial_parameters(sizes, config.seed)
        waiting = Examples.dense_only(np.empty((0, spec.dense), np.float32), *np.empty((6, 0)))
        rate = float(rates[0])
        deep = (sizes, parameters, squares, 0.6 * rate)
        return cls(rates, spec.weights(4), embeddings, 0.1 * rate, config.l1, config.l2, *deep, waiting)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        if self.unfinished.rows:
            filling = min(stop - start, MINIBATCH - self.unfinished.rows)
            self.unfinished = Examples.concatenate([self.unfinished, examples.take(slice(start, start + filling))])
            if self.unfinished.rows < MINIBATCH:
                return
            self._learn_whole(self.unfinished, 0, MINIBATCH)
            start += filling
        whole = stop - (stop - start) % MINIBATCH
        self._learn_whole(examples, start, whole)
        self.unfinished = examples.take(np.arange(whole, stop))

    def _learn_whole(self, examples: Examples, start: int, stop: int) -> None:
        deep = (self.embeddings, self.sizes, self.parameters, self.squares, self.network_rate, self.vector_rate)
        with single_threaded_blas():
            _learn(self.table, self.rates, self.l1, self.l2, *deep, examples, start, stop)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, self.sizes, self.parameters, examples, start, stop, logits)

    def snapshot(self) -> Self:
        return msgspec.structs.replace(
            super().snapshot(),
            squares=np.empty(0, np.float32),
            unfinished=self.unfinished.take(slice(0, 0)),
        )

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 1)
        require(not learns or self.table.shape[1] == 4, "weights")
        width, sizes = self.embeddings.vectors.shape[-1], self.sizes
        require(
            sizes.ndim == 1 and len(sizes) > 1 and sizes.min() > 0 and sizes.max() < 2**28 and sizes[-1] == 1, "layers"
        )
        require(width > 0 and width % 8 == 0 and sizes[0] >= dense, "layers")
        check_embeddings(self.embeddings, fields, (sizes[0] - dense) // width, width, learns)
        require(self.parameters.shape == (network.parameter_count(sizes),), "network")
        require(not learns or self.squares.shape == self.parameters.shape, "network")
        self.unfinished.check(fields, dense)
        require(self.unfinished.rows < MINIBATCH, "minibatch")


@kernel()
def _gather(embeddings: Embeddings, examples: Examples, row: int, active: I64, values: F32, x: F32) -> int:
    """Fill one row of the network's input, which starts as zeros. A field's embedding is the sum of its inputs'."""
    count, width = find_active(embeddings, examples, row, active, values), embeddings.vectors.shape[1]
    for index in range(count):
        for lane in range(0, width, 8):
            at = active[index, PLACE] * width + lane
            store(x, at, load8(x, at) + load8(embeddings.vectors, active[index, ROW] * width + lane) * values[index])
    numbers = x[len(x) - examples.dense.shape[1] :]
    for at in range(len(numbers)):
        numbers[at] = examples.dense[row, at]
    return count


@kernel()
def _scatter(
    embeddings: Embeddings, rate: float, active: I64, values: F32, count: int, slopes: F32, rates: F32
) -> None:
    vectors, width = embeddings.vectors, embeddings.vectors.shape[1]
    for index in range(count):
        field, square = active[index, PLACE] * width, np.float32(0)
        for lane in range(field, field + width, 8):
            square += total(load8(slopes, lane) * load8(slopes, lane))
        rates[index] = square * values[index] * values[index] * np.float32(1 / width)
    set_rates(embeddings, rate, active, count, rates)
    for index in range(count):
        at, field, step = active[index, ROW] * width, active[index, PLACE] * width, values[index] * rates[index]
        for lane in range(0, width, 8):
            store(vectors, at + lane, load8(vectors, at + lane) - load8(slopes, field + lane) * step)


@kernel(allocates=True)
def _score(
    table: F32,
    embeddings: Embeddings,
    sizes: I64,
    parameters: F32,
    examples: Examples,
    start: int,
    stop: int,
    logits: F64,
) -> None:
    active, values = active_scratch(examples, start, stop)
    for first in range(start, stop, MINIBATCH):
        rows = min(MINIBATCH, stop - first)
        x = np.zeros((-(-rows // TILE) * TILE, sizes[0]), np.float32)
        for row in range(rows):
            _gather(embeddings, examples, first + row, active, values, x[row])
        deep = forward(parameters, sizes, x)[-1]
        for row in range(rows):
            logits[first + row] = linear_logit(table, examples, first + row) + deep[row, 0]


@kernel(allocates=True)
def _learn(
    table: F32,
    rates: F32,
    l1: float,
    l2: float,
    embeddings: Embeddings,
    sizes: I64,
    parameters: F32,
    squares: F32,
    network_rate: float,
    embedding_rate: float,
    examples: Examples,
    start: int,
    stop: int,
) -> None:
    """The wide side steps after every row, and the deep side after every minibatch."""
    most, scratch = most_inputs(examples, start, stop), step_scratch(examples, start, stop)
    active, values = np.empty((MINIBATCH, most + 1, 2), np.int64), np.empty((MINIBATCH, most + 1), np.float32)
    counts, slopes = np.empty(MINIBATCH, np.int64), np.empty((MINIBATCH, 1), np.float32)
    gradients, embedded = np.zeros_like(parameters), embeddings.paired.max() >= 0
    for first in range(start, stop, MINIBATCH):
        x = np.zeros((MINIBATCH, sizes[0]), np.float32)
        for row in range(MINIBATCH):
            counts[row] = _gather(embeddings, examples, first + row, active[row], values[row], x[row])
            sight(embeddings, examples, first + row)
        outputs = forward(parameters, sizes, x)
        deep = outputs[-1]
        for row in range(MINIBATCH):
            slopes[row, 0] = gradient(examples, first + row, linear_logit(table, examples, first + row) + deep[row, 0])
            ftrl_step(table, rates, l1, l2, examples, first + row, slopes[row, 0], scratch)
        of_inputs = backward(parameters, sizes, outputs, slopes, gradients, embedded)
        adagrad(parameters, squares, gradients, np.float32(network_rate))
        for row in range(MINIBATCH if embedded else 0):
            _scatter(embeddings, embedding_rate, active[row], values[row], counts[row], of_inputs[row], scratch[0])
