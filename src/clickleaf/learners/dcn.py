"""A deep and cross network (after Wang et al., 2021) over embeddings and numbers, beside a weight for each input."""

from functools import partial
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.cross_network import (
    Layers,
    check_layers,
    count_parameters,
    cross_backward,
    cross_forward,
    initial_parameters,
    plan_layers,
    transpose_all,
)
from clickleaf.learners.embeddings import START_SIZE, Embeddings, active_scratch, new_embeddings, start_values
from clickleaf.learners.linear import entries, gradient, linear_logit, place
from clickleaf.learners.matrices import new_matrix
from clickleaf.learners.minibatches import Minibatched, gather
from clickleaf.learners.network import MINIBATCH
from clickleaf.learners.sparse_steps import sparse_step
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, I64, allocate, require, signed, unsigned
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel
from clickleaf.runtime.tasks import finish_task, next_task, share_tasks

_NUMBER_SIZE = np.float32(0.3)  # about that of a learned vector's values
_LARGEST_MINIBATCH = 4096
_RATE_STEPS, _OLDEST_STEP = 1000, 30_000  # the rate falls as the root of the steps, from the first of these to the last
_AVERAGED_PARTS, _MOST_AVERAGED = 8, 1000  # scores come from the mean weights of the last eighth of the steps
_MEAN_RATE, _SQUARE_RATE = 0.1, 0.001  # Adam's
_ROWS_AHEAD = 4
_WEIGHTS, _MEANS, _SQUARES = range(3)


class _Scratch(NamedTuple):
    """What a minibatch's shards leave for its step."""

    gradients: F32
    """A row for each shard."""
    slopes: F32
    of_inputs: F32


class Dcn(Minibatched, tag="dcn"):
    """A minibatch is cut into shards of a fixed size, so any number of threads gives one result."""

    layers: Layers
    averaged: F32
    """The network's weights for scoring. Averaging does what a falling rate would, and needs no end to the rows."""
    adam: F32
    """Rows of the latest weights, and the running means of their gradients and of the squares of those."""
    network_rate: float
    settles: bool
    steps: int = 0
    rows: int = 0

    starts_slowly: ClassVar[bool] = True

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        config, rates = spec.config, spec.rates(0.05)
        embeddings = new_embeddings(spec, start_values(config.factors or 8, 8, START_SIZE), 22)
        embedded = int(spec.paired.max() + 1) * len(embeddings.start)
        layers = plan_layers(embedded + spec.dense, config.hidden)
        adam = allocate((3, _padded(layers)), np.float32, "The network", "Lower --hidden or --factors.")
        adam[_WEIGHTS, : count_parameters(layers)] = initial_parameters(layers, embedded, config.seed)
        rate, waiting = float(rates[0]), Examples.none(spec.dense)
        deep = layers, adam[_WEIGHTS].copy(), adam, 0.1 * rate, not spec.tracking
        return cls(rates, spec.weights(2), embeddings, 2 * rate, waiting, *deep)

    @property
    def minibatch(self) -> int:
        """It grows as the root of the rows learned: early rows need many steps, and later ones many threads."""
        size = MINIBATCH
        while self.settles and size < _LARGEST_MINIBATCH and self.rows >= _rows_before_doubling(size):
            size *= 2
        return size

    def learn_minibatches(self, examples: Examples, start: int, stop: int) -> int:
        while stop - start >= (size := self.minibatch):
            count, shards = (stop - start) // size, min(size // MINIBATCH, max(size // MINIBATCH // 2, 8))
            if (remaining := _rows_before_doubling(size) - self.rows) > 0:
                count = min(count, -(-remaining // size))
            threads = min(parallel.thread_count(None), shards)
            matrices = new_matrix(shards, len(self.averaged)), np.empty(size, np.float32)
            scratch = _Scratch(*matrices, new_matrix(size, self.layers.deep[0]))
            scratch.gradients[:] = 0
            sparse = self.table, self.rates, self.embeddings, self.vector_rate
            deep = self.layers, self.averaged, self.adam, self._schedule(count)
            work = partial(_learn, *sparse, *deep, examples, start, scratch, threads)
            share_tasks(work, threads, count, shards, 2 * threads)
            self.steps, self.rows, start = self.steps + count, self.rows + count * size, start + count * size
        return start

    def _schedule(self, count: int) -> F32:
        """For each of the next steps, its rate and the share of its weights in the average."""
        steps = np.arange(self.steps + 1, self.steps + count + 1)
        age = np.minimum(steps, _OLDEST_STEP if self.settles else _AVERAGED_PARTS**2)
        unbiased = np.sqrt(1 - (1 - _SQUARE_RATE) ** steps) / (1 - (1 - _MEAN_RATE) ** steps)
        shares = np.maximum(_AVERAGED_PARTS / (age + _AVERAGED_PARTS - 1), 1 / _MOST_AVERAGED)
        return np.stack([self.network_rate * unbiased / np.sqrt(1 + age / _RATE_STEPS), shares], 1, dtype=np.float32)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        _score(self.table, self.embeddings, self.layers, self.averaged, examples, start, stop, logits)

    def snapshot(self) -> Self:
        return msgspec.structs.replace(super().snapshot(), adam=np.empty((3, 0), np.float32))

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2 if learns else 1)
        check_layers(self.layers)
        self.check_inputs(fields, dense, self.layers.deep[0], learns)
        require(self.averaged.shape == (_padded(self.layers),) and min(self.steps, self.rows) >= 0, "network")
        require(not learns or self.adam.shape == (3, len(self.averaged)), "network")


def _rows_before_doubling(size: int) -> int:
    return 2 * size * size


def _padded(layers: Layers) -> int:
    """The count of parameters, in whole cache lines."""
    return -(-count_parameters(layers) // 16) * 16


@kernel(allocates=True)
def _inputs(embeddings: Embeddings, examples: Examples, first: int, rows: int, width: int) -> F32:
    (active, values), x = active_scratch(examples, first, first + rows), new_matrix(rows, width)
    vectors, sightings, places = embeddings.vectors, embeddings.sightings, embeddings.places
    for row in range(rows):
        for entry in entries(examples, min(first + row + _ROWS_AHEAD, len(examples.base) - 1)):
            hashed = examples.hashes[entry]
            prefetch(sightings, signed(place(sightings, hashed)))
            if len(places):
                prefetch(places, signed(place(places, hashed)))
            else:
                prefetch(vectors, signed(place(vectors, hashed)) * vectors.shape[1])
        for at in range(width):
            x[row, at] = 0
        gather(embeddings, examples, first + row, active, values, x[row])
        for at in range(unsigned(width - examples.dense.shape[1]), unsigned(width)):
            x[row, at] *= _NUMBER_SIZE
    return x


@kernel(allocates=True)
def _score(
    table: F32,
    embeddings: Embeddings,
    layers: Layers,
    parameters: F32,
    examples: Examples,
    start: int,
    stop: int,
    logits: F64,
) -> None:
    terms = np.empty(MINIBATCH, np.float32)
    for first in range(start, stop, MINIBATCH):
        rows = min(MINIBATCH, stop - first)
        cross_forward(parameters, layers, _inputs(embeddings, examples, first, rows, layers.deep[0]), terms)
        for row in range(rows):
            logits[first + row] = linear_logit(table, examples, first + row) + terms[row]


@kernel()
def _adam_step(
    averaged: F32, adam: F32, gradients: F32, rate: np.float32, share: np.float32, part: int, parts: int
) -> None:
    lines = len(averaged) // 16
    start, stop = unsigned(lines * part // parts * 16), unsigned(lines * (part + 1) // parts * 16)
    summed, weights, means, squares = gradients[0], adam[_WEIGHTS], adam[_MEANS], adam[_SQUARES]
    for shard in range(1, len(gradients)):
        for at in range(start, stop):
            summed[at] += gradients[shard, at]
    for at in range(start, stop):
        slope = summed[at] + np.float32(1e-18)  # an unused weight's means would become denormal, and slow
        means[at] += np.float32(_MEAN_RATE) * (slope - means[at])
        squares[at] += np.float32(_SQUARE_RATE) * (slope * slope + np.float32(1e-12) - squares[at])
    for at in range(start, stop):
        weights[at] -= rate * means[at] / np.sqrt(squares[at])
        averaged[at] += share * (weights[at] - averaged[at])


@kernel(allocates=True)
def _learn(
    table: F32,
    rates: F32,
    embeddings: Embeddings,
    vector_rate: float,
    layers: Layers,
    averaged: F32,
    adam: F32,
    schedule: F32,
    examples: Examples,
    start: int,
    scratch: _Scratch,
    parts: int,
    counters: I64,
    thread: int,
) -> None:
    """One thread's tasks. A minibatch has its shards' gradients, and then parts of the sparse step and of Adam's."""
    gradients, slopes, of_inputs = scratch
    shards, rows = len(gradients), len(slopes) // len(gradients)
    transposed, transposed_for = new_matrix(1, len(averaged))[0], -1
    while True:
        step, task = next_task(counters, thread)
        if step < 0:
            return
        first = start + step * len(slopes)
        if task < shards:
            if transposed_for != step:
                transposed_for = step
                transpose_all(adam[_WEIGHTS], layers, transposed)
            at = task * rows
            own = slopes[at : at + rows]
            outputs = cross_forward(
                adam[_WEIGHTS], layers, _inputs(embeddings, examples, first + at, rows, layers.deep[0]), own
            )
            for row in range(first + at, first + at + rows):
                slopes[row - first] = gradient(examples, row, linear_logit(table, examples, row) + slopes[row - first])
            cross_backward(transposed, layers, outputs, own, gradients[task], of_inputs[at : at + rows])
        elif task < shards + parts:
            sparse_step(table, rates, embeddings, vector_rate, examples, first, slopes, of_inputs, task - shards, parts)
        else:
            _adam_step(averaged, adam, gradients, schedule[step, 0], schedule[step, 1], task - shards - parts, parts)
        finish_task(counters)
