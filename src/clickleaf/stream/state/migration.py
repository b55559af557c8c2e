"""A state folder's files of format 1, whose loop was its own joiner and whose rows kept all else in `notes`."""

from typing import Any

Json = dict[str, Any]
_JOINERS = ("settings", "now", "first_clicks", "coverage", "coverage_at", "orphan_share", "late_impressions")


def from_format_1(state: Any) -> Any:
    """A part of the joined log, or a checkpoint. A regrowth's job is written anew before it is read."""
    if isinstance(state, list):
        return list(map(_scored_rows, state))
    if not state or "trainer" not in state:
        return state
    joiner = {name: state.pop(name) for name in (*_JOINERS, "dead_letters")}
    joiner |= {
        "hash_queue": _hash_queue(state["joiner"]),
        "form": state["events"],
        "waiting": from_format_1(state["waiting"]),
    }
    for side in ("impressions", "clicks"):
        joiner[side] = state[side] | {"buffered": list(map(_events, state[side]["buffered"]))}
    trainer = state["trainer"] | {"unwritten": from_format_1(state["trainer"]["unwritten"])}
    old = state["guard"] or {"schema": trainer["model"]["schema"]}
    guard = {"timeline": _timeline(old), "trips": old.get("trips", 0)}
    regrowth = state["regrowth"] and state["regrowth"] | {"timeline": _timeline(state["regrowth"]["guard"])}
    held = from_format_1(state["held"])
    return state | {"joiner": joiner, "trainer": trainer, "guard": guard, "regrowth": regrowth, "held": held}


def _hash_queue(queue: Json) -> Json:
    """An impression waited from its own time, and a click that waited had no slot or value."""
    early = [queue["early_keys"], queue["early_time"], *[queue["early_time"] | {"fill": "nan"}] * 2]
    return queue | {"queue": [*queue["queue"], queue["queue"][2]], "early": early}


def _timeline(guard: Json) -> Json:
    """A fault that is still open is judged again, and its rows are learned if the plumbing is sound."""
    periods = [
        fault | {"cause": "operator" if fault.get("by_operator") else "rate", "evidence": 0.0}
        for fault in guard.get("faults", ())
    ]
    return {"schema": guard["schema"], "periods": periods}


def _scored_rows(batch: Json) -> Json:
    """Their leaves were only a cache, and are found again."""
    notes = batch.pop("notes")
    return {"rows": batch, "served": notes["logit"], "expected": notes["expected"]}


def _events(batch: Json) -> Json:
    """A click takes only the fields that it has."""
    notes: Json = batch.pop("notes")
    renamed = {"logged_logit": notes.get("logit"), "coverage": notes.get("click_coverage")}
    return notes | renamed | {"time": batch["time"], "rows": batch}
