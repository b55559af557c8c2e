"""The live loop's whole state, and one step of it. Nothing here reads a clock or a source."""

from dataclasses import replace

import numpy as np

from clickleaf import progress
from clickleaf.arrays import F64
from clickleaf.data.batch import Batch, in_pieces
from clickleaf.data.schema import MAX_COLUMNS
from clickleaf.data.times import spell
from clickleaf.features.offsets import with_slots
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.stream import conversion, joined_rows
from clickleaf.stream.events import UNCONFIRMED, EventFormat, has_events
from clickleaf.stream.folder import Folder
from clickleaf.stream.forecasts import EXPECTED, SERVED, forecast, without_leaves
from clickleaf.stream.guard import Fault, Guard
from clickleaf.stream.joiner import Joiner
from clickleaf.stream.joining import Joining, Released
from clickleaf.stream.regrowth import Regrowth
from clickleaf.stream.settings import Settings
from clickleaf.stream.sources.base import Parcel
from clickleaf.stream.trainer import Trainer

_LONGEST_HOLD = 3 * 3600.0


class Loop(Joining, kw_only=True):
    trainer: Trainer
    guard: Guard | None = None
    """It is made from the first rows. With the guard off, it still keeps the operator's exclusions."""
    held: list[Batch] = []
    """Released rows that wait for the guard to make up its mind."""
    regrowth: Regrowth | None = None
    tree_swaps: int = 0
    dead_letter_bytes: int = 0
    commands_done: list[str] = []
    last_joined: dict[int, tuple[float, int]] = {}
    """Where others do the joining, the last row taken from each of their partitions."""
    fields: list[str] = []
    """Those that impressions have had, which another model may need."""

    @classmethod
    def new(cls, model: ClickModel, settings: Settings) -> "Loop":
        return cls(settings=settings, joiner=Joiner.empty(settings.window, settings.horizon), trainer=Trainer(model))

    @property
    def model(self) -> ClickModel:
        return self.trainer.model

    def files(self) -> set[str]:
        kept = {file.name for file in (*self.trainer.segments, *self.trainer.points)}
        return kept | set(self.regrowth.files if self.regrowth else ())

    def convert(self, parcel: Parcel, events: EventFormat) -> Batch:
        chunk = parcel.chunk()
        batch = conversion.with_features(chunk, events, self.model)
        if has_events(chunk):
            self.fields = sorted({*self.fields, *chunk.columns})[:MAX_COLUMNS]
        if not self.settings.joined:
            return batch
        joined_rows.label(batch, chunk, self.settings.window)
        new = joined_rows.unseen(batch.notes, self.last_joined)
        self.joiner.counts.duplicate_impressions += int((~new).sum())
        return batch.take(new)

    def step(self, now: float, folder: Folder) -> None:
        """Take in the events due before `now`, and learn from the impressions whose window has closed by then."""
        before = now if self.now is None else self.now
        released = joined_rows.take(self, now) if self.settings.joined else self.join(now)
        if released and (rows := self._labelled(released)):
            self._judge(rows, now, folder)
        elif self.model.history and self.trainer.logged and not self.held and not self.watcher().open_faults:
            self.model.history.known_until = now
        self._regrow(before, now, folder)
        self.trainer.expire(now - self.settings.retention)

    def read(self, events: Batch) -> Batch:
        """What a server logged with an impression stands. The rest is filled in from the model as it is now."""
        if not self.model.treatments:
            return self._read(events)
        return Batch.concatenate(list(in_pieces(self._read, events, self.model.config.threads)))

    def _read(self, events: Batch) -> Batch:
        batch = self.model.read(events)
        if events.history.shape == batch.history.shape and events.history.size:
            batch.history = np.where(np.isnan(events.history[0]), batch.history, events.history)
        notes = forecast(self.model, batch)
        logged = events.notes.get(SERVED, notes[SERVED])
        return replace(batch, notes=notes | {SERVED: np.where(np.isnan(logged), notes[SERVED], logged)})

    def _forget_leaves(self) -> None:
        self.waiting, self.held = list(map(without_leaves, self.waiting)), list(map(without_leaves, self.held))

    def distrusted(self) -> list[tuple[float, float]]:
        return [(fault.start, fault.end or np.inf) for fault in (self.guard.faults if self.guard else ())]

    def _labelled(self, released: Released) -> Batch:
        rows, delays, slots = released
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
        moved = with_slots(replace(rows, slot=np.where(slots > 0, shown, rows.slot)), self.model.slots)
        moved.notes = rows.notes | {name: rows.notes[name] + moved.offset - rows.offset for name in (SERVED, EXPECTED)}
        return moved

    def watcher(self, sample: Batch | None = None) -> Guard:
        if self.guard is None:
            columns = len(self.model.schema.number_columns)
            known = (values[~np.isnan(values)] for values in (sample.numbers if sample else np.empty((columns, 0))))
            medians = np.array([np.median(values) if len(values) else 0.0 for values in known])
            self.guard = Guard.watching(self.model.schema, medians, self.model.volatility)
        return self.guard

    def _expected(self, batch: Batch) -> F64:
        return sigmoid(batch.notes[EXPECTED]) * batch.trials * self.coverage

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
        self._forget_leaves()  # the restore point may be from before a swap
        if not self.settings.joined:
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
            if swapped:
                self._forget_leaves()
        if period and self.guard and not self.regrowth and now // period > before // period:
            self.regrowth = Regrowth.plan(self.trainer, self.guard, now, period, folder)
        if self.regrowth:
            self.regrowth.start(folder)
