"""Filling a batch's features from a chunk's columns, as a schema says."""

from collections.abc import Collection
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from clickleaf.data.batch import Bags, Batch
from clickleaf.data.derived import match, similarity
from clickleaf.data.hashing import hash_integers
from clickleaf.data.parsing.categories import key_fractions, read_keys, require_exact_ids
from clickleaf.data.parsing.chunk import Cells, Chunk
from clickleaf.data.parsing.lists import as_sequences, as_sets, read_vectors, split_lists
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.runtime.errors import InputError

if TYPE_CHECKING:
    from clickleaf.data.schema import Column, Schema

OTHER_NAMESPACES = "(other)"
_NOT_A_NUMBER = "Correct it, or train with the column under --categorical."


def fill_features(schema: Schema, batch: Batch, chunk: Chunk, unread: Collection[str]) -> None:
    """Every feature but the plain columns that have been read. A column of one row stands for all rows."""
    for column in schema.columns:
        name = column.name
        if column.length:
            batch.numbers[schema.vector_rows[column.name]] = read_vectors(
                schema.cells(chunk, column.name), column.length
            )
        elif column.name in unread or (
            column.name not in schema.plain_places and column.name in schema.record_places and not column.derivation
        ):
            _fill_column(schema, batch, column, schema.cells(chunk, name))
    if schema.bag_columns and schema.bag_columns[0].kind == "sparse":
        batch.bags = _sparse_bags(schema, chunk)
    elif schema.bag_columns:
        _fill_lists(schema, batch, chunk)
    if schema.derived_columns:
        batch.sequences = batch.sequences or Bags.empty(len(batch))
        derive(schema, batch)


def _fill_column(schema: Schema, batch: Batch, column: Column, cells: Cells) -> None:
    (number, key), rows = schema.record_places[column.name], len(cells)
    if number >= 0:
        batch.numbers[number, rows:] = read_numbers(cells, batch.numbers[number, :rows], _NOT_A_NUMBER)[:1]
    else:
        require_exact_ids(cells, single=schema.rules > 1)
    if key >= 0:
        keys = read_keys(cells, schema.seeds[column.name], batch.keys[key, :rows])
        if column.by_number:
            key_fractions(cells, column.seed, keys)
        batch.keys[key, rows:] = keys[:1]


def _fill_lists(schema: Schema, batch: Batch, chunk: Chunk) -> None:
    lists = {c.name: split_lists(schema.cells(chunk, c.name), c.kind == "text", c.spaced) for c in schema.bag_columns}
    sets = [as_sets(*lists[name], schema.seeds[name], n) for n, name in enumerate(lists)]
    batch.bags = Bags.side_by_side([part.for_rows(len(batch)) for part in sets])
    if sequences := [as_sequences(*lists[a], schema.seeds[b], n) for n, (a, b) in enumerate(schema.matches)]:
        batch.sequences = Bags.side_by_side([part.for_rows(len(batch)) for part in sequences])


def derive(schema: Schema, batch: Batch) -> None:
    """Fill the derived columns of rows that have their `sequences`."""
    assert batch.sequences
    found = {
        pair: match(batch.sequences, number, batch.keys[schema.record_places[pair[1]][1]])
        for number, pair in enumerate(schema.matches)
    }
    for column in schema.derived_columns:
        if column.sources not in found:
            found[column.sources] = similarity(*(batch.numbers[schema.vector_rows[name]] for name in column.sources))
        number, key = schema.record_places[column.name]
        batch.numbers[number] = values = found[column.sources][column.derivation or "has"]
        if key >= 0:
            hash_integers(schema.seeds[column.name], values.astype(np.int64), batch.keys[key])


def fill_from_text(schema: Schema, batch: Batch, chunk: Chunk) -> Collection[str]:
    """Returns the plain columns that are still to be read."""
    if not isinstance(chunk.columns, PlainCells):
        return schema.plain_places
    targets = [(chunk.name_among(schema.spellings(name)), *place) for name, place in schema.plain_places.items()]
    return set(
        compress(schema.plain_places, chunk.columns.fill(batch, targets, schema.key_seeds, chunk.decimal or "."))
    )


def _sparse_bags(schema: Schema, chunk: Chunk) -> Bags:
    if chunk.sparse is None:
        raise InputError(f"{chunk.source} is a table, but the model learned from {schema.config.format} text.")
    places = {column.name: index for index, column in enumerate(schema.bag_columns)}
    other = places.get(OTHER_NAMESPACES, -1)
    unused = schema.unused if schema.rules < 2 else schema.config.ignore
    known = [places.get(name, -1 if name in unused else other) for name in chunk.namespaces]
    columns = np.array(known, np.int16)[chunk.sparse.columns]
    bags = chunk.sparse._replace(columns=columns.view(np.uint16))
    return bags.only(columns >= 0) if -1 in known else bags
