"""Rows as the sparse (field, hash, value) inputs that every learner takes."""

from functools import cached_property, lru_cache

import msgspec
import numpy as np

from clickleaf.data.batch import Bags, Batch, offsets_of
from clickleaf.data.hashing import combine
from clickleaf.data.schema import Schema
from clickleaf.features.binning import coarsened, count_edges_below
from clickleaf.features.rates import Cross, check_crosses, stack_crosses
from clickleaf.runtime.arrays import F32, F64, I32, I64, U16, U32, U64, require, within
from clickleaf.runtime.jit import kernel

Sparse = tuple[I64, U16, U32, F32]
"""Offsets, fields, hashes and values."""

_TILE = 256  # rows at a time: their outputs stay in the fastest cache while columns are read in turn
_MOST_SHARED = 32_768
_NUMBERS, _LEAVES = np.uint64(1 << 62), np.uint64(1 << 61)


class Inputs(msgspec.Struct, dict=True):
    """A row's inputs are, in order: the intercept, categories, binned numbers, crosses, leaves, sets.

    Fields run: the intercept, the schema's columns, crosses, trees.
    """

    columns: int
    key_fields: list[int]
    """Empty, like `binned` and `bag_fields`, if the learner sees leaves alone."""
    binned: I32
    """A row for each binned number: its row of `Batch.numbers`, and its field."""
    edge_offsets: I64
    edges: F64
    bag_fields: list[int]
    crosses: list[Cross] = []
    trees: int = 0

    def __post_init__(self) -> None:
        require(self.binned.shape == (len(self.edge_offsets) - 1, 2) and self.edges.ndim == 1, "bins")
        require(within(self.edge_offsets, len(self.edges) + 1) and self.trees >= 0 and self.fields < 2**16, "bins")
        require(within(np.array([*self.key_fields, *self.binned[:, 1], *self.bag_fields]), self.columns + 1), "fields")

    def check(self, schema: Schema) -> None:
        require(len(self.key_fields) in (0, len(schema.active_keys)), "inputs")
        require(len(self.bag_fields) in (0, len(schema.bag_columns)), "inputs")
        require(within(self.binned[:, 0], len(schema.number_columns)), "inputs")
        check_crosses(self.crosses, schema)

    @classmethod
    def plan(
        cls, schema: Schema, sample: Batch, crosses: list[Cross], trees: int, raw: bool = True, vectors: bool = False
    ) -> Inputs:
        """Numbers are cut at quantiles of the sample, more finely the more clicks it has. So are `vectors`' parts."""
        field = {column.name: number for number, column in enumerate(schema.columns, 1)}
        bins = int(np.clip((len(sample) if schema.classes else sample.rarer_outcomes()) ** (1 / 3), 4, 32))
        binned, edges = [], []
        for index, column in enumerate(schema.active_numbers if raw else ()):
            if column.length and not vectors:
                continue
            values = sample.numbers[index, :: len(sample) // 20_000 + 1]
            values = np.sort(values[~np.isnan(values)])
            if column.kind == "integer" and np.count_nonzero(np.diff(values)) < bins:
                continue  # its few values are inputs already, as categories
            shares = np.concatenate([[0.25 / bins], np.arange(1, bins) / bins, [1 - 0.25 / bins]])
            binned.append((index, field[column.name]))
            edges.append(np.unique(coarsened(values[(shares * len(values)).astype(int)])) if len(values) else values)
        return cls(
            len(schema.columns),
            [field[column.name] for column in schema.active_keys if raw],
            np.array(binned, np.int32).reshape(-1, 2),
            offsets_of(np.array([len(cuts) for cuts in edges], np.int64)),
            _between_floats(np.concatenate([np.empty(0), *edges])),
            [field[column.name] for column in schema.bag_columns if raw],
            crosses,
            trees,
        )

    @property
    def fields(self) -> int:
        return 1 + self.columns + len(self.crosses) + self.trees

    @cached_property
    def _fixed_fields(self) -> tuple[int, ...]:
        return 0, *self.key_fields, *self.binned[:, 1].tolist(), *range(1 + self.columns, self.fields)

    def __call__(self, batch: Batch, leaves: I32) -> Sparse:
        """`leaves` has shape (trees, rows)."""
        rows, fixed = len(batch), self._fixed_fields
        hashes = np.empty((rows, len(fixed)), np.uint32)
        keys, crossed = batch.keys[: len(self.key_fields)], stack_crosses(batch.keys, self.crosses)
        _hash_rows(keys, batch.numbers, self.binned, self.edge_offsets, self.edges, crossed, leaves, hashes)
        if self.bag_fields and len(batch.bags.keys):
            return _with_bags(hashes, np.array(fixed, np.uint16), batch.bags, np.array(self.bag_fields, np.uint16))
        shared = rows <= _MOST_SHARED
        offsets, fields, ones = _shared(fixed, 1 << (rows - 1).bit_length()) if shared else _regular(fixed, rows)
        return offsets[: rows + 1], fields[: hashes.size], hashes.ravel(), ones[: hashes.size]


def _regular(fields: tuple[int, ...], rows: int) -> tuple[I64, U16, F32]:
    width = len(fields)
    return (np.arange(rows + 1) * width, np.tile(np.array(fields, np.uint16), rows), np.ones(rows * width, np.float32))


# Without sets every row has the same shape, so batches can share these.
_shared = lru_cache(maxsize=8)(_regular)


@kernel()
def _short(key: np.uint64) -> np.uint32:
    return np.uint32(key >> np.uint64(32))


@kernel(allocates=True)
def _hash_rows(
    keys: U64, numbers: F64, binned: I32, edge_offsets: I64, edges: F64, crossed: U64, leaves: I32, out: U32
) -> None:
    bins = np.empty(_TILE, np.int64)
    for start in range(0, len(out), _TILE):
        tile = out[start : start + _TILE]
        tile[:, 0] = 0
        _copy_keys(keys, start, tile, 1)
        at = 1 + len(keys)
        for index in range(len(binned)):
            values = numbers[binned[index, 0], start : start + len(tile)]
            count_edges_below(values, edges[edge_offsets[index] : edge_offsets[index + 1]], bins)
            first = _short(combine(_NUMBERS, np.uint64(index)))  # neighbours in the table share cache lines
            for row in range(len(tile)):
                tile[row, np.uint64(at + index)] = first + bins[row] - np.isnan(values[row])
        at += len(binned)
        _copy_keys(crossed, start, tile, at)
        at += len(crossed)
        for tree in range(tile.shape[1] - at):
            reached, first = leaves[tree, start:], _short(combine(_LEAVES, np.uint64(tree)))
            for row in range(len(tile)):
                tile[row, np.uint64(at + tree)] = first + reached[row]


@kernel()
def _copy_keys(keys: U64, start: int, tile: U32, at: int) -> None:
    for column in range(len(keys)):
        source, place = keys[column, start:], np.uint64(at + column)
        for row in range(len(tile)):
            tile[row, place] = _short(source[row])


@kernel(allocates=True)
def _with_bags(fixed: U32, fixed_fields: U16, bags: Bags, bag_fields: U16) -> Sparse:
    rows, width = fixed.shape
    offsets = bags.offsets + width * np.arange(rows + 1)
    total = offsets[rows]
    fields, hashes, values = (np.empty(total, np.uint16), np.empty(total, np.uint32), np.ones(total, np.float32))
    for row in range(rows):
        for place in range(width):
            fields[offsets[row] + place], hashes[offsets[row] + place] = (fixed_fields[place], fixed[row, place])
        for entry in range(bags.offsets[row], bags.offsets[row + 1]):
            at, value = entry + width * (row + 1), bags.values[entry]
            fields[at], hashes[at] = bag_fields[bags.columns[entry]], _short(bags.keys[entry])
            # Past 1, values grow as their logarithm, so that one unscaled feature cannot swamp the rest.
            values[at] = value if abs(value) <= 1 else np.sign(value) * (1 + np.log(abs(value)))
    return offsets, fields, hashes, values


def _between_floats(edges: F64) -> F64:
    """Each moved up to where float32 rounds, so that a value has one bin in either precision."""
    single = edges.clip(-1e38, 1e38).astype(np.float32)
    moved = (single.astype(np.float64) + np.nextafter(single, np.float32(np.inf))) / 2
    return np.where(np.abs(edges) < 2**20, moved, edges)
