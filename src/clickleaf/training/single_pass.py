"""One pass of `--recipe online` over a long log, which is never stored."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf import metrics
from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.model.click_model import ClickModel, HeadExamples
from clickleaf.model.head import Head
from clickleaf.runtime import parallel, progress
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import Dataset
from clickleaf.training.last_layer import LastLayer
from clickleaf.training.leakage import refuse_leaks
from clickleaf.training.plan import LearnerPlan
from clickleaf.training.treatments import named_crosses
from clickleaf.training.validation import record_held_out

OPENING_ROWS = 250_000
"""A log that ends sooner is worth several passes."""
_SEARCHED_ROWS, _HELD_OUT_ROWS = 120_000, 50_000
_BITS = 22


class _Learned(msgspec.Struct):
    model: ClickModel
    rows: int


class _Prepared(NamedTuple):
    batch: Batch
    examples: HeadExamples


def open_with(batches: Iterator[Batch], config: Config) -> tuple[deque[Batch], bool]:
    """The first batches, and whether they make it a long log."""
    opening: deque[Batch] = deque()
    for batch in batches:
        opening.append(batch)
        if sum(map(len, opening)) >= OPENING_ROWS or sum(b.nbytes for b in opening) > config.memory_bytes / 8:
            return opening, True
    return opening, False


def drained(opening: deque[Batch], rest: Iterator[Batch]) -> Iterator[Batch]:
    return chain((opening.popleft() for _ in range(len(opening))), rest)


def fit_single_pass(
    schema: Schema, opening: deque[Batch], rest: Iterator[Batch], checkpoints: Checkpoints, from_pipe: bool
) -> ClickModel:
    """The rate is chosen on the opening rows. The last rows are scored before they are learned.

    A pipe is read on this thread, where a signal can end the wait for it.
    """
    learned: _Learned = checkpoints.recall("learner", _Learned) or _Learned(_start(schema, opening), 0)
    model, validation = learned.model, deque[_Prepared]()
    model.rows, clicks, trials = 0, 0.0, 0.0

    def prepare(batch: Batch) -> _Prepared:
        return _Prepared(batch, model.examples(model.sampled(batch)))

    batches = progress.counting(drained(opening, rest), "Learning")
    for newest in parallel.ahead(map(prepare, batches), 1 if from_pipe else schema.config.threads):
        validation.append(newest)
        counts = newest.batch.true_counts()
        model.rows, clicks, trials = model.rows + len(newest.batch), clicks + counts[0].sum(), trials + counts[1].sum()
        while len(validation) > 1 and model.rows - validation[1].batch.serial[0] >= _HELD_OUT_ROWS:
            batch, examples = validation.popleft()
            if batch.serial[0] >= learned.rows:
                model.learn([examples])
                learned.rows += len(batch)
                checkpoints.keep("learner", learned)
    model.background = float(clicks / trials)
    last = Batch.concatenate([batch for batch, _ in validation])
    record_held_out(model, last, model.score(last), len(last))
    model.learn(examples for _, examples in validation)
    model.keep_probe(last)
    return model


def _start(schema: Schema, opening: deque[Batch]) -> ClickModel:
    clicks, trials = np.sum([np.sum(batch.true_counts(), axis=1) for batch in opening], axis=0)
    head = Head(float(metrics.logit(clicks / trials)))
    model = ClickModel(schema=schema, background=float(clicks / trials), steady=head)
    searched: list[Batch] = []
    for batch in opening:
        if sum(map(len, searched)) < _SEARCHED_ROWS:
            searched.append(model.sampled(batch))
    sample = Batch.concatenate(searched)
    refuse_leaks(schema, sample)
    cut = len(sample) * 4 // 5
    train, validation = (Dataset(sample.take(rows), None) for rows in (slice(0, cut), slice(cut, None)))
    layer = LastLayer(schema, named_crosses(schema), _BITS, tracking=False)
    scale = 1.0 if schema.config.rate else layer.search(head, train, validation, 1).scale
    head.last = layer.fit(head, train, LearnerPlan(scale, passes=0))
    return model
