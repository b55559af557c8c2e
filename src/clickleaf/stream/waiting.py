"""Waiting impressions that do not fit in memory. They stand in line behind the joiner's own."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from clickleaf.join.events import ParsedImpressions
from clickleaf.join.windowed import WindowedJoin
from clickleaf.stream.scored_rows import ScoredRows, score_rows
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import StoredFile, Trainer

Joiner = WindowedJoin[ParsedImpressions, ScoredRows]


class Spill(msgspec.Struct):
    files: list[StoredFile] = []
    """Each with the number of its own rows."""

    def put(self, scored: ScoredRows, joiner: Joiner, trainer: Trainer, folder: StateFolder) -> None:
        room = joiner.settings.memory_bytes / 2 - sum(rows.nbytes for rows in joiner.waiting)
        if (spilled := sum(file.size for file in self.files)) + scored.nbytes <= room and spilled:
            self.bring_back(joiner.hash_queue.waiting - len(scored), joiner, trainer, folder)
        if self.files or scored.nbytes > room:
            self.files.append(_store(scored, trainer, folder))
        else:
            joiner.waiting.append(scored)

    def bring_back(self, count: int, joiner: Joiner, trainer: Trainer, folder: StateFolder) -> None:
        """Until the joiner has so many rows."""
        while sum(map(len, joiner.waiting)) < count:
            joiner.waiting.append(_fetch(self.files.pop(0), trainer, folder))

    def change(
        self, function: Callable[[ScoredRows], ScoredRows], old: Trainer, new: Trainer, folder: StateFolder
    ) -> None:
        self.files = [_store(function(_fetch(file, old, folder)), new, folder) for file in self.files]


def _store(scored: ScoredRows, trainer: Trainer, folder: StateFolder) -> StoredFile:
    file = StoredFile(trainer.name_for("waiting"), len(scored), float(scored.time.max()), scored.nbytes)
    folder.keep_meanwhile(file.name, scored.without_leaves())
    return file


def _fetch(file: StoredFile, trainer: Trainer, folder: StateFolder) -> ScoredRows:
    """Rows with no trials keep the places of a damaged file's, and are not learned."""
    scored: ScoredRows | None = folder.fetch_if_whole(file.name, ScoredRows)
    if scored is None:
        nothing = np.zeros(file.rows)
        blank = trainer.model.schema.blank_batch(nothing + file.time, nothing)
        blank.numbers[:], blank.keys[:] = 0, 1
        scored = score_rows(trainer.model, replace(blank, trials=nothing), nothing)
    return scored
