"""A look over a whole log before training: how much is missing, and the click rate of each day."""

from collections import defaultdict
from datetime import date, timedelta

import msgspec
import numpy as np

from clickleaf.data.hashing import key_of
from clickleaf.data.log import Log
from clickleaf.data.parsing.times import to_local
from clickleaf.data.schema import Schema
from clickleaf.runtime import progress


class Day(msgspec.Struct):
    rows: int
    click_rate: float | None


class Survey(msgspec.Struct):
    rows: int
    click_rate: float | None
    missing: dict[str, float]
    days: dict[str, Day]


def survey(log: Log, schema: Schema) -> Survey:
    missing = dict.fromkeys((column.name for column in schema.columns), 0)
    days: defaultdict[float, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for batch in progress.counting(log.batches(schema), "Reading"):
        counts = {
            c.name: np.sum(k == key_of(schema.seeds[c.name], ""))
            for c, k in zip(schema.key_columns, batch.keys, strict=True)
        }
        counts |= {c.name: np.isnan(v).sum() for c, v in zip(schema.number_columns, batch.numbers, strict=True)}
        owners = batch.bags.owners()
        for index, column in enumerate(schema.bag_columns):
            counts[column.name] = len(batch) - len(np.unique(owners[batch.bags.columns == index]))
        missing = {name: count + int(counts[name]) for name, count in missing.items()}
        found, day = np.unique(
            np.nan_to_num(to_local(batch.time, schema.config.timezone)) // 86_400, return_inverse=True
        )
        for number, *sums in zip(found, *(np.bincount(day, w) for w in (None, *batch.true_counts())), strict=True):
            days[number] += sums

    def summary(rows: float, clicks: float, trials: float) -> Day:
        return Day(int(rows), float(clicks / trials) if trials and not schema.classes else None)

    whole = summary(*sum(days.values(), np.zeros(3)))
    by_day = {str(date(1970, 1, 1) + timedelta(int(n))): summary(*days[n]) for n in sorted(days) if schema.config.time}
    return Survey(whole.rows, whole.click_rate, {name: count / whole.rows for name, count in missing.items()}, by_day)
