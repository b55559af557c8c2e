"""Events as batches, with the notes that the joiner goes by."""

import numpy as np

from clickleaf.data.arrow import fixed_width, is_list, nulls
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Cells, Chunk
from clickleaf.data.numbers import optional_numbers, read_numbers
from clickleaf.metrics import logit
from clickleaf.model.click_model import ClickModel
from clickleaf.stream.events import EventFormat, bare_events
from clickleaf.stream.forecasts import SERVED

LOGGED_P, READINGS = "logged_p", "history_readings"


def keyed(chunk: Chunk, events: EventFormat) -> Batch:
    batch = bare_events(events.times(chunk))
    batch.notes = {"key": events.keys(chunk), "slot": events.slots(chunk)}
    return batch


def with_features(chunk: Chunk, events: EventFormat, model: ClickModel) -> Batch:
    bare = keyed(chunk, events)
    batch, served = model.schema.batch(chunk, labelled=False, time=bare.time), logit(optional_numbers(chunk, LOGGED_P))
    clocks = sum(bool(column.clock) for column in model.schema.columns[-2:])  # a resent copy's time may differ
    batch.notes = bare.notes | {"content": batch.digests(but_last=clocks), SERVED: served}
    if model.history and (cells := chunk.find([READINGS])) is not None and is_list(cells.array):
        batch.history = _logged_readings(cells, 1 + model.history.width)
    return batch


def _logged_readings(cells: Cells, width: int) -> np.ndarray:
    """NaN for an impression that came without them, or with another model's."""
    readings = np.full((len(cells), width), np.nan, np.float32)
    lengths = np.where(nulls(cells.array), 0, fixed_width(cells.array.value_lengths(), np.int64))
    values = read_numbers(Cells(READINGS, cells.array.flatten(), lambda _: cells.locate(0)))
    readings[lengths == width] = np.nan_to_num(values[np.repeat(lengths == width, lengths)]).reshape(-1, width)
    return np.ascontiguousarray(readings.T)
