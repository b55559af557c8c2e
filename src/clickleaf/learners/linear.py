"""The kernels that learners share. A table has a row for each hashed input, with its weight first."""

import numpy as np

from clickleaf.arrays import F32, F64
from clickleaf.intrinsics import prefetch
from clickleaf.jit import kernel
from clickleaf.learners.base import Examples
from clickleaf.metrics import LOGIT_LIMIT

LOWEST_RATE = np.float32(1e-5)
_BETA = np.float32(1)
_LARGEST_GRADIENT = 1e12  # its square still fits a float32 many times over


@kernel()
def entries(examples: Examples, row: int) -> range:
    """Unsigned, which spares every access the check for a negative index."""
    return range(np.uint64(examples.offsets[row]), np.uint64(examples.offsets[row + 1]))


@kernel()
def place(table: F32, hashed: np.uint32) -> np.uint64:
    return np.uint64(hashed) & np.uint64(len(table) - 1)


@kernel()
def fetch_row(table: F32, examples: Examples, row: int) -> None:
    """Ask for a later row's weights now: cache misses are most of a linear model's time."""
    if row < len(examples.base):
        for entry in entries(examples, row):
            prefetch(table, np.int64(place(table, examples.hashes[entry])) * table.shape[1])


@kernel()
def linear_logit(table: F32, examples: Examples, row: int) -> float:
    fetch_row(table, examples, row + 2)
    even = odd = np.float32(0)  # two running sums, so that neither addition waits for the last
    for entry in entries(examples, row):
        even, odd = odd + table[place(table, examples.hashes[entry]), 0] * examples.values[entry], even
    return float(examples.base[row] + even + odd)


@kernel()
def score_linear(table: F32, examples: Examples, start: int, stop: int, logits: F64) -> None:
    for row in range(start, stop):
        logits[row] = linear_logit(table, examples, row)


@kernel()
def observed_rate(logit: float, kept_negatives: float, coverage: float) -> float:
    """The click rate to expect in a log that kept only some negatives and caught only some clicks."""
    caught = coverage / (1 + np.exp(-min(max(logit, -LOGIT_LIMIT), LOGIT_LIMIT)))
    return float(caught / (caught + kept_negatives * (1 - caught)))


@kernel()
def gradient(examples: Examples, row: int, logit: float) -> np.float32:
    expected = examples.trials[row] * observed_rate(logit, examples.kept_negatives[row], examples.coverage[row])
    return np.float32(min(max(expected - examples.clicks[row], -_LARGEST_GRADIENT), _LARGEST_GRADIENT))


@kernel()
def adagrad_rate(rate: np.float32, squares: np.float32) -> np.float32:
    return np.float32(rate / (_BETA + np.sqrt(squares)))


@kernel()
def adagrad_step(table: F32, rates: F32, examples: Examples, row: int, slope: np.float32) -> None:
    """The table's second column is each input's sum of squared gradients."""
    for entry in entries(examples, row):
        at, step = place(table, examples.hashes[entry]), slope * examples.values[entry]
        squares = table[at, 1] = table[at, 1] + step * step
        table[at, 0] -= max(adagrad_rate(rates[examples.fields[entry]], squares), _floor(examples, row)) * step


@kernel()
def _floor(examples: Examples, row: int) -> np.float32:
    """The paper's floor, which keeps old inputs learning. It must not turn a heavy row into a leap."""
    return np.float32(LOWEST_RATE / max(examples.trials[row], 1.0))


@kernel()
def ftrl_step(table: F32, rates: F32, l1: float, l2: float, examples: Examples, row: int, slope: np.float32) -> None:
    """The table's columns are w, z and the square root of n, in McMahan's names."""
    for entry in entries(examples, row):
        at, step = place(table, examples.hashes[entry]), slope * examples.values[entry]
        per_rate = np.float32(1) / rates[examples.fields[entry]]
        root = np.sqrt(table[at, 2] * table[at, 2] + step * step)
        z = table[at, 1] + step - table[at, 0] * (root - table[at, 2]) * per_rate
        excess = z - min(max(z, np.float32(-l1)), np.float32(l1))
        table[at, 0] = np.float32(0) - excess / ((_BETA + root) * per_rate + np.float32(l2))
        table[at, 1], table[at, 2] = z, root
