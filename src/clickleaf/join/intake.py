"""From a poll to events: how they are to be read, and what becomes of those that cannot be."""

from collections.abc import Callable, Iterable

import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.config.training import Config
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.join.event_format import FAR_AHEAD, ITEM, REQUEST, SHOWN, TIME, EventFormat, default_key, has_events
from clickleaf.join.transports.base import EventBatch
from clickleaf.runtime.arrays import F64, Bools
from clickleaf.runtime.errors import InputError

Polls = Iterable[EventBatch | None]

_OPENING_EVENTS = 500


def event_format(shown: Polls, clicked: Polls | None, settings: StreamSettings, config: Config) -> EventFormat | None:
    """None while it cannot be told: there is no impression yet, or no click that shows whether they name the item.

    `clicked` is None if no click is to come.
    """
    first = (settings.key or (REQUEST,))[0]
    if (impressions := _sample(shown, first)) is None:
        return None
    key = settings.key or default_key([impressions])
    if not settings.key and ITEM in key and clicked is not None:
        if (clicks := _sample(clicked, first)) is not None:
            key = default_key([clicks])
        elif impressions.find([SHOWN]) is None:  # a server's clicks always do
            return None
    times = tuple(dict.fromkeys(filter(None, (settings.time, config.time, TIME))))
    spelled = config.time_format if not config.time or impressions.find([config.time]) else None
    return EventFormat(key, times, config.timezone, settings.time_format or spelled)


def _sample(polls: Polls, key: str) -> Chunk | None:
    return next((c for c in map(first_readable, polls) if c and has_events(c) and c.find([key]) is not None), None)


def first_readable(polled: EventBatch | None) -> Chunk | None:
    """Its first events that are not all heartbeats."""
    count, chunk = len(polled) if polled else 0, None
    for start in range(0, count, _OPENING_EVENTS) if polled else ():
        assert polled
        part = polled.part(start, min(count, start + _OPENING_EVENTS))
        chunk = max(convert_or_set_aside(part, lambda p: p.chunk(), lambda *_: None), key=len, default=None)
        if chunk is None or has_events(chunk):
            break
    return chunk


def convert_or_set_aside[Converted](
    polled: EventBatch, convert: Callable[[EventBatch], Converted], set_aside: Callable[[EventBatch, InputError], None]
) -> list[Converted]:
    """Halve a batch that has a malformed event until that event stands alone."""
    try:
        return [convert(polled)] if len(polled) else []
    except (ValueError, TypeError, ArithmeticError, NotImplementedError, RecursionError) as error:
        if len(polled) == 1:
            set_aside(polled, error if isinstance(error, InputError) else InputError(repr(error)))
            return []
    halves = polled.part(0, len(polled) // 2), polled.part(len(polled) // 2, len(polled))
    return [batch for half in halves for batch in convert_or_set_aside(half, convert, set_aside)]


def misdated(times: F64, latest: float | None, wall: float) -> Bools:
    """Those that are far past both the wall clock and the events before them. They would never come due."""
    if latest is None and times.min() > wall:  # simulated traffic may lie in the future
        latest = float(times.min())
    ceiling = max(wall, latest or wall)
    ahead = np.append(ceiling, np.sort(times[times > ceiling]))
    return np.asarray(times >= ahead[1:][np.diff(ahead) > FAR_AHEAD].min(initial=np.inf))
