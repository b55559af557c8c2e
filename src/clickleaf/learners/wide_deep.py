"""Wide & Deep (Cheng et al., 2016): FTRL over raw and crossed inputs, and a network over embeddings and numbers."""

from typing import ClassVar, Self

import msgspec
import numpy as np

from clickleaf.learners import network
from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.embeddings import (
    PLACE,
    ROW,
    START_SIZE,
    Embeddings,
    active_scratch,
    new_embeddings,
    set_rates,
    sight,
    start_values,
)
from clickleaf.learners.linear import ftrl_step, gradient, linear_logit, most_inputs, step_scratch
from clickleaf.learners.matrices import new_matrix
from clickleaf.learners.minibatches import Minibatched, gather
from clickleaf.learners.network import MINIBATCH, adagrad, backward, forward, transpose_layers
from clickleaf.learners.simd import load8, store, total
from clickleaf.runtime.arrays import F32, F64, I64, allocate, require
from clickleaf.runtime.jit import kernel


class WideDeep(Minibatched, tag="wide-deep"):
    l1: float
    l2: float
    sizes: I64
    """The network's widths, from its input (each field's embedding, then the numbers) to 1."""
    parameters: F32
    squares: F32
    network_rate: float

    takes_crosses: ClassVar[bool] = True

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        config, rates = spec.config, spec.rates(0.025)
        embeddings = new_embeddings(spec, start_values(config.factors or 8, 8, START_SIZE), 20)
        inputs = (spec.paired.max() + 1) * len(embeddings.start) + spec.dense
        sizes = np.array([max(inputs, 1), *config.hidden, 1], np.int64)
        squares = allocate((network.parameter_count(sizes),), np.float32, "The network", "Lower --hidden.")
        parameters = network.initial_parameters(sizes, config.seed)
        rate = float(rates[0])
        deep = (sizes, parameters, squares, 0.6 * rate)
        return cls(
            rates, spec.weights(4), embeddings, 0.1 * rate, Examples.none(spec.dense), config.l1, config.l2, *deep
        )

    def learn_minibatches(self, examples: Examples, start: int, stop: int) -> int:
        deep = (self.embeddings, self.sizes, self.parameters, self.squares, self.network_rate, self.vector_rate)
        stop -= (stop - start) % MINIBATCH
        if start < stop:
            _learn(self.table, self.rates, self.l1, self.l2, *deep, examples, start, stop)
        return stop

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, self.sizes, self.parameters, examples, start, stop, logits)

    def snapshot(self) -> Self:
        return msgspec.structs.replace(super().snapshot(), squares=np.empty(0, np.float32))

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 1)
        require(not learns or self.table.shape[1] == 4, "weights")
        network.check_sizes(self.sizes, 1)
        self.check_inputs(fields, dense, self.sizes[0], learns)
        require(self.parameters.shape == (network.parameter_count(self.sizes),), "network")
        require(not learns or self.squares.shape == self.parameters.shape, "network")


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
        x = np.zeros((rows, sizes[0]), np.float32)
        for row in range(rows):
            gather(embeddings, examples, first + row, active, values, x[row])
        deep = forward(parameters, sizes, x, True)[-1]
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
    counts, slopes = np.empty(MINIBATCH, np.int64), new_matrix(MINIBATCH, 1)
    gradients, transposed, embedded = np.zeros_like(parameters), np.zeros_like(parameters), embeddings.paired.max() >= 0
    for first in range(start, stop, MINIBATCH):
        x = np.zeros((MINIBATCH, sizes[0]), np.float32)
        for row in range(MINIBATCH):
            counts[row] = gather(embeddings, examples, first + row, active[row], values[row], x[row])
            sight(embeddings, examples, first + row)
        outputs = forward(parameters, sizes, x, True)
        deep = outputs[-1]
        for row in range(MINIBATCH):
            slopes[row, 0] = gradient(examples, first + row, linear_logit(table, examples, first + row) + deep[row, 0])
            ftrl_step(table, rates, l1, l2, examples, first + row, slopes[row, 0], scratch)
        transpose_layers(parameters, sizes, transposed)
        of_inputs = backward(transposed, sizes, outputs, slopes, gradients, True)
        adagrad(parameters, squares, gradients, np.float32(network_rate))
        for row in range(MINIBATCH if embedded else 0):
            _scatter(embeddings, embedding_rate, active[row], values[row], counts[row], of_inputs[row], scratch[0])
