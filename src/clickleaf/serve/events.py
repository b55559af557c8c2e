"""What a server logs of a ranking."""

import time
from typing import Any

import msgspec

from clickleaf.data.readers.json_lines import ITEMS
from clickleaf.join.event_format import ITEM, REQUEST, SHOWN, SHOWN_AT, TIME
from clickleaf.join.events import LOGGED_P, READINGS
from clickleaf.runtime.parallel import spans
from clickleaf.serve.messages import Row
from clickleaf.serve.ranking import Ranked, Ranker
from clickleaf.serve.rows import features_of

encode_lines = msgspec.json.Encoder().encode_lines
_LINE_BYTES = 256 << 10


def impression_lines(
    ranker: Ranker, request_id: Any, shown: bool, ranked: Ranked, rows: list[Row], shadow: list[float] | None
) -> bytes:
    """Event time is the server's clock, as it is for clicks, whatever time the features gave."""
    now, events, schema = time.time(), [], ranker.model.schema
    readings = ranked.batch.history[:, ranked.order].T.astype(float).round(5).tolist()
    for slot, (item, row) in enumerate(zip(ranked.items, rows, strict=True)):
        event = features_of(schema, row, "candidates")
        event |= {REQUEST: request_id, ITEM: item.item_id, TIME: now, schema.config.time or TIME: now}
        event |= {SHOWN: shown, SHOWN_AT: slot + 1, LOGGED_P: item.p, "model_version": ranker.version}
        event["propensity"] = float(ranked.propensities[slot])
        if ranker.model.history:
            event[READINGS] = readings[slot]
        if shadow:
            event["shadow_p"] = shadow[slot]
        events.append(event)
    return encode_lines(_compact(events))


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
