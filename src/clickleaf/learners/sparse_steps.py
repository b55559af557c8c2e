"""One AdaGrad step of a minibatch's weights and vectors, which several threads can share.

An input's slopes are summed first. Stepping row by row on stale slopes would make a frequent input overshoot.
"""

from typing import NamedTuple

import numpy as np

from clickleaf.learners.base import Examples
from clickleaf.learners.embeddings import LEAST_SIGHTINGS, Embeddings, count_sightings
from clickleaf.learners.linear import entries, place
from clickleaf.learners.simd import load8, store, total, zeros8
from clickleaf.runtime.arrays import F32, I32, U32, signed, unsigned
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel

_HASH, _FIELD, _TIMES = range(3)
_ROWS_AHEAD, _INPUTS_AHEAD = 6, 12


class _Sums(NamedTuple):
    """For each distinct input, counted from 1."""

    inputs: U32
    """Its hash, its field and how many times it came."""
    of_weights: F32
    of_vectors: F32


@kernel(allocates=True)
def sparse_step(
    table: F32,
    rates: F32,
    embeddings: Embeddings,
    vector_rate: float,
    examples: Examples,
    first: int,
    slopes: F32,
    of_inputs: F32,
    part: int,
    parts: int,
) -> None:
    """For one of some `parts` of the inputs of the rows from `first` on. The result does not depend on their number."""
    own = np.empty((examples.offsets[first + len(slopes)] - examples.offsets[first] + 1, 2), np.int32)
    count, size = _own_entries(examples, first, len(slopes), part, parts, own), 64
    while size < 2 * count:
        size *= 2
    vectors = np.empty((count + 1, embeddings.vectors.shape[1]), np.float32)
    sums = _Sums(np.empty((count + 1, 3), np.uint32), np.empty(count + 1, np.float32), vectors)
    distinct = _sum(embeddings, examples, first, own[:count], slopes, of_inputs, np.zeros(size, np.int32), sums)
    _step(table, rates, embeddings, np.float32(vector_rate), sums, distinct)


@kernel()
def _own_entries(examples: Examples, first: int, rows: int, part: int, parts: int, own: I32) -> int:
    """List each entry and its row. Inputs that share a cache line of any table, of 256 rows or more, share a part."""
    count, begin = unsigned(0), unsigned(examples.offsets[first])
    for row in range(rows):
        for entry in entries(examples, first + row):
            own[count, 0], own[count, 1] = entry - begin, row
            count += unsigned((signed(examples.hashes[entry]) >> 4 & 15) * parts >> 4 == part)
    return signed(count)


@kernel()
def _sum(
    embeddings: Embeddings,
    examples: Examples,
    first: int,
    own: I32,
    slopes: F32,
    of_inputs: F32,
    slots: I32,
    sums: _Sums,
) -> int:
    """Returns the count of distinct inputs. `slots` is an empty hash table."""
    (inputs, of_weights, of_vectors), distinct = sums, 0
    width, stride = of_vectors.shape[1], of_inputs.shape[1]
    for index in range(len(own)):
        entry, row = unsigned(examples.offsets[first] + own[index, 0]), own[index, 1]
        hashed, field, value = examples.hashes[entry], examples.fields[entry], examples.values[entry]
        paired = embeddings.paired[field]
        prefetch(of_inputs, (row + _ROWS_AHEAD) * stride + paired * width)
        slot = place(slots, np.uint32(hashed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)))
        while slots[slot] and inputs[unsigned(slots[slot]), _HASH] != hashed:
            slot = place(slots, np.uint32(slot + np.uint64(1)))
        if not slots[slot]:
            slots[slot] = distinct = distinct + 1
            at = unsigned(distinct)
            inputs[at, _HASH], inputs[at, _FIELD], inputs[at, _TIMES], of_weights[at] = hashed, field, 0, 0
            for lane in range(0, width, 8):
                store(of_vectors, distinct * width + lane, zeros8())
        at = unsigned(slots[slot])
        inputs[at, _TIMES] += 1
        of_weights[at] += value * slopes[unsigned(row)]
        for lane in range(0, width if paired >= 0 else 0, 8):
            to, slope = signed(at) * width + lane, load8(of_inputs, row * stride + paired * width + lane)
            store(of_vectors, to, load8(of_vectors, to) + slope * value)
    return distinct


@kernel()
def _step(table: F32, rates: F32, embeddings: Embeddings, rate: np.float32, sums: _Sums, distinct: int) -> None:
    (inputs, of_weights, of_vectors), (vectors, squares, sightings) = sums, embeddings[:3]
    width, one = vectors.shape[1], np.float32(1)
    for index in range(1, distinct + 1):
        ahead = inputs[min(index + _INPUTS_AHEAD, distinct), _HASH]
        prefetch(table, signed(place(table, ahead)) * table.shape[1])
        prefetch(sightings, signed(place(sightings, ahead)))
        prefetch(squares, signed(place(squares, ahead)))
        prefetch(vectors, signed(place(vectors, ahead)) * width)
        hashed, field, slope = inputs[index, _HASH], inputs[index, _FIELD], of_weights[index]
        at = place(table, hashed)
        table[at, 1] += slope * slope
        table[at, 0] -= rates[field] * slope / np.sqrt(table[at, 1] + one)
        if embeddings.paired[field] < 0:
            continue
        if sightings[place(sightings, hashed)] < LEAST_SIGHTINGS:
            count_sightings(embeddings, hashed, inputs[index, _TIMES] * embeddings.counting)
            continue
        at, square = place(vectors, hashed), np.float32(0)
        for lane in range(index * width, index * width + width, 8):
            square += total(load8(of_vectors, lane) * load8(of_vectors, lane))
        squares[at] += square / np.float32(width)
        step = rate / np.sqrt(squares[at] + one)
        for lane in range(0, width, 8):
            to = signed(at) * width + lane
            store(vectors, to, load8(vectors, to) - load8(of_vectors, index * width + lane) * step)
