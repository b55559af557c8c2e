"""Columns as a matrix of numbers that trees can split on, after vtreat."""

from functools import cached_property

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.pagerank import NodeRanks
from clickleaf.features.rates import BAG_SUMMARIES, Cross, Rates, check_crosses, stack_crosses
from clickleaf.features.table import RateTable, find
from clickleaf.features.variables import Variable
from clickleaf.runtime.arrays import F32, F64, I32, I64, U8, U64, require, within
from clickleaf.runtime.jit import kernel
from clickleaf.runtime.parallel import in_order, spans

_LARGEST = 1e30
_MOST_MEMBERS, _KEYS_AT_ONCE = 256, 250_000


class Treatments(msgspec.Struct, dict=True):
    """The feature matrix's rows are, in order: numbers, impacts, prevalences, set summaries, members, PageRanks."""

    origins: F64
    """Subtracted from huge numbers such as epoch times, so that they keep their differences in float32."""
    crosses: list[Cross]
    rates: Rates
    bag_columns: int
    members: U64
    """Frequent members of sets, and sparse features, that get a variable each."""
    member_columns: I32
    graphs: list[NodeRanks] = []

    def __post_init__(self) -> None:
        require(self.origins.ndim == 1 and self.members.shape == self.member_columns.shape, "treatments")
        require(self.members.ndim == 1 and within(self.member_columns, self.bag_columns), "members")

    def check(self, schema: Schema) -> None:
        require(len(self.origins) == len(schema.active_numbers), "columns")
        require(self.bag_columns == len(schema.bag_columns), "columns")
        check_crosses([*self.crosses, *((graph.column,) for graph in self.graphs)], schema)

    @classmethod
    def plan(cls, schema: Schema, sample: Batch, rates: Rates, graphs: list[NodeRanks]) -> Treatments:
        numbers = sample.numbers[: len(schema.active_numbers), :2000]
        middle = np.array([np.median(known) if len(known := v[~np.isnan(v)]) else 0 for v in numbers])
        origins = np.where(np.abs(middle) > 2**20, middle, 0.0)
        singles: list[Cross] = [(column,) for column in range(len(schema.active_keys))]
        return cls(origins, singles, rates, len(schema.bag_columns), *_choose_members(sample), graphs)

    @property
    def width(self) -> int:
        summaries = len(BAG_SUMMARIES) * self.bag_columns
        return len(self.origins) + 2 * len(self.crosses) + summaries + len(self.members) + len(self.graphs)

    def variables(self, schema: Schema) -> list[Variable]:
        keyed = [tuple(schema.key_columns[column].name for column in cross) for cross in self.crosses]
        bags = [column.name for column in schema.bag_columns]
        ranked = [schema.key_columns[graph.column].name for graph in self.graphs]
        return [
            *(Variable(column.number_name, (column.name,), "number") for column in schema.active_numbers),
            *(Variable(f"{'*'.join(names)}_impact", names, "impact") for names in keyed),
            *(Variable(f"{'*'.join(names)}_prevalence", names, "prevalence") for names in keyed),
            *(Variable(f"{name}_{summary}", (name,), summary) for name in bags for summary in BAG_SUMMARIES),  # type: ignore[arg-type]
            *(Variable(f"{bags[c]}_member_{n}", (bags[c],), "level") for n, c in enumerate(self.member_columns)),
            *(Variable(f"{name}_pagerank_{n}", (name,), "pagerank") for n, name in enumerate(ranked, 1)),
        ]

    def matrix(self, batch: Batch, folds: U8 | None = None, pooled: bool = False, threads: int | None = 1) -> F32:
        """Shape (variables, rows). With `folds`, each row's codes come from the other folds' rows.

        `pooled` excepts very common values, for a matrix that trees are to grow on.
        """
        rows, coded = len(batch), len(self.crosses)
        out = np.empty((self.width, rows), np.float32)
        at = len(self.origins)
        centred_numbers(batch, self.origins, out[:at])
        impact, prevalence = out[at : at + 2 * coded].reshape(2, coded * rows)

        def code(some: slice) -> None:
            keys, cells = stack_crosses(batch.keys, self.crosses[some]), slice(some.start * rows, some.stop * rows)
            left_out = None if folds is None else np.tile(folds, len(keys))
            self.rates.codes(keys.ravel(), left_out, impact[cells], prevalence[cells], pooled)

        list(in_order(code, spans(coded, 1 + _KEYS_AT_ONCE // max(rows, 1)), threads))
        at += 2 * coded
        if self.bag_columns:
            summaries = out[at : at + len(BAG_SUMMARIES) * self.bag_columns]
            self.rates.summarise_bags(batch, folds, summaries.reshape(self.bag_columns, len(BAG_SUMMARIES), rows))
            members = out[at + len(summaries) : self.width - len(self.graphs)]
            members[:] = 0
            places = self._member_places
            _place_members(places.words, places.slots, batch.bags.offsets, batch.bags.keys, batch.bags.values, members)
        for graph, values in zip(self.graphs, out[self.width - len(self.graphs) :], strict=True):
            values[:] = graph.look_up(batch.keys[graph.column])
        return out

    @cached_property
    def _member_places(self) -> RateTable:
        """Counted from 1."""
        keys, first = np.unique(self.members, return_index=True)
        return RateTable.of(keys, first + 1)


def centred_numbers(batch: Batch, origins: F64, out: F32 | None = None) -> F32:
    """The first rows of the matrix."""
    out = np.empty((len(origins), len(batch)), np.float32) if out is None else out
    _centre(batch.numbers, origins, out)
    return out


@kernel()
def _centre(numbers: F64, origins: F64, out: F32) -> None:
    for column in range(len(origins)):
        for row in range(out.shape[1]):
            value = numbers[column, row] - origins[column]
            out[column, row] = np.copysign(_LARGEST, value) if abs(value) > _LARGEST else value


def _choose_members(sample: Batch) -> tuple[U64, I32]:
    """By frequency alone: a choice by label would leak it."""
    bags = sample.bags.take(slice(0, 50_000))
    keys, first, counts = np.unique(bags.keys, return_index=True, return_counts=True)
    chosen = np.argsort(-counts, kind="stable")[:_MOST_MEMBERS]
    chosen = chosen[counts[chosen] >= max(5, 0.002 * (len(bags.offsets) - 1))]
    return keys[chosen], bags.columns[first[chosen]].astype(np.int32)


@kernel()
def _place_members(words: U64, slots: F32, offsets: I64, keys: U64, values: F32, out: F32) -> None:
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = int(slots[find(words, keys[entry]), 2])
            if place:
                out[place - 1, row] += values[entry]
