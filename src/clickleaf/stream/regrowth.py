"""Growing new trees from the joined log, in another process, and trying them before they take over."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cached_property, partial

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.metrics import losses, sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.parallel import die_with_parent
from clickleaf.stream.final_labels import LateLabels
from clickleaf.stream.guard.timeline import Timeline
from clickleaf.stream.scored_rows import training_examples
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import StoredFile, Trainer
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.pipeline import fit_clicks

TRIAL_SHARE = 1 / 12
"""Of the regrowth period: how long new trees have to grow, and the rows that they are tried on."""
_LEAST_ROWS = 2000
_PATIENCE_SECONDS = 1800.0  # of the wall clock, once the trial is over


class RegrowthError(Exception):
    pass


class Waited(msgspec.Struct):
    """What is known of late outcomes when a regrowth starts."""

    delays: Delays | None
    now: float
    dropped_until: float | None


class Regrowth(msgspec.Struct, dict=True):
    """It starts and ends at fixed event times, so the result does not depend on how long growing takes."""

    point: StoredFile
    log_files: list[StoredFile] = msgspec.field(name="segments")
    timeline: Timeline
    """As it was at the start."""
    decide_at: float
    late: Waited | None = None

    @classmethod
    def plan(
        cls, trainer: Trainer, timeline: Timeline, now: float, period: float, folder: StateFolder
    ) -> Regrowth | None:
        if not trainer.model.treatments or trainer.logged - trainer.first_row < _LEAST_ROWS:
            return None
        point = trainer.mark(folder, trainer.learned_until or now)
        return cls(point, trainer.own_files, timeline.copy(), now + TRIAL_SHARE * period)

    @property
    def name(self) -> str:
        return f"regrown-from-{self.point.name}"

    @property
    def files(self) -> list[str]:
        return [self.name, f"{self.name}.job", self.point.name, *(log_file.name for log_file in self.log_files)]

    @cached_property
    def _children(self) -> list[subprocess.Popen[bytes]]:
        return []

    def start(self, folder: StateFolder) -> None:
        """Not by multiprocessing, which would run the user's script again."""
        if not self._children and not (folder.kept / self.name).exists():
            folder.keep(f"{self.name}.job", self)
            self._children.append(subprocess.Popen([sys.executable, "-m", __name__, folder.path, f"{self.name}.job"]))

    def stop(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()

    def _finish(self, folder: StateFolder) -> None:
        self.start(folder)
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_PATIENCE_SECONDS)
        self.stop()
        if not (folder.kept / self.name).exists():
            raise RegrowthError(f"Regrowing the trees failed, with status {self._children[0].returncode}.")

    def decide(self, trainer: Trainer, timeline: Timeline, folder: StateFolder) -> bool:
        """Both models are scored frozen, on rows that came after both. The winner then learns those rows.

        Raises `RegrowthError` if there are no new trees to try.
        """
        self._finish(folder)
        candidate: ClickModel | None = folder.fetch_if_whole(self.name, ClickModel | None)
        if candidate is None or (incumbent := folder.fetch_if_whole(self.point.name, ClickModel)) is None:
            return False
        gain = sum(
            _loss(incumbent, b.rows) - _loss(candidate, b.rows)
            for b in trainer.rows_after(self.point.rows, timeline, folder)
        )
        if not gain > 0:
            return False
        for batch in trainer.rows_after(self.point.rows, timeline, folder):
            candidate.learn(training_examples(candidate, batch))
        live = trainer.model
        candidate.history, candidate.rows, candidate.files = live.history, live.rows, live.files
        candidate.learned_at, candidate.delays, candidate.values = live.learned_at, live.delays, live.values
        trainer.model = candidate
        trainer.mark(folder, trainer.learned_until or self.point.time)
        return True


def _loss(model: ClickModel, batch: Batch) -> float:
    return float(losses(sigmoid(model.score(batch)), *batch.true_counts()).sum())


def _grow(path: str, job_name: str) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(5)
    folder = StateFolder(path)
    job: Regrowth = folder.fetch(job_name, Regrowth)
    live: ClickModel = folder.fetch(job.point.name, ClickModel)
    schema = msgspec.structs.replace(live.schema, config=msgspec.structs.replace(live.config, baseline=None))
    logged = partial(Trainer(live, log_files=job.log_files).rows_after, 0, job.timeline, folder)
    rows = logged()
    if late := job.late:
        labelled = map(LateLabels.of(logged(), late.delays, late.now), rows)
        rows = filter(len, (scored.take(scored.time > (late.dropped_until or -np.inf)) for scored in labelled))
    with PartitionedLog.of((batch.rows for batch in rows), live.config.memory_bytes // 3) as partitions:
        try:
            candidate = fit_clicks(schema, partitions, Checkpoints(), live)
        except InputError:  # too few clicks to learn from
            candidate = None
    folder.keep(job.name, candidate)


if __name__ == "__main__":
    _grow(*sys.argv[1:])
