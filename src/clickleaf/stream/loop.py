"""The live loop's whole state, and one step of it. Nothing here reads a clock or a source."""

from dataclasses import replace

import msgspec
import numpy as np

from clickleaf import progress
from clickleaf.arrays import F64
from clickleaf.data.batch import Batch
from clickleaf.data.times import spell
from clickleaf.errors import InputError
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.stream.coverage import coverage
from clickleaf.stream.events import NO_IMPRESSION, UNCONFIRMED, EventFormat
from clickleaf.stream.folder import Folder
from clickleaf.stream.guard import Fault, Guard
from clickleaf.stream.inlet import Inlet
from clickleaf.stream.joiner import BYTES_PER_ID, Joiner
from clickleaf.stream.regrowth import Regrowth
from clickleaf.stream.settings import Settings
from clickleaf.stream.trainer import SERVED, Trainer

_EXPECTED = "expected"
_COVERAGE_CLICKS = 200_000
_LONGEST_HOLD = 3 * 3600.0


class OutOfRoomError(InputError):
    pass


class Loop(msgspec.Struct):
    settings: Settings
    joiner: Joiner
    trainer: Trainer
    guard: Guard | None = None
    """It is made from the first rows. With the guard off, it still keeps the operator's exclusions."""
    events: EventFormat | None = None
    impressions: Inlet = msgspec.field(default_factory=Inlet)
    clicks: Inlet = msgspec.field(default_factory=Inlet)
    now: float | None = None
    waiting: list[Batch] = []
    """The joiner's impressions, as the model read them."""
    held: list[Batch] = []
    """Released rows that wait for the guard to make up its mind."""
    first_clicks: F64 = msgspec.field(default_factory=lambda: np.empty((2, 0)))
    """The impressions' times and the delays of recent clicks."""
    coverage: float = 1.0
    coverage_at: float = 0.0
    orphan_share: float = 0.0
    regrowth: Regrowth | None = None
    tree_swaps: int = 0
    late_impressions: int = 0
    dead_letters: int = 0
    dead_letter_bytes: int = 0
    commands_done: list[str] = []

    @classmethod
    def new(cls, model: ClickModel, settings: Settings) -> "Loop":
        return cls(settings, Joiner.empty(settings.window, settings.horizon), Trainer(model))

    @property
    def model(self) -> ClickModel:
        return self.trainer.model

    def files(self) -> set[str]:
        kept = {file.name for file in (*self.trainer.segments, *self.trainer.points)}
        return kept | set(self.regrowth.files if self.regrowth else ())

    def check_room(self) -> None:
        """Before a step, so that a refusal leaves the state whole."""
        ids, rows = BYTES_PER_ID * self.joiner.size, sum(batch.nbytes for batch in self.waiting)
        if ids + rows > self.settings.memory * 2**30:
            oldest = float(self.joiner.queue.time[0])
            filled = max((self.now or oldest) - oldest, 1e-3)
            needed = ids * max(self.settings.horizon / filled, 1) + rows * max(self.settings.window / filled, 1)
            raise OutOfRoomError(
                f"At this rate the window and horizon need about {needed / 2**30:.2g} GB, and --memory allows "
                f"{self.settings.memory:g}. Nothing is lost: run again with more --memory or a shorter --horizon."
            )

    def step(self, now: float, folder: Folder) -> None:
        """Take in the events due before `now`, and learn from the impressions whose window has closed by then."""
        before = now if self.now is None else self.now
        if impressions := self.impressions.take(now):
            self._admit(impressions, before)
        self._match(self.clicks.take(now), now)
        if released := self._release(now):
            self._judge(released, now, folder)
        elif self.model.history and self.trainer.logged and not self.held and not self.watcher().open_faults:
            self.model.history.known_until = now
        self.now = now
        self._regrow(before, now, folder)
        self.trainer.expire(now - self.settings.retention)

    def _admit(self, batch: Batch, before: float) -> None:
        stale = batch.time < before - self.settings.window  # its click may have been dropped as an orphan
        real = batch.notes["slot"] != NO_IMPRESSION
        stale &= real & (self.now is not None)
        if stale.any() or not real.all():
            self.late_impressions += int(stale.sum())
            batch = batch.take(real & ~stale)
        accepted = self.joiner.add_impressions(
            batch.notes["key"], batch.notes["content"], batch.time, batch.notes["slot"]
        )
        if not accepted.all():
            batch = batch.take(accepted)
        if len(batch):
            self.waiting.append(self.read(batch))

    def read(self, events: Batch) -> Batch:
        """What a server logged with an impression stands. The rest is filled in from the model as it is now."""
        batch = self.model.read(events)
        if events.history.shape == batch.history.shape and events.history.size:
            batch.history = np.where(np.isnan(events.history[0]), batch.history, events.history)
        steady, blended = self.model.score_both(batch)
        logged = events.notes.get(SERVED, blended)
        batch.notes = {SERVED: np.where(np.isnan(logged), blended, logged), _EXPECTED: steady}
        return batch

    def _match(self, clicks: Batch | None, now: float) -> None:
        joiner = self.joiner
        if clicks or len(joiner.early_keys):
            orphans, early = joiner.counts.orphan_clicks, len(joiner.early_keys)
            keys = clicks.notes["key"] if clicks else np.empty(0, np.uint64)
            time, slots = (clicks.time, clicks.notes["slot"]) if clicks else np.empty((2, 0))
            firsts, count = joiner.add_clicks(keys, time, slots, now), int(np.isnan(slots).sum())
            self.first_clicks = np.concatenate([self.first_clicks, firsts], axis=1)[:, -_COVERAGE_CLICKS:]
            unmatched = max(joiner.counts.orphan_clicks - orphans + len(joiner.early_keys) - early, 0)
            self.orphan_share += (unmatched - count * self.orphan_share) / (count + 30)
        if now - self.coverage_at > self.first_clicks.shape[1] / _COVERAGE_CLICKS * 3600:
            self.estimate_coverage(now)

    def estimate_coverage(self, now: float) -> None:
        time, delays = self.first_clicks
        trusted = time >= now - max(self.settings.retention, 2 * self.settings.horizon)
        for fault in self.guard.faults if self.guard else ():
            trusted &= (time < fault.start) | (time >= (fault.end or np.inf))
        self.coverage = coverage(now - time[trusted], delays[trusted], self.settings.window, self.joiner.horizon)
        self.coverage_at = now

    def _release(self, now: float) -> Batch | None:
        delays, slots = self.joiner.release(now)
        parts, wanted = [], len(delays)
        while wanted:
            oldest = self.waiting[0]
            parts.append(oldest if len(oldest) <= wanted else oldest.take(slice(0, wanted)))
            self.waiting[:1] = [] if len(oldest) <= wanted else [oldest.take(slice(wanted, None))]
            wanted -= len(parts[-1])
        if not parts:
            return None
        rows = Batch.concatenate(parts)
        rows = replace(rows, clicks=rows.trials * ~np.isnan(delays), coverage=self.coverage)
        if self.model.slots and (slots > 0).any():
            rows = self._in_slots(rows, slots)
        telling = (slots != UNCONFIRMED) & (rows.trials > 0)  # rows from before an `adopt` may lack its columns
        return rows if telling.all() else rows.take(telling)

    def _in_slots(self, rows: Batch, slots: F64) -> Batch:
        """Rows were scored before their slots, which count from 1, were known."""
        assert self.model.slots
        positions = self.model.slots.positions
        shown = positions.take(np.nan_to_num(slots).astype(np.intp) - 1, mode="clip")
        moved = self.model.with_slots(replace(rows, slot=np.where(slots > 0, shown, rows.slot)))
        moved.notes = {name: logits + moved.offset - rows.offset for name, logits in rows.notes.items()}
        return moved

    def watcher(self, sample: Batch | None = None) -> Guard:
        if self.guard is None:
            columns = len(self.model.schema.number_columns)
            known = (values[~np.isnan(values)] for values in (sample.numbers if sample else np.empty((columns, 0))))
            medians = np.array([np.median(values) if len(values) else 0.0 for values in known])
            self.guard = Guard.watching(self.model.schema, medians, self.model.volatility)
        return self.guard

    def _expected(self, batch: Batch) -> F64:
        return sigmoid(batch.notes[_EXPECTED]) * batch.trials * self.coverage

    def _judge(self, released: Batch, now: float, folder: Folder) -> None:
        guard = self.watcher(released)
        self.held.append(released)
        if self.settings.guard:
            ailing = guard.open_faults
            coming = np.array(
                [self.joiner.waiting_clicks(), sum(self._expected(batch).sum() for batch in self.waiting)]
            )
            fault = guard.watch(released, self._expected(released), self.orphan_share, coming)
            for healed in (healed for healed in ailing if healed.end is not None):
                progress.note(f"{spell(now, 'UTC')}: healthy again, after: {healed.reason}")
            if fault:
                progress.note(f"{spell(now, 'UTC')}: the guard tripped. {fault.reason}")
                self.distrust(fault, folder)
        if (
            not (guard.suspicious and self.settings.guard)
            or now - self.held[0].time[0] > _LONGEST_HOLD + self.settings.window
        ):
            self.trainer.take(Batch.concatenate(self.held), guard, now, folder)
            self.held = []

    def distrust(self, fault: Fault, folder: Folder) -> None:
        """Undo what was learned since the start of a fault that the guard has listed, or has ceased to."""
        if self.regrowth and fault.start <= self.regrowth.point.time:
            self.stop_regrowing()
            self.regrowth = None
        self.trainer.undo(fault.start, self.watcher(), self.settings.window, folder)
        self.estimate_coverage(self.now or fault.start)

    def stop_regrowing(self) -> None:
        if self.regrowth:
            self.regrowth.stop()

    def _regrow(self, before: float, now: float, folder: Folder) -> None:
        period = self.settings.regrow
        if self.regrowth and now >= self.regrowth.decide_at:
            swapped = self.regrowth.decide(self.trainer, self.watcher(), folder)
            progress.note(f"{spell(now, 'UTC')}: regrown trees {'took over' if swapped else 'were no better'}.")
            self.tree_swaps, self.regrowth = self.tree_swaps + swapped, None
        if period and self.guard and not self.regrowth and now // period > before // period:
            self.regrowth = Regrowth.plan(self.trainer, self.guard, now, period, folder)
        if self.regrowth:
            self.regrowth.start(folder)
