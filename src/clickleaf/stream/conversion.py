"""Events as batches, with the notes that the joiner goes by."""

import numpy as np

from clickleaf.data.arrow import fixed_width, is_list, nulls
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Cells, Chunk
from clickleaf.data.numbers import optional_numbers, read_numbers
from clickleaf.data.schema import Schema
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
    batch.notes = bare.notes | {"content": _features_digest(batch, model.schema), SERVED: served}
    if model.history and (cells := chunk.find([READINGS])) is not None and is_list(cells.array):
        batch.history = _logged_readings(cells, 1 + model.history.width)
    return batch


def _features_digest(batch: Batch, schema: Schema) -> np.ndarray:
    """`EventFormat.contents` for nothing, from what is hashed already."""
    clock = sum(bool(column.clock) for column in schema.columns[-2:])
    numbers = np.nan_to_num(batch.numbers[: len(batch.numbers) - clock]).view(np.uint64)
    return np.asarray(batch.keys[: len(batch.keys) - clock].sum(axis=0) + numbers.sum(axis=0))


def _logged_readings(cells: Cells, width: int) -> np.ndarray:
    """NaN for an impression that came without them, or with another model's."""
    readings = np.full((len(cells), width), np.nan, np.float32)
    lengths = np.where(nulls(cells.array), 0, fixed_width(cells.array.value_lengths(), np.int64))
    values = read_numbers(Cells(READINGS, cells.array.flatten(), lambda _: cells.locate(0)))
    readings[lengths == width] = np.nan_to_num(values[np.repeat(lengths == width, lengths)]).reshape(-1, width)
    return np.ascontiguousarray(readings.T)
