"""An operator's commands."""

from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from clickleaf.data.batch import Bags, Batch
from clickleaf.data.parsing.chunk import require_columns
from clickleaf.data.parsing.times import spell
from clickleaf.data.schema import Column, Schema
from clickleaf.model.click_model import ClickModel
from clickleaf.model.loading import load
from clickleaf.runtime.errors import InputError
from clickleaf.stream.guard.guard import Guard
from clickleaf.stream.guard.timeline import Period, Timeline
from clickleaf.stream.loop import Loop
from clickleaf.stream.scored_rows import ScoredRows, score_rows
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import Trainer


class Command(msgspec.Struct, omit_defaults=True):
    action: Literal["pause", "resume", "accept", "rollback", "exclude", "adopt"]
    since: float | None = None
    until: float | None = None
    model: str | None = None


def learning_model(path: str) -> ClickModel:
    model = load(path)
    if not isinstance(model, ClickModel) or not model.learns:
        raise InputError(f"{path} cannot learn from clicks: it is a snapshot, or predicts one of many classes.")
    return model


def carry_out(command: Command, loop: Loop, folder: StateFolder) -> str:
    """Returns what was done, in words."""
    through = (loop.trainer.learned_until or 0.0) + 1e-6
    pauses = [period for period in loop.timeline.open if period.cause == "operator"]
    if command.action == "adopt":
        return _adopt(learning_model(command.model or ""), loop, folder)
    if command.action == "accept":
        return _accept(loop, folder)
    if command.action == "pause":
        loop.timeline.periods += [] if pauses else [Period("Paused by an operator.", through)]
        return "Paused. Impressions are still joined and logged, and not learned from."
    if command.action == "resume":
        for pause in pauses:
            pause.end = through
        tripped = any(finding.treatment != "learned" for finding in loop.guard.findings())
        return "Resumed, but the guard is still tripped." if tripped else "Resumed."
    return _exclude(command, through, loop, folder)


def _accept(loop: Loop, folder: StateFolder) -> str:
    """Only the first change: a fault that came on top of it is not what the operator has judged."""
    if not (findings := loop.guard.first_change()):
        return "There is nothing to accept: the guard sets no rows aside, and holds no level. Learned 0 rows."
    old, rows = loop.timeline.copy(), loop.model.rows
    set_aside = [finding for finding in findings if finding.treatment == "set aside"]
    for finding in findings:
        loop.guard.accept(finding)
    if set_aside:
        loop.relearn(set_aside[0].start, old, folder)
    loop.model.level = loop.timeline.level()
    expired = sum(finding.expired for finding in set_aside)
    lines = [f"Accepted: {finding.reason}" for finding in findings]
    lines += [f"Learned {loop.model.rows - rows:,} rows that were set aside; {expired:,} had expired."]
    return "\n".join(lines + [f"Not accepted: {other.reason}" for other in loop.guard.findings()])


def _exclude(command: Command, through: float, loop: Loop, folder: StateFolder) -> str:
    points = loop.trainer.points
    if not points and command.action == "rollback":
        raise InputError("The stream has no restore point yet.")
    since, end = points[-1].time + 1e-6 if command.since is None else command.since, command.until or through
    if since >= end and command.since is not None:
        raise InputError(f"{spell(since, 'UTC')} is not before {spell(end, 'UTC')}, so that period has no rows.")
    out_of_reach = next((spell(p.time, "UTC") for p in points[:1] if since <= p.time and p.rows), None)
    if command.action == "rollback" and out_of_reach:
        raise InputError(f"The oldest restore point is from {out_of_reach}. Go back further with `adopt`.")
    old = loop.timeline.copy()
    loop.timeline.periods.append(Period(f"An operator's {command.action}.", since, end))
    loop.relearn(since, old, folder)
    done = f"Rows from {spell(since, 'UTC')} to {spell(end, 'UTC')} are out of all learning."
    return done + (f" What those before {out_of_reach} taught stays until new trees take over." if out_of_reach else "")


def _adopt(model: ClickModel, loop: Loop, folder: StateFolder) -> str:
    """The joined log and restore points go: they hold another model's readings."""
    old, new = loop.model.schema, model.schema
    if loop.fields:
        require_columns("The stream of impressions", map(new.spellings, new.required_features), loop.fields)
    loop.stop_regrowing()
    previous, loop.regrowth, loop.held = loop.trainer, None, []
    loop.trainer = Trainer(model, previous.logged, previous.learned_until, files_made=previous.files_made)
    timeline = Timeline.of(model)
    timeline.periods += [p for p in loop.timeline.periods if p.treatment == "set aside" and not p.segment and not p.ids]
    loop.guard = Guard(timeline, trips=loop.guard.trips)

    def rescored(scored: ScoredRows) -> ScoredRows:
        return score_rows(model, _recast(scored.rows, old, new), scored.served)

    joiner = loop.joiner
    joiner.waiting = list(map(rescored, joiner.waiting))
    loop.spill.change(rescored, previous, loop.trainer, folder)
    for impressions in joiner.impressions.buffered:
        impressions.rows = _recast(impressions.rows, old, new)
    return f"Adopted. The offsets and {joiner.hash_queue.waiting:,} waiting impressions are kept."


def _recast(batch: Batch, old: Schema, new: Schema) -> Batch:
    """Rows under another model's columns. If it needs one that was not kept, they are joined but not learned."""

    def places(was: list[Column], now: list[Column]) -> list[int]:
        known = {(column.name, column.seed): place for place, column in enumerate(was)}
        return [known.get((column.name, column.seed), -1) for column in now]

    numbers, keys = places(old.number_columns, new.number_columns), places(old.key_columns, new.key_columns)
    same_bags = old.bag_columns == new.bag_columns
    whole = -1 not in numbers + keys and (same_bags or not new.bag_columns)
    return replace(
        batch,
        numbers=np.vstack([batch.numbers, np.full(len(batch), np.nan)])[numbers],
        keys=np.vstack([batch.keys, np.ones(len(batch), np.uint64)])[keys],
        bags=batch.bags if same_bags else Bags.empty(len(batch)),
        trials=batch.trials * whole,
        offset=np.zeros(len(batch)),
        history=np.empty((0, len(batch)), np.float32),
    )
