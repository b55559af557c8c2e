"""Local times that name no offset, in the hour that comes twice when the clocks go back."""

from dataclasses import replace

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.times import to_local
from clickleaf.join.event_format import EventFormat
from clickleaf.runtime.arrays import F64

REPEATED = "repeated"
_HOUR = 3600.0


def repeated_by(form: EventFormat, chunk: Chunk, times: F64) -> F64:
    """How much later each event may have been, as such a time is read as the first of the two."""
    shifts = np.maximum(to_local(times, form.timezone) + _HOUR - to_local(times + _HOUR, form.timezone), 0).round()
    return shifts * (msgspec.structs.replace(form, timezone="UTC").times(chunk) != times) if shifts.any() else shifts


def with_clicks_after_impressions(events: Batch) -> Batch:
    """Of the delays that a click's time and its impression's allow, each click gets the one nearest to none."""
    shifts = events.passthrough.get(REPEATED)
    if shifts is None or not shifts.any():
        return events
    keys, time, is_click = events.keys[0], events.time.copy(), events.clicks > 0
    doubtful = np.unique(time[shifts > 0] // _HOUR)
    near = np.isin(time // _HOUR, doubtful[:, None] + np.arange(-1, 3)) & np.isin(keys, keys[shifts > 0])
    shown, clicks = np.flatnonzero(near & ~is_click), np.flatnonzero(near & is_click)
    shown, clicks = shown[np.argsort(keys[shown])], clicks[np.isin(keys[clicks], keys[shown])]
    own = shown[np.searchsorted(keys[shown], keys[clicks])]
    delays = time[clicks] - time[own] + np.stack([np.zeros(len(clicks)), shifts[clicks], -shifts[own]])
    time[clicks] = time[own] + delays[np.abs(delays).argmin(axis=0), np.arange(len(clicks))]
    return replace(events, time=time)
