"""Learning from joined rows, in a way that can be undone."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import msgspec
import numpy as np

from clickleaf.data.batch import PIECE_ROWS, at_least
from clickleaf.metrics import entropy, losses, sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import parallel
from clickleaf.stream.guard.timeline import Timeline
from clickleaf.stream.scored_rows import ScoredRows, training_examples
from clickleaf.stream.state.folder import StateFolder

_POINT_SPACING, _POINTS = 6 * 3600.0, 5
_POINT_ROWS, _RECENT_POINTS = 2_000_000, 3  # so that in heavy traffic, too, undoing takes under a minute
_RECENT_ROWS = 200_000
_LOG_FILE_BYTES, _LOGGED_ROWS = 64 << 20, 8192
_SCORE_HALF_LIFE = 6 * 3600.0


class StoredFile(msgspec.Struct, frozen=True):
    """A file in the state folder."""

    name: str
    rows: int
    """How many joined rows had been logged when it was written."""
    time: float
    """The latest of their times."""
    size: int = 0


class RunningScores(msgspec.Struct):
    """Sums of loss, trials, expected clicks and clicks: since the start, and fading over hours."""

    overall: tuple[float, ...] = (0.0,) * 4
    recent: tuple[float, ...] = (0.0,) * 4

    def add(self, scored: ScoredRows, elapsed: float) -> None:
        p, (clicks, trials) = sigmoid(scored.served), scored.rows.true_counts()
        sums = np.array([losses(p, clicks, trials).sum(), trials.sum(), p @ trials, clicks.sum()])
        self.overall = tuple((self.overall + sums).tolist())
        self.recent = tuple((np.array(self.recent) * 0.5 ** (elapsed / _SCORE_HALF_LIFE) + sums).tolist())

    def summary(self, background: float) -> dict[str, float | None]:
        found = {}
        for prefix, (loss, trials, expected, clicks) in (("", self.overall), ("recent_", self.recent)):
            found[f"{prefix}log_loss"] = loss / trials if trials else None
            found[f"{prefix}ne"] = loss / trials / entropy(background) if trials else None
            found[f"{prefix}calibration"] = expected / clicks if clicks else None
        return found


class Trainer(msgspec.Struct):
    """Every joined row is logged, set aside or not. The model is a restore point plus the logged rows after it,
    as the timeline has them learned, so undoing is relearning."""

    model: ClickModel
    logged: int = 0
    learned_until: float | None = None
    log_files: list[StoredFile] = msgspec.field(default=[], name="segments")
    unwritten: list[ScoredRows] = []
    points: list[StoredFile] = []
    files_made: int = 0
    scores: RunningScores = msgspec.field(default_factory=RunningScores)
    first_row: int = 0
    """The rows before this were logged under earlier models' columns."""
    expired_until: float | None = None

    @property
    def own_files(self) -> list[StoredFile]:
        return [log_file for log_file in self.log_files if log_file.rows > self.first_row]

    def take(self, batch: ScoredRows, timeline: Timeline, now: float, folder: StateFolder) -> None:
        """Log released rows and learn from them. `now` is the time by which their labels were known."""
        if not self.points:
            self.mark(folder, float(batch.time.min()) - 1e-3)
        batch.rows = replace(batch.rows, serial=self.logged + np.arange(len(batch)))
        self.unwritten.append(batch.without_leaves())
        self.logged += len(batch)
        latest = float(batch.time.max())
        clean = timeline.applied(batch)
        if len(clean):
            self.scores.add(clean, max(latest - (self.learned_until or latest), 0))
            self._learn(clean, now)
        self.learned_until = max(latest, self.learned_until or latest)
        if _slot(latest) > _slot(self.points[-1].time) or self.logged > self.points[-1].rows + _POINT_ROWS:
            self.mark(folder, self.learned_until)
        elif sum(part.nbytes for part in self.unwritten[-1:]) * len(self.unwritten) > _LOG_FILE_BYTES:
            self.write_log(folder)

    def _learn(self, scored: ScoredRows, now: float) -> None:
        model = self.model
        jobs = [partial(model.learn, training_examples(model, scored))]
        corrections, rows = scored.corrections, model.learn_values(scored.rows)
        if model.history:  # which counted each trial in full at its window
            jobs.append(partial(model.history.count, replace(rows, trials=rows.trials * ~corrections), now))
        parallel.side_by_side(operator.call, jobs, model.config.threads if len(scored) > PIECE_ROWS else 1)
        model.rows, model.learned_at = model.rows + int((~corrections).sum()), now

    def name_for(self, kind: str) -> str:
        self.files_made += 1
        return f"{kind}-{self.files_made:08d}"

    def write_log(self, folder: StateFolder) -> None:
        if self.unwritten:
            size = sum(part.nbytes for part in self.unwritten)
            log_file = StoredFile(self.name_for("joined"), self.logged, self.learned_until or 0.0, size)
            folder.keep_meanwhile(log_file.name, list(at_least(_LOGGED_ROWS, self.unwritten)))
            self.log_files, self.unwritten = [*self.log_files, log_file], []

    def mark(self, folder: StateFolder, time: float) -> StoredFile:
        """Make a restore point."""
        self.write_log(folder)
        point = StoredFile(self.name_for("model"), self.logged, time)
        folder.keep(point.name, self.model)
        older, recent = self.points[: 1 - _RECENT_POINTS], self.points[1 - _RECENT_POINTS :]
        self.points = [next(same) for _, same in groupby(older, lambda p: _slot(p.time))] + [*recent, point]
        while self.points[1:] and self.points[1].time < time - _POINTS * _POINT_SPACING:
            del self.points[0]
        return point

    def bytes_after(self, first: int) -> int:
        return sum(log_file.size for log_file in self.log_files if log_file.rows > first)

    def expire(self, before: float, room: float, timeline: Timeline, folder: StateFolder) -> None:
        """Old rows stay while a restore point needs them, unless there is no room. Then the point goes too."""
        while self.log_files:
            oldest = self.log_files[0]
            needed = oldest.time >= before or any(oldest.rows > point.rows for point in self.points[:1])
            if needed and self.bytes_after(0) <= room:
                return
            waiting = [p for p in timeline.open if p.treatment == "set aside" and p.start <= oldest.time]
            self.expired_until, waiting = oldest.time, waiting * (oldest.rows > self.first_row)
            for scored in rows_of([oldest], folder) if waiting else ():
                for period, rows in timeline.covering(scored.without_corrections().rows):
                    period.expired += int(rows.sum()) * (period in waiting)
            self.log_files, self.points = self.log_files[1:], [p for p in self.points if p.rows >= oldest.rows]

    def logged_after(self, first: int, folder: StateFolder) -> Iterator[ScoredRows]:
        """`first` is where a restore point stands."""
        return chain(rows_of([file for file in self.own_files if file.rows > first], folder), self.unwritten)

    def rows_after(self, first: int, timeline: Timeline, folder: StateFolder) -> Iterator[ScoredRows]:
        """As they are to be learned."""
        return filter(len, map(timeline.applied, self.logged_after(first, folder)))

    def recent(self, since: float, unlogged: list[ScoredRows], folder: StateFolder) -> ScoredRows:
        """Enough of the latest rows to tell what is wrong with them."""
        files = (reversed([*rows_of([file], folder)]) for file in reversed(self.own_files) if file.time >= since)
        parts, wanted = [], _RECENT_ROWS
        for part in chain(reversed(self.unwritten + unlogged), chain.from_iterable(files)):
            parts.append(part.without_leaves().take(np.flatnonzero(part.time >= since)[-wanted:]))
            if not (wanted := wanted - len(parts[-1])):
                break
        return ScoredRows.concatenate([part for part in parts if len(part)] or parts[:1])

    def relearn(self, since: float, old: Timeline, new: Timeline, window: float, folder: StateFolder) -> None:
        """Go back to before `since`, and learn the rows as the new timeline has them.

        Of the rows before the oldest restore point, those that are no longer set aside can still be learned.
        """
        if since > (self.learned_until or -np.inf):
            return
        usable = [point for point in self.points if point.time < since][::-1]
        restored = ((p, folder.fetch_if_whole(p.name, ClickModel)) for p in usable + self.points[len(usable) :])
        point, model = next((pair for pair in restored if pair[1]), (None, self.model))
        if point is None:
            self.write_log(folder)
        first, self.model = point.rows if point else self.logged, model
        self.points = self.points[: self.points.index(point) + 1] if point else []
        rows_before = model.rows
        for scored in rows_of([f for f in self.own_files if f.rows <= first and f.time >= since], folder):
            self._relearn(new.applied(scored.take(old.left_out(scored))), window)
        outdated = model.rows > rows_before
        for scored in self.rows_after(first, new, folder):
            self._relearn(scored, window)
        if outdated:
            self.points = []

    def _relearn(self, scored: ScoredRows, window: float) -> None:
        if len(scored):
            self._learn(scored, max(float(scored.time.max()) + window, self.model.learned_at or -np.inf))

    def rewind(self, now: float) -> None:
        """What was learned under a clock that was ahead counts as learned by `now`."""
        self.learned_until, self.model.learned_at = self.learned_until and now, self.model.learned_at and now
        self.log_files = [msgspec.structs.replace(file, time=min(file.time, now)) for file in self.log_files]
        self.points = [point for point in self.points if point.time <= now]
        if self.model.history:
            self.model.history.rewind(now)


def _slot(time: float) -> float:
    return time // _POINT_SPACING


def rows_of(log_files: Iterable[StoredFile], folder: StateFolder) -> Iterator[ScoredRows]:
    """A damaged file costs its own rows."""
    return chain.from_iterable(folder.fetch_if_whole(file.name, list[ScoredRows]) or () for file in log_files)
