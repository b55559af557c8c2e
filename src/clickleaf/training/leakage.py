"""Refusing a column that is the label in disguise."""

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import Array
from clickleaf.runtime.errors import InputError

_ROWS_PER_CLASS = 1000
_FEWEST_PER_CLASS = 15  # with fewer, an honest column could separate them by luck
_MOST_ERRORS = 0.005


def refuse_leaks(schema: Schema, sample: Batch) -> None:
    """A column that alone tells nearly every click from every non-click was filled in after the click."""
    classes = np.flatnonzero(sample.clicks > 0), np.flatnonzero(sample.clicks == 0)
    count = min(*map(len, classes), _ROWS_PER_CLASS)
    if count < _FEWEST_PER_CLASS:
        return
    random = np.random.default_rng(0)  # evenly spaced rows could all fall on one slot of a page
    rows = np.concatenate([random.choice(members, count, replace=False) for members in classes])
    clicked = np.arange(2 * count) < count
    allowed = set(map(fold, schema.config.allow))
    scores = [
        *zip(schema.key_columns, (_others_rate(keys[rows], clicked) for keys in sample.keys), strict=True),
        *(
            (column, np.nan_to_num(sign * values[rows], nan=missing))
            for column, values in zip(schema.number_columns, sample.numbers, strict=True)
            for sign in (1, -1)
            for missing in ((-1e308, 1e308) if np.isnan(values[rows]).any() else (0,))
        ),
    ]
    for column, score in scores:
        if (
            fold(column.name) not in allowed
            and not column.clock
            and _errors(score, clicked) <= _MOST_ERRORS * len(rows)
        ):
            raise InputError(
                f"Column {column.name!r} gives the label away: alone, it tells clicks from other rows almost "
                f"without error. If it is filled in after the click, pass --ignore {column.name}. If it really "
                f"is known before, pass --allow {column.name}."
            )


def _others_rate(keys: Array, clicked: Array) -> Array:
    """The click rate of the other rows with the same key."""
    _, level, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray((np.bincount(level, clicked)[level] - clicked + 0.5) / counts[level])


def _errors(score: Array, clicked: Array) -> int:
    """The fewest errors of any rule that calls high scores clicks."""
    high, low = np.sort(score[clicked]), np.sort(score[~clicked])
    return int((np.searchsorted(high, high) + len(low) - np.searchsorted(low, high)).min())
