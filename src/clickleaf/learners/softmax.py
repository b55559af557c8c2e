"""Flat softmax: a score for every class, on every row."""

from collections.abc import Iterator
from typing import Self

import msgspec
import numpy as np

from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.linear import adagrad_rate, entries
from clickleaf.learners.many_classes import ClassLearner, class_weights
from clickleaf.runtime.arrays import F32, F64, I64, require
from clickleaf.runtime.jit import kernel
from clickleaf.runtime.parallel import spans


class Softmax(ClassLearner, tag="softmax"):
    """An input's weights for all classes lie side by side, from a place that its hash picks."""

    weights: F32
    squares: F32
    log_priors: F32

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        counts = spec.class_counts + 0.5
        weights, squares = (class_weights(spec, (), spare=len(counts)) for _ in range(2))
        return cls(spec.rates(0.12), weights, squares, np.log(counts / counts.sum()).astype(np.float32))

    @property
    def classes(self) -> int:
        return len(self.log_priors)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.weights, self.squares, self.log_priors, self.rates, examples, start, stop)

    def fill_probabilities(self, examples: Examples, out: F64) -> None:
        _fill(self.weights, self.log_priors, examples, out)

    def _in_pieces(self, examples: Examples) -> Iterator[tuple[slice, F64]]:
        for span in spans(examples.rows, 1 + 1_000_000 // self.classes):
            yield span, self.probabilities(examples.take(span))

    def likelihoods(self, examples: Examples) -> F64:
        out = np.empty(examples.rows)
        for span, p in self._in_pieces(examples):
            out[span] = p[np.arange(len(p)), examples.clicks[span].astype(np.int64)]
        return out

    def top(self, examples: Examples, k: int) -> tuple[I64, F64]:
        classes, probabilities = np.empty((examples.rows, k), np.int64), np.empty((examples.rows, k))
        for span, p in self._in_pieces(examples):
            best = np.argpartition(-p, k - 1)[:, :k]
            classes[span] = np.take_along_axis(best, np.argsort(-np.take_along_axis(p, best, 1), kind="stable"), 1)
            probabilities[span] = np.take_along_axis(p, classes[span], 1)
        return classes, probabilities

    def snapshot(self) -> Self:
        return msgspec.structs.replace(self, squares=np.empty(0, np.float32))

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        require(self.log_priors.ndim == self.weights.ndim == 1 and 1 < self.classes < len(self.weights), "classes")
        check_table(self.weights[self.classes :, None], 1)
        require(not learns or self.squares.shape == self.weights.shape, "weights")


@kernel()
def _start(weights: F32, classes: int, hashed: np.uint32) -> int:
    """Neighbouring hashes, such as those of a number's bins, must lie a whole run of classes apart."""
    return int(np.int64(hashed) * (classes | 1) & (len(weights) - classes - 1))


@kernel(reorder=True)
def _softmax(weights: F32, log_priors: F32, examples: Examples, row: int, p: F32) -> None:
    for at in range(len(p)):
        p[at] = log_priors[at]
    for entry in entries(examples, row):
        own, value = weights[_start(weights, len(p), examples.hashes[entry]) :], examples.values[entry]
        for at in range(len(p)):
            p[at] += own[at] * value
    highest, total = p[0], 0.0
    for at in range(len(p)):
        highest = max(highest, p[at])
    for at in range(len(p)):
        p[at] = np.exp(max(p[at] - highest, np.float32(-30)))
        total += p[at]
    for at in range(len(p)):
        p[at] *= np.float32(1 / total)


@kernel(allocates=True)
def _fill(weights: F32, log_priors: F32, examples: Examples, out: F64) -> None:
    p = np.empty_like(log_priors)
    for row in range(len(out)):
        _softmax(weights, log_priors, examples, row, p)
        out[row] = p
        out[row] /= out[row].sum()


@kernel(reorder=True)
def _step(weights: F32, squares: F32, slopes: F32, value: np.float32, rate: np.float32) -> None:
    for at in range(len(slopes)):
        step = slopes[at] * value
        squares[at] += step * step
        weights[at] -= adagrad_rate(rate, squares[at]) * step


@kernel(allocates=True)
def _learn(weights: F32, squares: F32, log_priors: F32, rates: F32, examples: Examples, start: int, stop: int) -> None:
    slopes = np.empty_like(log_priors)
    for row in range(start, stop):
        _softmax(weights, log_priors, examples, row, slopes)
        slopes[int(examples.clicks[row])] -= 1
        for entry in entries(examples, row):
            hashed, value = examples.hashes[entry], np.float32(examples.values[entry] * examples.trials[row])
            at = _start(weights, len(slopes), hashed)
            _step(weights[at:], squares[at:], slopes, value, rates[examples.fields[entry]])
