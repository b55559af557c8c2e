"""Rows made of a context and an item, each of which gives some of a model's columns."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from clickleaf.data.batch import Bags, Batch
from clickleaf.data.schema import Schema


def paired(schema: Schema, contexts: Batch, items: Batch, item_columns: Collection[str]) -> Batch:
    """Row by row; or one context with every item."""
    rows = contexts.take(np.zeros(len(items), np.intp) if len(contexts) == 1 else np.arange(len(items)))
    numbers, keys = ([c.name in item_columns for c in kind] for kind in (schema.number_columns, schema.key_columns))
    rows.numbers[numbers], rows.keys[keys] = items.numbers[numbers], items.keys[keys]
    if not schema.bag_columns:
        return rows
    of_items = np.array([column.name in item_columns for column in schema.bag_columns])
    parts = rows.bags.only(~of_items[rows.bags.columns]), items.bags.only(of_items[items.bags.columns])
    return replace(rows, bags=Bags.side_by_side(parts))
