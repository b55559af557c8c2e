"""The guard. When a segment's rate changes it asks why, and marks the timeline accordingly."""

from collections.abc import Callable

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, Bools
from clickleaf.stream.guard import causes
from clickleaf.stream.guard.features import FeatureShares
from clickleaf.stream.guard.rates import CLICKS, EXPECTED, LATE, UNMATCHED, Change, Measurement, Rates
from clickleaf.stream.guard.timeline import DAY, Period, Timeline, Treatment
from clickleaf.stream.scored_rows import ScoredRows

RecentRows = Callable[[float], ScoredRows]
"""The latest rows, back to a time at most."""

_IDS_GONE, _IDS_HEALED = 3 * 3600.0, 16.0
_SAME, _OTHER = 2.5, 4.0  # standard errors


class Guard(msgspec.Struct):
    timeline: Timeline
    rates: Rates | None = None
    features: FeatureShares | None = None
    trips: int = 0
    watched_until: float | None = None
    searched_at: float = 0.0
    """When ids were last searched on a mere suspicion."""

    @property
    def suspicious(self) -> bool:
        return bool(self.rates and self.rates.suspect_since)

    def watch(self, model: ClickModel, scored: ScoredRows, misses: F64, until: float, recent: RecentRows) -> float:
        """Take in released rows, all from before `until`, and the counts of unmatched and of late clicks.

        Returns the time from which rows must be learned again, which is infinite if none must.
        """
        timeline = self.timeline
        self.rates = rates = self.rates or self._first_rates(model, recent)
        self.features = self.features or FeatureShares.of(model)
        since = float(scored.time.min()) if self.watched_until is None else min(self.watched_until, until)
        self.watched_until = until
        if shown := scored.without_corrections():
            self._watch_features(self.features.shifts(shown.rows), since, until)
        self._watch_ids(scored, until)
        rates.add(self._totals(scored, misses), since, until)
        changing = {period.segment for period in timeline.open if period.cause == "rate"}
        revised = [np.inf]
        if change := rates.find_change({segment: timeline.usual_terms(segment, until) for segment in changing}):
            revised.append(self._begin(rates, change, until).start)
        elif (start := rates.suspect_since) and until - self.searched_at > (until - start) / 4:
            self.searched_at = until
            culprits = self._culprits(*self._rows_of(0, recent(start), timeline.served_term(0), rates))
            if culprits and culprits.broken:  # a bot stands out long before it has surely moved the whole
                self._blame(culprits, start, until)
                rates.discard(start)
                revised.append(start)
        for period in (period for period in timeline.open if period.cause == "rate"):
            revised += [period.start] * self._review(rates, period, until, recent)
        return min(revised)

    def _first_rates(self, model: ClickModel, recent: RecentRows) -> Rates:
        """A rate that is open already, as after an upgrade, is measured from the rows that were logged in it."""
        rates = Rates.empty(len(self.timeline.segments), model.volatility)
        for period in (period for period in self.timeline.open if period.cause == "rate"):
            rates.priors[period.segment] = np.nan
            if not period.served:
                rates.earlier[period.segment] = self._totals(recent(period.start), np.zeros(2))[period.segment]
        return rates

    def _totals(self, scored: ScoredRows, misses: F64) -> F64:
        """Shape (segments, totals)."""
        timeline, rows = self.timeline, scored.rows

        def values(logits: F64, ordinary: Bools) -> F64:
            expected = (p := sigmoid(logits)) * rows.trials * rows.coverage
            return np.asarray(np.stack([rows.clicks, expected, expected * p]) * ordinary)

        members = np.array([segment.covers(rows) for segment in timeline.segments])
        totals = np.zeros((len(members), LATE + 1))
        totals[:, :UNMATCHED], totals[0, UNMATCHED:] = members @ values(*timeline.as_watched(scored)).T, misses
        for segment in {period.segment for period in timeline.open if period.cause == "rate"}:
            totals[segment, :UNMATCHED] = values(*timeline.as_watched(scored, segment)) @ members[segment]
        return totals

    def _watch_features(self, shifts: dict[str, str], since: float, now: float) -> None:
        alerts = [period for period in self.timeline.open if period.treatment == "learned"]
        for alert in alerts:
            alert.end = now if alert.lasted(now) > DAY else None
        for column, reason in shifts.items():
            if not any(alert.reason.startswith(f"{column} ") for alert in alerts):
                self.timeline.periods.append(Period(reason, since, None, "features", "learned", seen_at=now))

    def _watch_ids(self, scored: ScoredRows, now: float) -> None:
        rows = scored.rows
        for period, covered in self.timeline.covering(rows):
            if period.ids and period.end is None and period.treatment == "set aside":
                expected = _expected(rows, scored.expected + self.timeline.served_term(0))[covered].sum()
                gain = causes.ids_healing(rows.clicks[covered].sum(), expected, period.ids.clicky)
                period.evidence, period.active_at = (
                    max(period.evidence + gain, 0.0),
                    now if covered.any() else period.active_at,
                )
                period.end = now if period.evidence > _IDS_HEALED or now - period.active_at > _IDS_GONE else None

    def _begin(self, rates: Rates, change: Change, now: float) -> Period:
        timeline, start = self.timeline, float(rates.starts[change.cell])
        ended = next((period for period in timeline.rates(change.segment) if period.end is None), None)
        brief = rates.begin(change, 0.0 if ended is None else ended.term if ended.served else None)
        if ended:
            ended.end = start = max(start, ended.start)
            ended.cause = "transition" if brief and ended.treatment == "held" else "rate"
        timeline.periods.append(period := Period("", start, None, "rate", "held", change.segment, seen_at=now))
        return period

    def _review(self, rates: Rates, period: Period, now: float, recent: RecentRows) -> bool:
        """Judge a segment's present rate by all that is known. Returns whether its rows must be learned again."""
        timeline, segment = self.timeline, period.segment
        if period.served and period.lasted(now) > DAY:  # from then on, the learners follow its drift
            return False
        found, was_set_aside = rates.measure(segment), period.treatment == "set aside"
        served, revised = timeline.served_term(segment, period), False
        if not found.totals[EXPECTED]:
            return False
        # The learners learn with the term given. If it went on following them, they and it would drift apart for ever.
        term = period.term if period.settled and period.treatment != "usual" else found.term
        period.settled = found.settled
        if period.treatment == "followed":
            period.term = term
        elif (usual := self._usual_term(rates, period, found, served, now)) is not None:
            period.treatment, period.term, period.evidence = "usual", usual, 0.0
        else:
            period.treatment, period.term = "held" if period.served else period.treatment, term
            if found.totals[EXPECTED] > 2 * period.evidence:
                revised = self._diagnose(rates, period, found, served, now, recent)
        rates.priors[segment] = rates.ratio_at(segment, period.term) if period.treatment == "usual" else np.nan
        self._follow_in_time(segment, now)
        return revised or was_set_aside != (period.treatment == "set aside")

    def _usual_term(self, rates: Rates, period: Period, found: Measurement, served: float, now: float) -> float | None:
        """The usual level that this rate is, if any. Leaving the served one takes a clear sight of the other."""
        margin = _OTHER if period.treatment == "usual" else _SAME
        usual = self.timeline.usual_terms(period.segment, now, period) + [period.term] * (period.treatment == "usual")
        term = min(usual, key=lambda term: abs(term - found.term))
        if term != served:
            if causes.lost_as_unmatched(
                found.totals, found.totals[EXPECTED] * rates.ratio_at(period.segment, served), rates.usual_misses
            ):
                return None
            near = abs(term - served) / _OTHER
            return term if found.error < near and abs(term - found.term) < max(margin * found.error, near) else None
        silent = found.term - served < -np.log(causes.IMPLAUSIBLE)  # so few clicks that the error is no guide
        return term if abs(term - found.term) < margin * found.error and not silent else None

    def _rows_of(self, segment: int, scored: ScoredRows, served: float, rates: Rates) -> tuple[Batch, F64]:
        """Those that nothing else accounts for, with their logits at the served level."""
        logits, ordinary = self.timeline.as_watched(scored, segment)
        ordinary &= self.timeline.segments[segment].covers(scored.rows)
        return scored.rows.take(ordinary), logits[ordinary] + served + np.log(rates.biases[segment])

    def _culprits(self, rows: Batch, logits: F64) -> causes.Culprits | None:
        return causes.find_ids(self.timeline, rows, _expected(rows, logits)) if len(rows) else None

    def _blame(self, culprits: causes.Culprits, start: float, now: float) -> None:
        treatment: Treatment = "set aside" if culprits.broken else "learned"
        blamed = Period(culprits.reason, start, None, "ids", treatment, ids=culprits.ids, seen_at=now, active_at=now)
        self.timeline.periods.append(blamed)
        self.trips += culprits.broken

    def _diagnose(
        self, rates: Rates, period: Period, found: Measurement, served: float, now: float, recent: RecentRows
    ) -> bool:
        """Again each time that the evidence has doubled. Returns whether a few ids were to blame."""
        timeline, segment, totals = self.timeline, period.segment, found.totals
        rows, logits = self._rows_of(segment, scored := recent(period.start), served, rates)
        first, period.evidence, shifted = not period.reason, float(totals[EXPECTED]), self._features_shifted(period)
        if (culprits := self._culprits(rows, logits)) and (culprits.broken or culprits.minor or shifted):
            self._blame(culprits, period.start, now)
            period.treatment, period.term, period.evidence = "usual", served, 0.0
            rates.restart(segment)
            return True
        due = totals[EXPECTED] * rates.ratio_at(segment, served)
        broken = causes.broken_plumbing(totals, due, found.term - served, rates.usual_misses, rows, logits)
        excess = np.sum(scored.rows.clicks - _expected(scored.rows, scored.expected + timeline.served_term(0, period)))
        if shifted and abs(excess) < abs(totals[CLICKS] - due) / 2:
            broken = None  # clicks have only moved to other rows, along with the features
        what = broken or f"The click rate has {'risen' if found.term > served else 'fallen'}"
        counts = f"{totals[CLICKS]:,.0f} clicks where {due:,.0f} were expected"
        period.reason = f"{what} for {timeline.segments[segment].name}: {counts}."
        period.treatment = "set aside" if broken else "held"
        earlier = timeline.rates(segment)[:-1]
        self.trips += first and not (earlier and earlier[-1].treatment == period.treatment)
        return False

    def _features_shifted(self, period: Period) -> bool:
        return any(p.cause == "features" and p.began_with(period) for p in self.timeline.periods)

    def _follow_in_time(self, segment: int, now: float) -> None:
        """After a day, or at once if the rate moved because the features did."""
        if held := self.timeline.held_since_served(segment):
            if now - held[0].start >= DAY:
                max(held, key=lambda period: period.lasted(now)).treatment = "followed"
            elif self._features_shifted(held[0]):
                held[0].treatment = "followed"

    def findings(self) -> list[Period]:
        """What an operator could accept, the oldest first."""
        timeline = self.timeline
        held = [
            period
            for segment in {p.segment for p in timeline.periods}
            for period in timeline.held_since_served(segment)
        ]
        others = [p for p in timeline.open if p.cause != "operator" and p.treatment in ("set aside", "learned")]
        return sorted(held + others, key=lambda period: period.start)

    def first_change(self) -> list[Period]:
        """The oldest finding, and those of other kinds or segments that began with it."""
        together: dict[object, Period] = {}
        for finding in (findings := self.findings()):
            if finding.began_with(findings[0]):
                together.setdefault(finding.segment if finding.cause == "rate" else finding.reason, finding)
        sound = [finding for finding in together.values() if finding.treatment != "set aside"]
        return sound if findings and findings[0] in sound else list(together.values())

    def accept(self, finding: Period) -> None:
        """It is the world that changed."""
        now = self.watched_until or finding.start
        if finding.cause == "rate":
            finding.treatment = "followed"
        else:  # the steady head needs time to learn the ids
            finding.treatment, finding.end = "learned", now + DAY * bool(finding.ids)

    def switch_off(self, now: float) -> None:
        """What it has found ends here. A level that it has followed stays."""
        for segment in {
            period.segment for period in self.timeline.open if period.cause == "rate" and not period.served
        }:
            self.timeline.rates(segment)[-1].end = now
            term = self.timeline.served_term(segment)
            self.timeline.periods.append(Period("", now, None, "rate", "usual", segment, term=term))
        for period in self.findings():
            period.end = period.end or now
        self.rates = self.watched_until = None


def _expected(rows: Batch, logits: F64) -> F64:
    return sigmoid(logits) * rows.trials * rows.coverage
