"""Typical rows for a model to keep. Model files get passed around, so none of them is anyone's real row."""

from dataclasses import replace

import numpy as np

from clickleaf.data.batch import Bags, Batch
from clickleaf.data.schema import Schema
from clickleaf.features.binning import coarsened

_ROWS = 256


def draw_probe(schema: Schema, sample: Batch) -> Batch:
    """Each column, and each part of a vector, is drawn on its own. Categories are hashes, and long numbers rounded."""
    random = np.random.default_rng(schema.config.seed)
    rows = sample.take(np.linspace(0, len(sample) - 1, min(len(sample), _ROWS)).astype(np.intp))

    def order() -> np.ndarray:
        return random.permutation(len(rows))

    probe = schema.blank_batch(rows.time[order()] // 60 * 60, rows.slot[order()])
    for number, key in schema.record_places.values():
        drawn = order()
        if number >= 0:
            probe.numbers[number] = coarsened(rows.numbers[number])[drawn]
        if key >= 0:
            probe.keys[key] = rows.keys[key, drawn]
    for parts in schema.vector_rows.values():
        probe.numbers[parts] = random.permuted(rows.numbers[parts], axis=1)
    bags = [rows.bags.only(rows.bags.columns == column).take(order()) for column in range(len(schema.bag_columns))]
    return replace(probe, bags=Bags.side_by_side(bags)) if bags else probe
