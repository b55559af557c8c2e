"""The kernels that learners share. A table has a row for each hashed input, with its weight first."""

import numpy as np

from clickleaf.learners.base import Examples
from clickleaf.learners.curve import along
from clickleaf.learners.simd import aligned_zeros, at_least, at_most, load4, load16, root, store, unzipped, zipped
from clickleaf.metrics import LOGIT_LIMIT
from clickleaf.runtime.arrays import F32, F64, Array, signed, unsigned
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel

LOWEST_RATE = np.float32(1e-5)
_AHEAD = unsigned(160)
_BETA = np.float32(1)
_LARGEST_GRADIENT = 1e12  # its square still fits a float32 many times over


@kernel()
def entries(examples: Examples, row: int) -> range:
    """Unsigned, which spares every access the check for a negative index."""
    return range(np.uint64(examples.offsets[row]), np.uint64(examples.offsets[row + 1]))


@kernel()
def place(table: Array, hashed: np.uint32) -> np.uint64:
    return np.uint64(hashed) & np.uint64(len(table) - 1)


@kernel()
def fetch_ahead(table: F32, examples: Examples, entry: int) -> None:
    """Ask for a later input's weights now: cache misses are most of a linear model's time."""
    later = min(unsigned(entry) + _AHEAD, unsigned(len(examples.hashes) - 1))
    prefetch(table, np.int64(place(table, examples.hashes[later])) * table.shape[1])


@kernel()
def linear_logit(table: F32, examples: Examples, row: int) -> float:
    even = odd = np.float32(0)  # two running sums, so that neither addition waits for the last
    for entry in entries(examples, row):
        fetch_ahead(table, examples, entry)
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
    logit = along(examples.curve, logit, examples.offset[row])
    expected = examples.trials[row] * observed_rate(logit, examples.kept_negatives[row], examples.coverage[row])
    return np.float32(min(max(expected - examples.clicks[row], -_LARGEST_GRADIENT), _LARGEST_GRADIENT))


@kernel()
def adagrad_rate(rate: np.float32, squares: np.float32) -> np.float32:
    return np.float32(rate / (_BETA + np.sqrt(squares)))


@kernel()
def most_inputs(examples: Examples, start: int, stop: int) -> int:
    most = 0
    for row in range(start, stop):
        most = max(most, examples.offsets[row + 1] - examples.offsets[row])
    return most


@kernel(allocates=True)
def step_scratch(examples: Examples, start: int, stop: int) -> F32:
    """Scratch to line up a row's inputs, so that the square roots and divisions of a step are done 16 at a time."""
    width = most_inputs(examples, start, stop) // 16 * 16 + 16
    return aligned_zeros(6 * width).reshape(6, width)


@kernel()
def adagrad_step(table: F32, rates: F32, examples: Examples, row: int, slope: np.float32, scratch: F32) -> None:
    """The table's second column is each input's sum of squared gradients."""
    floor = np.float32(LOWEST_RATE / max(examples.trials[row], 1.0))  # it must not turn a heavy row into a leap
    first = np.uint64(examples.offsets[row])
    for entry in entries(examples, row):
        at, step = place(table, examples.hashes[entry]), slope * examples.values[entry]
        scratch[0, entry - first] = table[at, 1] = table[at, 1] + step * step
    for lane in range(0, examples.offsets[row + 1] - examples.offsets[row], 16):
        squares = load16(scratch, lane)
        store(scratch, lane, (squares * 0 + 1) / (root(squares) + _BETA))
    for entry in entries(examples, row):
        rate = max(rates[examples.fields[entry]] * scratch[0, entry - first], floor)
        table[place(table, examples.hashes[entry]), 0] -= rate * slope * examples.values[entry]


@kernel()
def ftrl_step(
    table: F32, rates: F32, l1: float, l2: float, examples: Examples, row: int, slope: np.float32, scratch: F32
) -> None:
    """The table's columns are w, z and the square root of n, in McMahan's names, and a spare: a row is one vector."""
    first, count = unsigned(examples.offsets[row]), examples.offsets[row + 1] - examples.offsets[row]
    own_rates, values = scratch[4], scratch[5]
    for entry in entries(examples, row):
        store(scratch, 4 * signed(entry - first), load4(table, 4 * signed(place(table, examples.hashes[entry]))))
        own_rates[entry - first], values[entry - first] = rates[examples.fields[entry]], examples.values[entry]
    for lane in range(0, count, 16):
        at = 4 * lane
        quads = load16(scratch, at), load16(scratch, at + 16), load16(scratch, at + 32), load16(scratch, at + 48)
        w, z, old_root, spare = unzipped(quads)
        rate, step = load16(own_rates, lane), load16(values, lane) * slope
        new_root = root(old_root * old_root + step * step)
        z = z + step - w * (new_root - old_root) / rate
        w = (at_least(at_most(z, l1), -l1) - z) * rate / (new_root + _BETA + rate * l2)
        for quad, floats in enumerate(zipped((w, z, new_root, spare))):
            store(scratch, at + 16 * quad, floats)
    for entry in entries(examples, row):
        store(table, 4 * signed(place(table, examples.hashes[entry])), load4(scratch, 4 * signed(entry - first)))
