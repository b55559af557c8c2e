"""An operator's commands, which reach a running stream as files."""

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
from clickleaf.stream.guard.guard import CLICKS, Fault, Guard
from clickleaf.stream.loop import Loop
from clickleaf.stream.scored_rows import score_rows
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
    if command.action == "adopt":
        return _adopt(learning_model(command.model or ""), loop)
    trainer, guard = loop.trainer, loop.ensure_guard()
    through = (trainer.learned_until or 0.0) + 1e-6
    if command.action == "pause":
        if not any(fault.by_operator for fault in guard.open_faults):
            guard.faults.append(Fault("Paused by an operator.", through, by_operator=True))
        return "Paused. Impressions are still joined and logged, and not learned from."
    if command.action == "resume":
        for fault in guard.open_faults:
            fault.end = through if fault.by_operator else None
        return "Resumed, but the guard is still tripped." if guard.open_faults else "Resumed."
    if command.action == "accept":
        accepted = [fault for fault in guard.open_faults if not fault.by_operator]
        guard.faults = [fault for fault in guard.faults if fault not in accepted]
        guard.forget_usual()
        if accepted:
            loop.distrust(min(accepted, key=lambda fault: fault.start), folder)
        return "The stream as it is now counts as healthy, and the rows that were set aside have been learned."
    if not trainer.points and command.action == "rollback":
        raise InputError("The stream has learned nothing yet.")
    since = trainer.points[-1].time + 1e-6 if command.since is None else command.since
    end = command.until or through
    fault = Fault(f"An operator's {command.action}.", since, end, by_operator=True)
    if since >= end and command.since is not None:
        raise InputError(f"{spell(since, 'UTC')} is not before {spell(end, 'UTC')}, so that period has no rows.")
    out_of_reach = next((spell(p.time, "UTC") for p in trainer.points[:1] if since <= p.time and p.rows), None)
    if command.action == "rollback" and out_of_reach:
        raise InputError(f"The oldest restore point is from {out_of_reach}. Go back further with `adopt`.")
    guard.faults.append(fault)
    loop.distrust(fault, folder)
    done = f"Rows from {spell(since, 'UTC')} to {spell(end, 'UTC')} are out of all learning."
    return done + (f" What those before {out_of_reach} taught stays until new trees take over." if out_of_reach else "")


def _adopt(model: ClickModel, loop: Loop) -> str:
    """The joined log and restore points go: they hold another model's readings."""
    old, new = loop.model.schema, model.schema
    if loop.fields:
        require_columns("The stream of impressions", map(new.spellings, new.required_features), loop.fields)
    loop.stop_regrowing()
    previous, loop.regrowth, loop.held = loop.trainer, None, []
    loop.trainer = Trainer(model, previous.logged, previous.learned_until, files_made=previous.files_made)
    if loop.guard:
        faults = [fault for fault in loop.guard.faults if not fault.segment]
        trips, medians = (
            loop.guard.trips,
            dict(zip((c.name for c in old.number_columns), loop.guard.medians, strict=True)),
        )
        known = np.array([medians.get(column.name, 0.0) for column in model.schema.number_columns])
        loop.guard = Guard.watching(model.schema, known, model.volatility)
        loop.guard.faults, loop.guard.trips = [f for f in faults if f.end or f.by_operator or f.signal == CLICKS], trips
    joiner = loop.joiner
    joiner.waiting = [score_rows(model, _recast(scored.rows, old, new), scored.served) for scored in joiner.waiting]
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
