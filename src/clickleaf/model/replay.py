"""Going through a log as production would: predict each row, and learn it once its label delay has passed."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.outcomes.cut import at_age
from clickleaf.learners.online import Update
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, I64

_TICKS_PER_DELAY = 30
_UNTIMED_TICK = 32  # rows


def _clock(batch: Batch) -> F64:
    return np.where(np.isnan(batch.time), batch.serial, batch.time)


def release_times(batch: Batch, delay: float) -> F64:
    """The first tick after each row's label is known. Fixed ticks make the result independent of batching."""
    tick = _UNTIMED_TICK if np.isnan(batch.time).any() else max(delay / _TICKS_PER_DELAY, 1.0)
    return np.asarray(np.ceil((_clock(batch) + max(delay, 1e-3)) / tick) * tick)


def labels_due(labelled: Batch, predicted: Batch, delay: float) -> I64:
    """For each row of `predicted`, how many rows of `labelled` have been released by its time."""
    return np.searchsorted(release_times(labelled, delay), _clock(predicted), "right")


def _known_after(batch: Batch, delay: float, model: ClickModel) -> Batch:
    """A row near the cut may have had less time than that."""
    known = at_age(batch, delay, model.delays)
    return replace(known, coverages=np.minimum(known.coverage, np.full(len(batch), batch.coverage)))


def replay(model: ClickModel, batches: Iterable[Batch], delay: float) -> Iterator[tuple[Batch, F64]]:
    """Each batch with its logits. The batches must be in time order. The model learns as it goes."""
    waiting: deque[Batch] = deque()
    for unread in batches:
        batch = model.read_and_count(unread)
        waiting.append(model.sampled(batch if batch.delays is None else _known_after(batch, delay, model)))
        released = [waiting.popleft()]
        while waiting and (release_times(released[-1], delay) <= _clock(batch)[-1]).all():
            released.append(waiting.popleft())
        rows = Batch.concatenate(released)
        due = labels_due(rows, batch, delay)
        waiting.appendleft(rows.take(slice(due[-1], None)))
        updates = [examples and Update(examples, due) for examples in model.examples(rows.take(slice(0, due[-1])))]
        yield batch, model.forward(batch, updates=updates).logits
