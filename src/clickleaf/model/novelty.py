"""Which values a model has never learned from."""

import numpy as np

from clickleaf.data.hashing import key_of
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import U64, Bools


def is_missing(model: ClickModel, place: int, keys: U64) -> Bools:
    """`place` is the keys' row of `Batch.keys`."""
    return np.asarray(keys == key_of(model.schema.key_seeds[place], ""))


def is_unseen(model: ClickModel, place: int, keys: U64) -> Bools:
    """By the click-rate table, or else by the learner's weights, where a collision may hide one.

    No value is unseen in a column that the model keeps nothing of.
    """
    treatments, last, column = model.treatments, model.steady.last, model.schema.key_columns[place]
    if treatments and (place,) in treatments.crosses:
        impact, prevalence = np.empty((2, len(keys)), np.float32)
        treatments.rates.codes(np.ascontiguousarray(keys), None, impact, prevalence)
        unseen = prevalence == 0
    elif last and place < len(last.encoder.inputs.key_fields) and not treatments:
        weights = last.learner.table
        unseen = ~weights[(keys >> np.uint64(32)) % np.uint64(len(weights))].any(axis=1)
    else:
        unseen = np.zeros(len(keys), bool)
    return np.asarray(unseen & ~is_missing(model, place, keys) & ~np.isin(keys, column.level_keys))
