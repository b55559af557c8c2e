"""An operator's commands."""

from typing import Literal

import msgspec

from clickleaf.data.parsing.times import spell
from clickleaf.model.click_model import ClickModel
from clickleaf.model.loading import load
from clickleaf.runtime.errors import InputError
from clickleaf.stream.guard.timeline import Period
from clickleaf.stream.loop import Loop
from clickleaf.stream.promotion import adopt, undo_adoption
from clickleaf.stream.state.folder import StateFolder


class Command(msgspec.Struct, omit_defaults=True):
    action: Literal["pause", "resume", "accept", "rollback", "exclude", "adopt"]
    since: float | None = None
    until: float | None = None
    model: str | None = None
    force: bool = False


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
        return adopt(learning_model(command.model or ""), command.force, loop, folder)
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
    later_point = any(point.rows > loop.trainer.first_row for point in loop.trainer.points)
    if command.action == "rollback" and command.since is None and loop.adoption and not later_point:
        undo_adoption(loop, folder)
        return "Undid the last adoption: its predecessor is back, as it was then."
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
    if command.since is None:
        done = f"Went back to the last restore point. {done}"
        if loop.adoption:
            done += f" To undo the adoption before it, adopt {folder.kept / loop.adoption.predecessor} with --force."
    return done + (f" What those before {out_of_reach} taught stays until new trees take over." if out_of_reach else "")
