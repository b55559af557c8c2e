"""What a server logs of a ranking."""

import time
from typing import Any

import msgspec

from clickleaf.data.inference import OWN_COLUMNS
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.readers.json_lines import ITEMS
from clickleaf.join.event_format import ITEM, REQUEST, SHOWN, SHOWN_AT, TIME
from clickleaf.join.events import LOGGED_P, READINGS
from clickleaf.runtime.parallel import spans
from clickleaf.serve.messages import Row
from clickleaf.serve.ranking import Ranked, Ranker
from clickleaf.serve.rows import DEEPEST, features_of

encode_lines = msgspec.json.Encoder().encode_lines
_LINE_BYTES, _MOST_FIELDS = 256 << 10, 1000
_RESERVED = OWN_COLUMNS | {ITEM, ITEMS, TIME, "click", "joined"}
_logged: dict[str, bool] = {}


def impression_lines(
    ranker: Ranker, request_id: Any, shown: bool, ranked: Ranked, rows: list[Row], shadow: list[float] | None
) -> bytes:
    """Event time is the server's clock, as it is for clicks, whatever time the features gave."""
    now, events, schema = time.time(), [], ranker.model.schema
    readings = ranked.batch.history[:, ranked.order].T.astype(float).round(5).tolist()
    for slot, (item, row) in enumerate(zip(ranked.items, rows, strict=True)):
        event = features_of(schema, row, "candidates")
        event |= _other_fields(row, event)
        event |= {REQUEST: request_id, ITEM: item.item_id, TIME: now, schema.config.time or TIME: now}
        event |= {
            SHOWN: shown,
            SHOWN_AT: slot + 1,
            LOGGED_P: float(ranked.p[ranked.order[slot]]),
            "model_version": ranker.version,
        }
        event["propensity"] = float(ranked.propensities[slot])
        if ranker.model.history:
            event[READINGS] = readings[slot]
        if shadow:
            event["shadow_p"] = shadow[slot]
        events.append(event)
    return encode_lines(_compact(events))


def _other_fields(row: Row, features: Row, prefix: str = "", depth: int = 0) -> Row:
    """Those that the model does not use, so that a later one can. Each name becomes a column, so they are limited."""
    found: Row = {}
    for name, value in row.items():
        if (name := prefix + name) in features or not _is_logged(name):
            continue
        if isinstance(value, dict):
            found |= _other_fields(value, features, f"{name}.", depth + 1) if depth < DEEPEST else {}
        elif not isinstance(value, list) or not any(isinstance(entry, list | dict) for entry in value):
            found[name] = value
    return found


def _is_logged(name: str) -> bool:
    if name not in _logged and len(_logged) < _MOST_FIELDS:
        _logged[name] = fold(name) not in _RESERVED
    return _logged.get(name, False)


def _compact(events: list[Row]) -> list[Row]:
    """An event for each item, unless repeating what they share would take far more room than the request did."""
    if len(msgspec.json.encode(events[0])) * len(events) < _LINE_BYTES:
        return events
    shared = {name: value for name, value in events[0].items() if all(e.get(name, e) is value for e in events)}
    own = [{name: value for name, value in event.items() if name not in shared} for event in events]
    repeated, each = len(msgspec.json.encode(shared)), len(msgspec.json.encode(own)) // len(own)
    if repeated < 4 * each:
        return events
    return [shared | {ITEMS: own[span]} for span in spans(len(own), max(_LINE_BYTES, repeated) // each + 1)]
