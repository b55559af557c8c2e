"""A log with `--label-time`, as it stood when it was cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.data.outcomes.delays import Delays, Outcomes
from clickleaf.data.outcomes.segments import segment_codes
from clickleaf.data.schema import Schema
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError

if TYPE_CHECKING:
    from clickleaf.data.log import Log

_MOST_OUTCOMES = 200_000
_ROUNDING = 1e-6  # of a time in seconds since 1970
_RULES = {
    "before_their_row": "outcomes are dated before their row. They count as having come at once.",
    "undated": "positive rows have no label time. They count as having come by the cut.",
    "on_negative_rows": "negative rows have a label time. Their label stands.",
    "past_the_horizon": "outcomes came later than --horizon. Their rows count as negatives.",
    "after_the_cut": "outcomes came after --as-of. They count as yet to come.",
}


class OddOutcomes(msgspec.Struct):
    """Counts of those that `_RULES` describes, and of positives whose value is missing, negative or not finite."""

    before_their_row: int = 0
    undated: int = 0
    on_negative_rows: int = 0
    past_the_horizon: int = 0
    after_the_cut: int = 0
    bad_values: int = 0


@dataclass(frozen=True)
class Cut:
    as_of: float
    horizon: float
    delays: Delays | None
    odd: OddOutcomes

    def __call__(self, batch: Batch) -> Batch:
        """With only the outcomes that had come, and each row's coverage."""
        assert batch.delays is not None
        ages = np.minimum(self.as_of - batch.time + _ROUNDING, self.horizon)
        delays = np.where(np.isnan(batch.delays), ages, np.maximum(batch.delays, 0))
        return at_age(replace(batch, delays=delays), ages, self.delays)


def at_age(batch: Batch, ages: F64 | float, delays: Delays | None) -> Batch:
    assert batch.delays is not None
    come = (batch.clicks > 0) & (batch.delays <= ages)
    coverages = delays.coverage(segment_codes(batch), ages) if delays else None
    return replace(batch, clicks=batch.clicks * come, delays=np.where(come, batch.delays, np.nan), coverages=coverages)


def find_cut(log: Log, schema: Schema, prior: Delays | None) -> Cut | None:
    """It takes a pass over the log."""
    if log.has_pipe:
        raise InputError("A log with --label-time is read twice, so it cannot come from a pipe.")
    latest, counts, share, parts = -np.inf, np.zeros(len(_RULES), np.int64), 1.0, list[Batch]()
    for time, found, positives in log.stream(_survey, schema):
        latest, counts = max(latest, time), counts + found
        parts.append(positives.take(positives.passthrough["draw"] < share))
        if sum(map(len, parts)) > _MOST_OUTCOMES:
            share /= 2
            parts = [part.take(part.passthrough["draw"] < share) for part in parts]
    as_of, horizon = latest if log.as_of is None else log.as_of, schema.config.outcome_horizon
    odd, delays = OddOutcomes(*counts.tolist()), None
    if odd.undated and not any(parts) and not odd.after_the_cut + odd.past_the_horizon:
        progress.note(f"No positive has a {schema.config.label_time!r}, so the labels are taken to be final.")
        return None
    if parts:
        sample = Batch.concatenate(parts)
        assert sample.delays is not None
        outcomes = Outcomes(segment_codes(sample), np.maximum(sample.delays, 0), as_of - sample.time)
        delays = Delays.fit(outcomes, horizon=horizon, prior=prior)
    for count, rule in zip(counts.tolist(), _RULES.values(), strict=True):
        if count:
            progress.note(f"{count:,} {rule}")
    if delays and delays.open_ended:
        progress.note(
            f"The log is too short to show where the delays end: outcomes were still coming after "
            f"{delays.edges[-1] / 86_400:.2g} days. p leaves out any later ones."
        )
    return Cut(as_of, horizon, delays, odd)


def _survey(log: Log, schema: Schema) -> Iterator[tuple[float, list[int], Batch]]:
    """For each batch, its latest time, its odd outcomes, and the rows whose delays are to be learned from."""

    def survey(whole: Batch, *_: object) -> tuple[float, list[int], Batch]:
        assert whole.delays is not None
        latest, batch = float(np.max(whole.time + np.fmax(whole.delays, 0))), log.in_period(whole)[0]
        assert batch.delays is not None
        delays, positive = batch.delays, batch.clicks > 0
        unseen = batch.time + delays > (np.inf if log.as_of is None else log.as_of)
        expired = ~unseen & (delays > schema.config.outcome_horizon)
        odd = [positive & (delays < 0), positive & np.isnan(delays), ~positive & ~np.isnan(delays)]
        odd += [positive & expired, positive & unseen]
        kept = batch.take(positive & ~np.isnan(delays) & ~expired & ~unseen)
        kept.passthrough = {"draw": uniform(kept.time.view(np.int64) ^ kept.digests().view(np.int64), "delays", 0)}
        return latest, [int(rows.sum()) for rows in odd], kept

    return log.but(since=None, until=None).map(schema, survey, labelled=True)
