"""The live loop's whole state, and one step of it. Nothing here reads a clock or a source."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.outcomes.segments import segment_codes
from clickleaf.data.parsing.times import spell
from clickleaf.data.schema import MAX_COLUMNS, Schema
from clickleaf.features.offsets import PositionBias, with_position_bias
from clickleaf.features.values import has_value
from clickleaf.join import joined_rows
from clickleaf.join.coverage import DelaySample, Intervals, SampledRows
from clickleaf.join.event_format import UNCONFIRMED, EventFormat, has_events
from clickleaf.join.events import ParsedImpressions, parse_impressions
from clickleaf.join.reader import Gap
from clickleaf.join.transports.base import EventBatch
from clickleaf.join.windowed import Released, WindowedJoin
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64, U64
from clickleaf.stream.final_labels import LateLabels
from clickleaf.stream.guard.guard import Guard
from clickleaf.stream.guard.timeline import DAY, Period, Timeline
from clickleaf.stream.late_outcomes import LateOutcomes
from clickleaf.stream.raw_log import RawLog
from clickleaf.stream.regrowth import Regrowth, RegrowthError, Waited
from clickleaf.stream.scored_rows import ScoredRows, score_impressions
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import Trainer
from clickleaf.stream.troubles import Troubles
from clickleaf.stream.waiting import Joiner, Spill

_LONGEST_HOLD = 3 * 3600.0
_VALUE_HALF_LIFE_DAYS = 30


class Era(msgspec.Struct):
    """The time of an earlier model, whose rows are still in the joined log."""

    until_row: int
    timeline: Timeline


class Adoption(msgspec.Struct):
    predecessor: str
    """The kept file of the model that was replaced."""
    judge_at: int | None = None
    """On probation, the number of rows since then at which the gate is next applied."""


class Loop(msgspec.Struct):
    joiner: Joiner
    trainer: Trainer
    guard: Guard
    """Switched off, it still keeps the operator's exclusions."""
    held: list[ScoredRows] = []
    """Released rows that wait for the guard to make up its mind."""
    spill: Spill = msgspec.field(default_factory=Spill)
    raw: RawLog = msgspec.field(default_factory=RawLog)
    eras: list[Era] = []
    adoption: Adoption | None = None
    regrowth: Regrowth | None = None
    tree_swaps: int = 0
    troubles: Troubles = msgspec.field(default_factory=Troubles)
    dead_letter_bytes: int = 0
    commands_done: list[str] = []
    last_joined: dict[int, tuple[float, int]] = {}
    """Where others do the joining, the last row taken from each of their partitions."""
    fields: list[str] = []
    """Those that impressions have had, which another model may need."""
    sample: DelaySample = msgspec.field(default_factory=DelaySample)
    late: LateOutcomes = msgspec.field(default_factory=LateOutcomes)
    caught: float = 1.0
    """Where outcomes are followed past the window, the mean coverage of the last rows."""

    @classmethod
    def begin(cls, model: ClickModel, settings: StreamSettings) -> Loop:
        return cls(WindowedJoin.empty(settings), Trainer(model), Guard(Timeline.of(model)))

    @property
    def model(self) -> ClickModel:
        return self.trainer.model

    @property
    def timeline(self) -> Timeline:
        return self.guard.timeline

    @property
    def settings(self) -> StreamSettings:
        return self.joiner.settings

    @property
    def delays(self) -> Delays | None:
        return self.sample.fitted or self.model.delays

    def late_labels(self, logged: Iterable[ScoredRows]) -> LateLabels | None:
        return LateLabels.of(logged, self.delays, self.joiner.now or 0.0) if self.settings.late_outcomes else None

    def schema(self) -> Schema:
        """For reading events. The stream's own side tables hold for any model that it comes to have."""
        self.model.schema = self.model.schema.with_tables(self.settings.lookup)
        return self.model.schema

    def configure(self, settings: StreamSettings) -> None:
        self.joiner.settings, self.joiner.hash_queue.horizon = settings, settings.remembered_for
        self.regrowth = self.regrowth if settings.regrow else None
        if not settings.guard and self.trainer.learned_until:
            self.guard.switch_off(self.trainer.learned_until + 1e-6)

    def files(self) -> set[str]:
        kept = {
            file.name for file in (*self.trainer.log_files, *self.trainer.points, *self.spill.files, *self.raw.files)
        }
        kept |= {self.adoption.predecessor} if self.adoption else set()
        return kept | set(self.regrowth.files if self.regrowth else ())

    def parse(self, polled: EventBatch, form: EventFormat) -> ParsedImpressions:
        chunk, history = polled.chunk(), self.model.history
        impressions = parse_impressions(chunk, form, self.schema(), 1 + history.width if history else 0)
        if self.settings.joined:
            joined_rows.label(impressions, chunk, self.settings.window)
        if has_events(chunk):
            self.fields = sorted({*self.fields, *chunk.columns})[:MAX_COLUMNS]
            impressions.origin = self.raw.add(chunk, float(impressions.time.max()))
        if not self.settings.joined:
            return impressions
        new = joined_rows.unseen(chunk, self.last_joined)
        self.joiner.counts.duplicate_impressions += int((~new).sum())
        return impressions.take(new)

    def step(self, now: float, folder: StateFolder) -> None:
        """Take in the events due before `now`, and learn from the impressions whose window has closed by then."""
        joiner, settings, trainer = self.joiner, self.settings, self.trainer
        before, missed = now if joiner.now is None else joiner.now, self._misses()
        if labelled := self._labelled(self._join(now, folder), folder):
            self._guard_and_learn(labelled, self._misses() - missed, now, folder)
        elif self.model.history and trainer.logged and not self.held and not self._distrusted(now):
            self.model.history.known_until = now
        self._regrow(before, now, folder)
        room = settings.disk_bytes - self.late.size
        trainer.expire(now - settings.retention, room - self.raw.size, self.timeline, folder)
        if self.model.values and now // DAY > before // DAY:
            self.model.values.forget(0.5 ** ((now // DAY - before // DAY) / _VALUE_HALF_LIFE_DAYS))
        unneeded = (
            trainer.expired_until if trainer.log_files else now - settings.retention - _LONGEST_HOLD - settings.window
        )
        self.raw.tend(unneeded or -np.inf, room / 2, trainer, folder)
        self.eras = [era for era in self.eras if any(file.rows <= era.until_row for file in trainer.log_files[:1])]
        self.timeline.forget(now - settings.retention)
        self.model.level = self.timeline.level()
        self.troubles.pass_time(joiner, now - before)
        while folder.damaged:
            self.troubles.note(f"{folder.damaged.pop()} is damaged or gone, and was passed over.", now)

    def _join(self, now: float, folder: StateFolder) -> Released[ScoredRows] | None:
        joiner, score = self.joiner, partial(score_impressions, self.model)
        if self.settings.joined:
            return joined_rows.step(joiner, now, score)
        if admitted := joiner.take_in(now, self._distrusted()):
            self.spill.put(score(admitted), joiner, self.trainer, folder)
        self.spill.bring_back(joiner.hash_queue.closing(now), joiner, self.trainer, folder)
        return joiner.release(now)

    def _misses(self) -> F64:
        return np.array([self.joiner.counts.orphan_clicks, self.joiner.counts.late_clicks], np.float64)

    def forget_leaves(self) -> None:
        for parts in (self.joiner.waiting, self.held):
            parts[:] = map(ScoredRows.without_leaves, parts)

    def _distrusted(self, after: float = -np.inf) -> Intervals:
        periods = (period for period in self.timeline.periods if period.treatment == "set aside" and not period.ids)
        return [(period.start, period.end or np.inf) for period in periods if (period.end or np.inf) > after]

    def _labelled(self, released: Released[ScoredRows] | None, folder: StateFolder) -> ScoredRows | None:
        """The released rows that were shown, and the corrections that are due."""
        joiner, settings = self.joiner, self.settings
        shown, late = self._shown(released) if released else None, joiner.late
        parts = [shown[0]] if shown else []
        if settings.late_outcomes:
            corrections, late = self.late.step(self.model, shown, self.delays, joiner, folder)
            parts += [corrections] if corrections else []
        self.sample.add_late(late)
        if settings.late_outcomes:  # a silence may be slowness, so no period is distrusted
            self.sample.refit(joiner.now or 0.0, settings, self.model.delays)
        else:
            self.sample.refit(joiner.now or 0.0, settings, joiner.delays, self._distrusted())
        if not parts:
            return None
        labelled = ScoredRows.concatenate(parts)
        if self.model.values:
            joiner.counts.bad_values += int(((labelled.rows.clicks > 0) & ~has_value(labelled.rows)).sum())
        return labelled.take(np.argsort(labelled.time, kind="stable")) if parts[1:] else labelled

    def _shown(self, released: Released[ScoredRows]) -> tuple[ScoredRows, U64] | None:
        """With their labels and coverage, and their keys."""
        joiner, scored, slots, late = self.joiner, released.impressions, released.slots, self.settings.late_outcomes
        scored.rows = replace(scored.rows, clicks=scored.rows.trials * ~np.isnan(released.delays))
        scored.rows.values = released.values if late or self.model.values else None
        scored.shown_at = slots
        if self.model.position_bias and (slots > 0).any():
            _move_to_slots(scored, slots, self.model.position_bias)
        usable = (slots != UNCONFIRMED) & (scored.rows.trials > 0)  # rows from before an `adopt` may lack its columns
        scored, keys, delays = (
            scored if usable.all() else scored.take(usable),
            released.keys[usable],
            released.delays[usable],
        )
        if not scored:
            return None
        if late or (joiner.coverage < 1 and not self.settings.joined):
            rows, codes = scored.rows, segment_codes(scored.rows)
            self.sample.add(
                SampledRows(keys, rows.time, delays, codes), 1 if late else joiner.hash_queue.remembered_share
            )
            if late:
                rows.delays, rows.coverages = (
                    delays,
                    self.delays.coverage(codes, self.settings.window) if self.delays else None,
                )
                self.caught = float(np.mean(rows.coverage))
            else:
                rows.coverages = self.sample.coverages(codes, joiner.coverage)
        return scored, keys

    def _guard_and_learn(self, released: ScoredRows, misses: F64, now: float, folder: StateFolder) -> None:
        self.held.append(released)
        if self.settings.guard:
            old, recent = self.timeline.copy(), partial(self.trainer.recent, unlogged=self.held, folder=folder)
            since = self.guard.watch(self.model, released, misses, now - self.settings.window, recent)
            _tell_changes(old, self.timeline, now)
            if since < np.inf:
                self.relearn(since, old, folder)
        overdue = now - self.held[0].time[-1] > _LONGEST_HOLD + self.settings.window
        if overdue or not self.guard.suspicious or sum(r.nbytes for r in self.held) > self.settings.memory_bytes / 8:
            self.learn_held(folder)

    def learn_held(self, folder: StateFolder) -> None:
        if self.held:
            self.trainer.take(ScoredRows.concatenate(self.held), self.timeline, self.joiner.now or 0.0, folder)
            self.held = []

    def relearn(self, since: float, old: Timeline, folder: StateFolder) -> None:
        """Bring the model into line with a timeline that has changed from `since` on."""
        if self.regrowth and since <= self.regrowth.point.time:
            self.stop_regrowing()
            self.regrowth = None
        model = self.model
        self.trainer.relearn(since, old, self.timeline, self.settings.window, folder)
        self.model.level = self.timeline.level()
        if self.model is not model:  # the restore point may be from before a swap
            self.forget_leaves()
        if not self.settings.joined:
            self.joiner.estimate_coverage(self.joiner.now or since, self._distrusted())

    def note_gap(self, gap: Gap, folder: StateFolder) -> None:
        """Impressions whose clicks were lost would be learned as negatives."""
        if gap.clicks_lost:
            old, (first, last) = self.timeline.copy(), gap.clicks_lost
            self.timeline.periods.append(Period(gap.reason, first - self.settings.window, last, "gap"))
            self.relearn(first - self.settings.window, old, folder)
        else:
            self.troubles.note(gap.reason, self.joiner.now)

    def rewind(self, first: float, latest: float) -> None:
        """A clock that was ahead had moved time on."""
        self.troubles.note(f"A wrong clock had moved the time on to {spell(self.joiner.now or 0, 'UTC')}.", first)
        self.stop_regrowing()
        self.joiner.rewind(first, latest)
        self.trainer.rewind(first)
        self.guard.rates = self.guard.watched_until = self.regrowth = None
        for period in self.timeline.periods:
            if period.cause != "operator":
                period.start, period.end = min(period.start, first), period.end and min(period.end, first)

    def stop_regrowing(self) -> None:
        if self.regrowth:
            self.regrowth.stop()

    def _regrow(self, before: float, now: float, folder: StateFolder) -> None:
        period, regrowth = self.settings.regrow, self.regrowth
        crowded = regrowth and self.trainer.bytes_after(regrowth.point.rows) > self.settings.disk_bytes / 4
        if regrowth and (now >= regrowth.decide_at or crowded):
            self.regrowth = None
            try:
                swapped = regrowth.decide(self.trainer, self.timeline, folder)
            except RegrowthError as error:
                return self.troubles.note(f"{error} The old ones stay.", now)
            progress.note(f"{spell(now, 'UTC')}: regrown trees {'took over' if swapped else 'were no better'}.")
            self.tree_swaps += swapped
            self.forget_leaves()
        if period and not self.regrowth and now // period > before // period:
            self.regrowth = Regrowth.plan(self.trainer, self.timeline, now, period, folder)
            if self.regrowth and self.settings.late_outcomes:
                self.regrowth.late = Waited(self.delays, now, self.late.dropped_until)
        return self.regrowth.start(folder) if self.regrowth else None


def _tell_changes(old: Timeline, new: Timeline, now: float) -> None:
    """Periods are only ever added or changed while the guard watches."""
    for was, period in zip_longest(old.periods, new.periods):
        if period.reason and period.treatment != "usual" and (not was or was.treatment != period.treatment):
            progress.note(f"{spell(now, 'UTC')}: {period.treatment}. {period.reason}")
        elif period.end and was and not was.end and not was.served and was.treatment != "learned":
            progress.note(f"{spell(now, 'UTC')}: over. {period.reason}")


def _move_to_slots(scored: ScoredRows, slots: F64, bias: PositionBias) -> None:
    """Rows were scored before their slots, which count from 1, were known."""
    rows, shown = scored.rows, bias.positions.take(np.nan_to_num(slots).astype(np.intp) - 1, mode="clip")
    scored.rows = moved = with_position_bias(replace(rows, slot=np.where(slots > 0, shown, rows.slot)), bias)
    scored.served, scored.expected = (
        logits + moved.offset - rows.offset for logits in (scored.served, scored.expected)
    )
