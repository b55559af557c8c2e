"""Meeting a log as production would: predict each row, and learn it once its label delay has passed."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from clickleaf.arrays import F64, I64
from clickleaf.data.batch import Batch
from clickleaf.learners.base import Examples, Learner
from clickleaf.model.click_model import ClickModel

_TICKS_PER_DELAY = 30
_UNTIMED_TICK = 32  # rows


def _clock(batch: Batch) -> F64:
    return np.where(np.isnan(batch.time), batch.serial, batch.time)


def release_times(batch: Batch, delay: float) -> F64:
    """The first tick after each row's label is known. Fixed ticks make the result independent of batching."""
    tick = _UNTIMED_TICK if np.isnan(batch.time).any() else max(delay / _TICKS_PER_DELAY, 1.0)
    return np.asarray(np.ceil((_clock(batch) + max(delay, 1e-3)) / tick) * tick)


def lessons_due(taught: Batch, asked: Batch, delay: float) -> I64:
    """For each row of `asked`, how many rows of `taught` have been released by its time."""
    return np.searchsorted(release_times(taught, delay), _clock(asked), "right")


def predict_then_learn(learner: Learner, asked: Examples, taught: Examples, due: I64) -> F64:
    """The logit of each row i of `asked`, once the first `due[i]` rows of `taught` have been learned."""
    logits = np.empty(asked.rows)
    starts = np.flatnonzero(np.diff(due, prepend=-1))
    learned = 0
    for start, stop, until in zip(
        starts.tolist(), [*starts[1:].tolist(), asked.rows], due[starts].tolist(), strict=True
    ):
        learner.learn(taught, learned, until)
        learner.score(asked, start, stop, logits)
        learned = until
    return logits


def replay_step(model: ClickModel, asked: Batch, taught: Batch, due: I64) -> F64:
    """`predict_then_learn` for a whole model, on rows that it has read."""
    logits = []
    for head, frame, questions, lessons in zip(
        model.heads, model.frames(asked), model.examples(asked), model.examples(taught), strict=True
    ):
        if head.last and questions and lessons:
            logits.append(predict_then_learn(head.last.learner, questions, lessons, due))
        else:
            logits.append(head.logits(asked, frame))
    return model.blend(asked, logits.__getitem__)


def replay(model: ClickModel, batches: Iterable[Batch], delay: float) -> Iterator[tuple[Batch, F64]]:
    """Each batch with its logits. The batches must be in time order. The model learns as it goes."""
    waiting: deque[Batch] = deque()
    for unread in batches:
        batch = model.meet(unread)
        waiting.append(model.sampled(batch))
        ripe = [waiting.popleft()]
        while waiting and (release_times(ripe[-1], delay) <= _clock(batch)[-1]).all():
            ripe.append(waiting.popleft())
        rows = Batch.concatenate(ripe)
        due = lessons_due(rows, batch, delay)
        waiting.appendleft(rows.take(slice(due[-1], None)))
        yield batch, replay_step(model, batch, rows.take(slice(0, due[-1])), due)
