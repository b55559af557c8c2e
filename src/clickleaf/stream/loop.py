"""The live loop's whole state, and one step of it. Nothing here reads a clock or a source."""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.data.batch import Batch
from clickleaf.data.parsing.times import spell
from clickleaf.data.schema import MAX_COLUMNS
from clickleaf.features.offsets import PositionBias, with_position_bias
from clickleaf.join import joined_rows
from clickleaf.join.event_format import UNCONFIRMED, EventFormat, has_events
from clickleaf.join.events import ParsedImpressions, parse_impressions
from clickleaf.join.transports.base import EventBatch
from clickleaf.join.windowed import Intervals, Released, WindowedJoin
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.stream.guard.checks import watch
from clickleaf.stream.guard.guard import Fault, Guard
from clickleaf.stream.regrowth import Regrowth
from clickleaf.stream.scored_rows import ScoredRows, score_impressions
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import Trainer

_LONGEST_HOLD = 3 * 3600.0


class Loop(msgspec.Struct):
    joiner: WindowedJoin[ParsedImpressions, ScoredRows]
    trainer: Trainer
    guard: Guard | None = None
    """It is made from the first rows. With the guard off, it still keeps the operator's exclusions."""
    held: list[ScoredRows] = []
    """Released rows that wait for the guard to make up its mind."""
    regrowth: Regrowth | None = None
    tree_swaps: int = 0
    dead_letter_bytes: int = 0
    commands_done: list[str] = []
    last_joined: dict[int, tuple[float, int]] = {}
    """Where others do the joining, the last row taken from each of their partitions."""
    fields: list[str] = []
    """Those that impressions have had, which another model may need."""

    @property
    def model(self) -> ClickModel:
        return self.trainer.model

    @property
    def settings(self) -> StreamSettings:
        return self.joiner.settings

    def files(self) -> set[str]:
        kept = {file.name for file in (*self.trainer.log_files, *self.trainer.points)}
        return kept | set(self.regrowth.files if self.regrowth else ())

    def parse(self, polled: EventBatch, form: EventFormat) -> ParsedImpressions:
        chunk, history = polled.chunk(), self.model.history
        impressions = parse_impressions(chunk, form, self.model.schema, 1 + history.width if history else 0)
        if has_events(chunk):
            self.fields = sorted({*self.fields, *chunk.columns})[:MAX_COLUMNS]
        if not self.settings.joined:
            return impressions
        joined_rows.label(impressions, chunk, self.settings.window)
        new = joined_rows.unseen(chunk, self.last_joined)
        self.joiner.counts.duplicate_impressions += int((~new).sum())
        return impressions.take(new)

    def step(self, now: float, folder: StateFolder) -> None:
        """Take in the events due before `now`, and learn from the impressions whose window has closed by then."""
        joiner, score = self.joiner, partial(score_impressions, self.model)
        before = now if joiner.now is None else joiner.now
        if self.settings.joined:
            released = joined_rows.step(joiner, now, score)
        else:
            released = joiner.step(now, score, self._distrusted())
        if released and (labelled := self._labelled(released)):
            self._guard_and_learn(labelled, now, folder)
        elif self.model.history and self.trainer.logged and not self.held and not self.ensure_guard().open_faults:
            self.model.history.known_until = now
        self._regrow(before, now, folder)
        self.trainer.expire(now - self.settings.retention)

    def _forget_leaves(self) -> None:
        for parts in (self.joiner.waiting, self.held):
            parts[:] = map(ScoredRows.without_leaves, parts)

    def _distrusted(self) -> Intervals:
        return [(fault.start, fault.end or np.inf) for fault in (self.guard.faults if self.guard else ())]

    def _labelled(self, released: Released[ScoredRows]) -> ScoredRows:
        scored, slots = released.impressions, released.slots
        clicks = scored.rows.trials * ~np.isnan(released.delays)
        scored.rows = replace(scored.rows, clicks=clicks, coverage=self.joiner.coverage)
        if self.model.position_bias and (slots > 0).any():
            _move_to_slots(scored, slots, self.model.position_bias)
        usable = (slots != UNCONFIRMED) & (scored.rows.trials > 0)  # rows from before an `adopt` may lack its columns
        return scored if usable.all() else scored.take(usable)

    def ensure_guard(self, sample: Batch | None = None) -> Guard:
        if self.guard is None:
            columns = len(self.model.schema.number_columns)
            known = (values[~np.isnan(values)] for values in (sample.numbers if sample else np.empty((columns, 0))))
            medians = np.array([np.median(values) if len(values) else 0.0 for values in known])
            self.guard = Guard.watching(self.model.schema, medians, self.model.volatility)
        return self.guard

    def _expected(self, scored: ScoredRows) -> F64:
        return sigmoid(scored.expected) * scored.rows.trials * self.joiner.coverage

    def _guard_and_learn(self, released: ScoredRows, now: float, folder: StateFolder) -> None:
        guard, joiner = self.ensure_guard(released.rows), self.joiner
        self.held.append(released)
        if self.settings.guard:
            were_open = guard.open_faults
            coming = [joiner.hash_queue.waiting_clicks(), sum(self._expected(rows).sum() for rows in joiner.waiting)]
            fault = watch(guard, released.rows, self._expected(released), joiner.orphan_share, np.array(coming))
            for healed in (healed for healed in were_open if healed.end is not None):
                progress.note(f"{spell(now, 'UTC')}: healthy again, after: {healed.reason}")
            if fault:
                progress.note(f"{spell(now, 'UTC')}: the guard tripped. {fault.reason}")
                self.distrust(fault, folder)
        overdue = now - self.held[0].time[0] > _LONGEST_HOLD + self.settings.window
        if overdue or not (guard.suspicious and self.settings.guard):
            self.trainer.take(ScoredRows.concatenate(self.held), guard, now, folder)
            self.held = []

    def distrust(self, fault: Fault, folder: StateFolder) -> None:
        """Undo what was learned since the start of a fault that the guard has listed, or has ceased to."""
        if self.regrowth and fault.start <= self.regrowth.point.time:
            self.stop_regrowing()
            self.regrowth = None
        self.trainer.undo(fault.start, self.ensure_guard(), self.settings.window, folder)
        self._forget_leaves()  # the restore point may be from before a swap
        if not self.settings.joined:
            self.joiner.estimate_coverage(self.joiner.now or fault.start, self._distrusted())

    def stop_regrowing(self) -> None:
        if self.regrowth:
            self.regrowth.stop()

    def _regrow(self, before: float, now: float, folder: StateFolder) -> None:
        period = self.settings.regrow
        if self.regrowth and now >= self.regrowth.decide_at:
            swapped = self.regrowth.decide(self.trainer, self.ensure_guard(), folder)
            progress.note(f"{spell(now, 'UTC')}: regrown trees {'took over' if swapped else 'were no better'}.")
            self.tree_swaps, self.regrowth = self.tree_swaps + swapped, None
            if swapped:
                self._forget_leaves()
        if period and self.guard and not self.regrowth and now // period > before // period:
            self.regrowth = Regrowth.plan(self.trainer, self.guard, now, period, folder)
        if self.regrowth:
            self.regrowth.start(folder)


def _move_to_slots(scored: ScoredRows, slots: F64, bias: PositionBias) -> None:
    """Rows were scored before their slots, which count from 1, were known."""
    rows, shown = scored.rows, bias.positions.take(np.nan_to_num(slots).astype(np.intp) - 1, mode="clip")
    scored.rows = moved = with_position_bias(replace(rows, slot=np.where(slots > 0, shown, rows.slot)), bias)
    scored.served, scored.expected = (
        logits + moved.offset - rows.offset for logits in (scored.served, scored.expected)
    )
