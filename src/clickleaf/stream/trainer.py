"""Learning from joined rows, in a way that can be undone."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import msgspec
import numpy as np

from clickleaf.data.batch import PIECE_ROWS, at_least
from clickleaf.metrics import entropy, losses, observed
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import parallel
from clickleaf.stream.guard.guard import Guard
from clickleaf.stream.scored_rows import ScoredRows, training_examples
from clickleaf.stream.state.folder import StateFolder

_POINT_SPACING, _POINTS = 6 * 3600.0, 5
_LOG_FILE_BYTES, _LOGGED_ROWS = 64 << 20, 8192
_SCORE_HALF_LIFE = 6 * 3600.0


class StoredFile(msgspec.Struct, frozen=True):
    """A file in the state folder."""

    name: str
    rows: int
    """How many joined rows had been logged when it was written."""
    time: float
    """The latest of their times."""


class RunningScores(msgspec.Struct):
    """Sums of loss, trials, expected clicks and clicks: since the start, and fading over hours."""

    overall: tuple[float, ...] = (0.0,) * 4
    recent: tuple[float, ...] = (0.0,) * 4

    def add(self, scored: ScoredRows, elapsed: float) -> None:
        batch = scored.rows
        p = observed(scored.served, 1.0, batch.coverage)
        sums = np.array(
            [losses(p, batch.clicks, batch.trials).sum(), batch.trials.sum(), p @ batch.trials, batch.clicks.sum()]
        )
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
    """Every joined row is logged, suspect or not. The model is a restore point plus the logged rows after it
    that the guard does not suspect, so undoing is relearning."""

    model: ClickModel
    logged: int = 0
    learned_until: float | None = None
    log_files: list[StoredFile] = msgspec.field(default=[], name="segments")
    unwritten: list[ScoredRows] = []
    points: list[StoredFile] = []
    files_made: int = 0
    scores: RunningScores = msgspec.field(default_factory=RunningScores)

    def take(self, batch: ScoredRows, guard: Guard, now: float, folder: StateFolder) -> None:
        """Log released rows and learn from them. `now` is the time by which their labels were known."""
        if not self.points:
            self.mark(folder, float(batch.time.min()) - 1e-3)
        batch.rows = replace(batch.rows, serial=self.logged + np.arange(len(batch)))
        self.unwritten.append(batch.without_leaves())
        self.logged += len(batch)
        latest = float(batch.time.max())
        clean = _clean(batch, guard)
        if len(clean):
            self.scores.add(clean, max(latest - (self.learned_until or latest), 0))
            self._learn(clean, now)
        self.learned_until = max(latest, self.learned_until or latest)
        if latest // _POINT_SPACING > self.points[-1].time // _POINT_SPACING:
            self.mark(folder, latest)
        elif sum(part.nbytes for part in self.unwritten[-1:]) * len(self.unwritten) > _LOG_FILE_BYTES:
            self.write_log(folder)

    def _learn(self, scored: ScoredRows, now: float) -> None:
        model = self.model
        jobs = [partial(model.learn, training_examples(model, scored))]
        jobs += [partial(model.history.count, scored.rows, now)] if model.history else []
        parallel.side_by_side(operator.call, jobs, model.config.threads if len(scored) > PIECE_ROWS else 1)
        model.rows += len(scored)

    def _name(self, kind: str) -> str:
        self.files_made += 1
        return f"{kind}-{self.files_made:08d}"

    def write_log(self, folder: StateFolder) -> None:
        if self.unwritten:
            log_file = StoredFile(self._name("joined"), self.logged, self.learned_until or 0.0)
            folder.keep_meanwhile(log_file.name, list(at_least(_LOGGED_ROWS, self.unwritten)))
            self.log_files, self.unwritten = [*self.log_files, log_file], []

    def mark(self, folder: StateFolder, time: float) -> StoredFile:
        """Make a restore point."""
        self.write_log(folder)
        point = StoredFile(self._name("model"), self.logged, time)
        folder.keep(point.name, self.model)
        self.points = [*self.points, point]
        while self.points[1:] and self.points[1].time < time - _POINTS * _POINT_SPACING:
            del self.points[0]
        return point

    def expire(self, before: float) -> None:
        needed = self.points[0].rows if self.points else self.logged
        self.log_files = [log_file for log_file in self.log_files if log_file.time >= before or log_file.rows > needed]

    def rows_after(self, first: int, guard: Guard, folder: StateFolder) -> Iterator[ScoredRows]:
        """Logged rows that are not suspect. `first` is where a restore point stands."""
        written = (
            folder.fetch(log_file.name, list[ScoredRows]) for log_file in self.log_files if log_file.rows > first
        )
        return filter(len, (_clean(batch, guard) for batch in chain(chain.from_iterable(written), self.unwritten)))

    def undo(self, since: float, guard: Guard, window: float, folder: StateFolder) -> None:
        """Go back to before `since`, and relearn what is still trusted."""
        if not self.points or since > (self.learned_until or since):
            return
        self.points = [point for point in self.points if point.time < since] or self.points[:1]
        self.model = folder.fetch(self.points[-1].name, ClickModel)
        for batch in self.rows_after(self.points[-1].rows, guard, folder):
            self._learn(batch, float(batch.time.max()) + window)


def _clean(batch: ScoredRows, guard: Guard) -> ScoredRows:
    suspect = guard.suspects(batch.rows)
    return batch.take(~suspect) if suspect.any() else batch
