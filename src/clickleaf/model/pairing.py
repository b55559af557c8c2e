"""Rows made of a context and an item, each of which gives some of a model's columns."""

from collections.abc import Collection

import numpy as np

from clickleaf.data.batch import Bags, Batch
from clickleaf.data.filling import derive
from clickleaf.data.schema import Schema


def paired(schema: Schema, contexts: Batch, items: Batch, item_columns: Collection[str]) -> Batch:
    """Row by row; or one context with every item."""
    rows = contexts.take(np.zeros(len(items), np.intp) if len(contexts) == 1 else np.arange(len(items)))
    numbers, keys = ([c.name in item_columns for c in kind] for kind in (schema.number_columns, schema.key_columns))
    rows.numbers[numbers], rows.keys[keys] = items.numbers[numbers], items.keys[keys]
    rows.bags = _mixed(rows.bags, items.bags, [column.name in item_columns for column in schema.bag_columns])
    if rows.sequences and items.sequences:
        rows.sequences = _mixed(rows.sequences, items.sequences, [name in item_columns for name, _ in schema.matches])
        derive(schema, rows)
    return rows


def _mixed(contexts: Bags, items: Bags, of_items: list[bool]) -> Bags:
    if not any(of_items):
        return contexts
    taken = np.array(of_items)
    return Bags.side_by_side([contexts.only(~taken[contexts.columns]), items.only(taken[items.columns])])
