"""The periods that the guard or an operator has marked. They alone decide how a logged row is learned."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.model.calibrator import Level, Segments
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, Bools
from clickleaf.stream.guard.segments import Segment, segments_of
from clickleaf.stream.scored_rows import ScoredRows

Cause = Literal["operator", "gap", "ids", "features", "rate", "transition"]
"""A segment's periods of one `rate` follow each other, perhaps with a short `transition` that holds some of both."""
Treatment = Literal["set aside", "learned", "held", "followed", "usual"]
"""With the last three, rows are learned with the period's term given, so they teach what ranks and not the level.
A `held` term is not served. A `followed` one is, and so is a `usual` one, which repeats an earlier level."""

DAY = 86_400.0
_USUAL_FOR, _TOGETHER = 7 * DAY, 1800.0


class Ids(msgspec.Struct, frozen=True):
    column: int
    keys: tuple[int, ...]
    clicky: bool
    """They get too many clicks, and not too few."""


class Period(msgspec.Struct, omit_defaults=True, eq=False):
    reason: str
    start: float
    end: float | None = None
    cause: Cause = "operator"
    treatment: Treatment = "set aside"
    segment: int = 0
    ids: Ids | None = None
    term: float = 0.0
    """How far its logit lies from the model's own."""
    settled: bool = False
    """Its term is no longer refined."""
    evidence: float = 0.0
    """For a rate, the clicks expected by its last diagnosis. For ids, the deviance in favour of having healed."""
    seen_at: float = 0.0
    """When it was found."""
    active_at: float = 0.0
    """When its ids last had a row."""
    expired: int = 0
    """Its rows that were set aside, and have since left the joined log."""

    @property
    def served(self) -> bool:
        return self.treatment in ("followed", "usual")

    def began_with(self, other: Period) -> bool:
        """Each began at some time between its start and when it was found."""
        return max(self.start, other.start) < min(max(p.seen_at, p.start) for p in (self, other)) + _TOGETHER

    def lasted(self, now: float) -> float:
        return (now if self.end is None else self.end) - self.start


class Timeline(msgspec.Struct, dict=True):
    schema: Schema
    periods: list[Period] = []

    @classmethod
    def of(cls, model: ClickModel) -> Timeline:
        """A model from another stream brings the changes that it had followed."""
        timeline, level = cls(model.schema), model.level or Level()
        terms = {0: level.overall}
        if level.segments:
            terms |= dict(zip(level.segments.keys.tolist(), level.segments.offsets.tolist(), strict=True))
        for number, segment in enumerate(timeline.segments):
            if term := terms.get(segment.key):
                start = (model.learned_at or 0.0) - DAY
                timeline.periods.append(Period("", start, None, "rate", "followed", number, term=term))
        return timeline

    @cached_property
    def segments(self) -> list[Segment]:
        return segments_of(self.schema)

    def copy(self) -> Timeline:
        copied = Timeline(self.schema, [msgspec.structs.replace(period) for period in self.periods])
        copied.segments = self.segments
        return copied

    @property
    def open(self) -> list[Period]:
        return [period for period in self.periods if period.end is None]

    def covering(self, batch: Batch) -> Iterator[tuple[Period, Bools]]:
        """The periods that bear on these rows, each with those that it covers."""
        first, last = batch.time.min(initial=np.inf), batch.time.max(initial=-np.inf)
        for period in self.periods:
            end = np.inf if period.end is None else period.end
            matters = period.term or period.ids or period.treatment == "set aside"
            if matters and period.start <= last and first < end:
                rows = (batch.time >= period.start) & (batch.time < end) & self.segments[period.segment].covers(batch)
                if period.ids:
                    rows &= np.isin(batch.keys[period.ids.column], np.array(period.ids.keys, np.uint64))
                yield period, rows

    def set_aside(self, batch: Batch) -> Bools:
        covered = [rows for period, rows in self.covering(batch) if period.treatment == "set aside"]
        return np.asarray(np.any([np.zeros(len(batch), bool), *covered], axis=0))

    def left_out(self, scored: ScoredRows) -> Bools:
        """A correction also goes with its row."""
        aside = self.set_aside(scored.rows)
        if scored.row_time is None:
            return aside
        return aside | self.set_aside(
            replace(scored.rows, time=np.where(scored.corrections, scored.row_time, scored.time))
        )

    def excluded(self, time: F64) -> Bools:
        """By an operator, which holds under any model's columns."""
        spans = [(time >= p.start) & (time < (p.end or np.inf)) for p in self.periods if p.cause == "operator"]
        return np.asarray(np.any([np.zeros(len(time), bool), *spans], axis=0))

    def applied(self, scored: ScoredRows) -> ScoredRows:
        """The rows that are to be learned, with their periods' terms among their offsets."""
        terms = [period.term * rows for period, rows in self.covering(scored.rows) if period.term]
        if terms:
            scored = msgspec.structs.replace(
                scored, rows=replace(scored.rows, offset=scored.rows.offset + np.sum(terms, axis=0))
            )
        return scored.take(~aside) if (aside := self.left_out(scored)).any() else scored

    def as_watched(self, scored: ScoredRows, segment: int | None = None) -> tuple[F64, Bools]:
        """The steady logits with all that is known added, and the rows that nothing else accounts for.

        What is known of the rate of `segment` is left out, so that it can be measured.
        """
        logits, ordinary = scored.expected, np.ones(len(scored), bool)
        for period, rows in self.covering(scored.rows):
            if period.segment == segment and period.cause in ("rate", "transition"):
                continue
            logits = logits + period.term * rows
            if period.ids or period.treatment == "set aside":
                ordinary &= ~rows
        return logits, ordinary

    def rates(self, segment: int) -> list[Period]:
        return [period for period in self.periods if period.cause == "rate" and period.segment == segment]

    def served_term(self, segment: int, apart_from: Period | None = None) -> float:
        return next((p.term for p in reversed(self.rates(segment)) if p.served and p is not apart_from), 0.0)

    def held_since_served(self, segment: int) -> list[Period]:
        held: list[Period] = []
        for period in self.rates(segment):
            held = [] if period.served else held + [period] * (period.treatment == "held")
        return held

    def usual_terms(self, segment: int, now: float, apart_from: Period | None = None) -> list[float]:
        """The served level, and for a week those that changes have led away from.

        A level that a return has ended counts for a day, in case the return was a fault.
        """
        changes, until = [0.0], dict[float, float]()
        for period in (period for period in self.rates(segment) if period.served and period is not apart_from):
            if period.term in changes:
                kept = changes.index(period.term) + 1
                changes, until = changes[:kept], until | dict.fromkeys(changes[kept:], period.start + DAY)
            else:
                changes, until = [*changes, period.term], until | {changes[-1]: period.start + _USUAL_FOR}
        return list({changes[-1], *(term for term, end in until.items() if now < end)})

    def level(self) -> Level | None:
        terms = {p.segment: p.term for p in self.periods if p.cause == "rate" and p.served}
        overall, moved = terms.pop(0, 0.0), [(self.segments[n], term) for n, term in terms.items() if term]
        if not moved:
            return Level(overall) if overall else None
        columns, keys = np.unique([s.column for s, _ in moved]), np.array([s.key for s, _ in moved], np.uint64)
        return Level(overall, Segments(columns, keys, np.array([term for _, term in moved])))

    def forget(self, before: float) -> None:
        """The last served level of a segment stays, however old."""
        last = {p.segment: p for p in self.periods if p.cause == "rate" and p.served}
        self.periods = [
            p for p in self.periods if p.end is None or p.end > before - _USUAL_FOR or last.get(p.segment) is p
        ]
