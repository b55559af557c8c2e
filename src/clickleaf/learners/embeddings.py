"""A learned vector for each frequent input, which the factorization machines and Wide & Deep share."""

from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.data.hashing import combine
from clickleaf.learners.base import Examples, Learner, LearnerSpec, check_table
from clickleaf.learners.linear import entries, most_inputs, place
from clickleaf.learners.simd import load16, root, store
from clickleaf.runtime.arrays import F32, I64, U8, U32, allocate, require, signed, within
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel

LEAST_SIGHTINGS = 5
"""An input gets a vector once it has been seen this often. Rarer ones would only be memorised."""

FIRST_SQUARES = np.float32(1e-3)
START_SIZE = 0.02
DECAY = np.float32(0.01)
"""The L2 penalty on a factorization machine's vector, each time it is used."""
ROW, PLACE = range(2)


class Embeddings(NamedTuple):
    vectors: F32
    squares: F32
    """One sum of squared gradients for a whole vector, which halves the memory and saves the square roots.
    A vector gets its random start on first use, so an untouched table takes no memory and saves small."""
    sightings: U8
    paired: I64
    """For each field, its place among those that have vectors, or -1."""
    start: F32
    """The largest start value of each float in a vector: 0 for padding, which then stays 0."""
    seed: int
    places: U32
    """Empty while it learns, when a hash is its own row. They lead to the few rows that a snapshot keeps."""
    counting: bool = True


class Embedded(Learner):
    """A linear model with vectors beside it."""

    table: F32
    embeddings: Embeddings
    vector_rate: float

    most_passes: ClassVar[int] = 20
    most_trees: ClassVar[int] = 30

    def learn_pass(self, examples: Examples, number: int) -> None:
        """Seeing the same row again makes no input frequent."""
        self.embeddings = self.embeddings._replace(counting=number == 1)
        self.learn(examples, 0, examples.rows)
        self.embeddings = self.embeddings._replace(counting=True)

    def snapshot(self) -> Self:
        embeddings = self.embeddings
        if not len(embeddings.places):
            used = embeddings.squares > 0
            vectors = allocate((1 << int(used.sum()).bit_length(), len(embeddings.start)), np.float32, "A snapshot", "")
            vectors[1 : 1 + used.sum()] = embeddings.vectors[used]
            places = (np.cumsum(used) * used).astype(np.uint32)
            embeddings = embeddings._replace(vectors=vectors, squares=np.empty(0, np.float32), places=places)
        return msgspec.structs.replace(self, table=self.table[:, :1].copy(), embeddings=embeddings)


def new_embeddings(spec: LearnerSpec, start: F32, bits: int) -> Embeddings:
    config = spec.config
    rows = 1 << (config.bits or min(bits, spec.bits))
    vectors = allocate((rows, len(start)), np.float32, f"The {config.learner} model", "Lower --bits or --factors.")
    sightings = np.zeros(1 << spec.bits, np.uint8)
    return Embeddings(
        vectors, np.zeros(rows, np.float32), sightings, spec.paired, start, config.seed, np.empty(0, np.uint32)
    )


def start_values(factors: int, lanes: int, size: float) -> F32:
    """`factors` values, padded to whole vectors of `lanes`."""
    return np.where(np.arange(-(-factors // lanes) * lanes) < factors, size, 0).astype(np.float32)


def check_embeddings(embeddings: Embeddings, fields: int, places: int, width: int, learns: bool) -> None:
    check_table(embeddings.vectors, width)
    check_table(embeddings.sightings[:, None], 1)
    require(embeddings.vectors.shape[1] == width and embeddings.start.shape == (width,), "embeddings")
    require(embeddings.paired.shape == (fields,) and within(embeddings.paired + 1, places + 1), "embeddings")
    if learns or not embeddings.places.size:
        require(embeddings.squares.shape == (len(embeddings.vectors),) and not embeddings.places.size, "embeddings")
    else:
        check_table(embeddings.places[:, None], 1)
        require(within(embeddings.places, len(embeddings.vectors)), "embeddings")


@kernel(allocates=True)
def active_scratch(examples: Examples, start: int, stop: int) -> tuple[I64, F32]:
    """Scratch for `find_active` to list any of these rows' inputs."""
    most = most_inputs(examples, start, stop) + 1
    return np.empty((most, 2), np.int64), np.empty(most, np.float32)


@kernel()
def find_active(embeddings: Embeddings, examples: Examples, row: int, active: I64, values: F32) -> int:
    """List a row's inputs that have vectors: each one's ROW of the table, its field's PLACE, and its value."""
    vectors, sightings, places = embeddings.vectors, embeddings.sightings, embeddings.places
    mask = np.uint64((len(places) or len(vectors)) - 1)
    if row + 1 < len(examples.base):
        for entry in entries(examples, row + 1):
            if embeddings.paired[examples.fields[entry]] >= 0:
                prefetch(sightings, signed(place(sightings, examples.hashes[entry])))
    count = np.uint64(0)
    for entry in entries(examples, row):
        hashed, paired = examples.hashes[entry], embeddings.paired[examples.fields[entry]]
        if paired >= 0:
            active[count, ROW], active[count, PLACE], values[count] = hashed & mask, paired, examples.values[entry]
            count += np.uint64(sightings[place(sightings, hashed)] >= LEAST_SIGHTINGS)
    for index in range(count):
        if len(places):
            active[index, ROW] = places[np.uint64(active[index, ROW])]
        prefetch(vectors, active[index, ROW] * vectors.shape[1])
    return signed(count)


@kernel()
def sight(embeddings: Embeddings, examples: Examples, row: int) -> None:
    """Count a row's inputs."""
    if not embeddings.counting:
        return
    for entry in entries(examples, row):
        if embeddings.paired[examples.fields[entry]] >= 0:
            count_sightings(embeddings, examples.hashes[entry], 1)


@kernel()
def count_sightings(embeddings: Embeddings, hashed: np.uint32, times: int) -> None:
    """An input that has now been seen often enough gets its vector."""
    seen, at = embeddings.sightings[place(embeddings.sightings, hashed)], place(embeddings.vectors, hashed)
    embeddings.sightings[place(embeddings.sightings, hashed)] = min(signed(seen) + signed(times), LEAST_SIGHTINGS)
    if seen < LEAST_SIGHTINGS <= signed(seen) + signed(times) and embeddings.squares[at] == 0:
        embeddings.squares[at] = FIRST_SQUARES
        key = combine(np.uint64(embeddings.seed), at)
        for lane in range(len(embeddings.start)):
            chance = np.float32(np.int32(combine(key, np.uint64(lane)) >> np.uint64(32))) * np.float32(2.0**-31)
            embeddings.vectors[at, lane] = chance * embeddings.start[lane]


@kernel()
def set_rates(embeddings: Embeddings, rate: float, active: I64, count: int, squares: F32) -> None:
    """Count each active input's mean squared gradient, and replace it in `squares` by AdaGrad's rate."""
    for index in range(count):
        at = np.uint64(active[index, ROW])
        squares[index] = embeddings.squares[at] = embeddings.squares[at] + squares[index]
    for lane in range(0, count, 16):
        summed = load16(squares, lane)
        store(squares, lane, (summed * 0 + rate) / root(summed + FIRST_SQUARES))
