"""Models of format 1, wherever they stand in a file. Fields that were added with a default need no step here."""

from typing import Any


def models_from_format_1(state: Any) -> Any:
    if isinstance(state, list):
        return list(map(models_from_format_1, state))
    if not isinstance(state, dict):
        return state
    state = {name: models_from_format_1(value) for name, value in state.items()}
    if state.get("kind") == "wide-deep" and isinstance(rows := state.get("unfinished"), list):
        rows.append(rows[-1])  # as their offsets, which count only under a curve, and these models have none
    if "kept_negatives" in state and (coverage := state.pop("coverage", 1)) != 1:  # a batch had one for all its rows
        state["coverages"] = state["trials"] | {"fill": coverage}
    if "name" in state and "kind" in state and state.pop("any_case", False):
        state["case"] = "ascii"
    if state.get("kind") == "clicks" and (state.get("treatments") or {}).get("folds_by_content"):
        state["grouping"] = {"by": "content"}
    return state
