"""One pass of `--recipe online` over a long log, which is never stored."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf import metrics
from clickleaf.config.training import Config
from clickleaf.data.batch import Bags, Batch
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.features.folds import Folds
from clickleaf.features.grouping import Grouping
from clickleaf.learners import learner_named
from clickleaf.model.click_model import ClickModel, HeadExamples
from clickleaf.model.head import Head
from clickleaf.model.probe import draw_probe
from clickleaf.runtime import parallel, progress
from clickleaf.training.calibration.curve import fit_curve
from clickleaf.training.calibration.level import Scored
from clickleaf.training.calibration.stage import completed
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import Dataset
from clickleaf.training.group_search import find_grouping, is_scattered
from clickleaf.training.last_layer import LastLayer
from clickleaf.training.leakage import refuse_joint_leak, refuse_leaks
from clickleaf.training.plan import LearnerPlan
from clickleaf.training.sampling import Reservoir
from clickleaf.training.treatments import named_crosses
from clickleaf.training.validation import record_held_out

OPENING_ROWS = 250_000
"""A log that ends sooner is worth several passes."""
_SEARCHED_ROWS, _HELD_OUT_ROWS = 120_000, 100_000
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


def grouping_in_runs(schema: Schema, opening: deque[Batch]) -> Grouping | None:
    """None if the rows of a group lie far apart: the last rows of such a log are no new traffic."""
    rows = PartitionedLog.of(opening, np.inf)
    grouping = find_grouping(schema, rows, opening[0])
    return None if is_scattered(schema, rows, grouping) else grouping


def fit_single_pass(
    schema: Schema,
    opening: deque[Batch],
    rest: Iterator[Batch],
    grouping: Grouping,
    checkpoints: Checkpoints,
    from_pipe: bool,
) -> ClickModel:
    """The rate is chosen on the opening rows. The last rows are scored before they are learned.

    A pipe is read on this thread, where a signal can end the wait for it.
    """
    learned: _Learned = checkpoints.recall("learner", _Learned) or _Learned(_start(schema, opening), 0)
    model, waiting, totals = learned.model, deque[_Prepared](), np.zeros(2)
    reservoir = Reservoir.like(opening, schema.config)

    def prepare(batch: Batch) -> _Prepared:
        reservoir.add(batch)
        totals[:] += np.sum(batch.true_counts(), axis=1)
        return _Prepared(batch, model.examples(model.sampled(batch)))

    batches = progress.counting(drained(opening, rest), "Learning")
    for newest in parallel.ahead(map(prepare, batches), 1 if from_pipe else schema.config.threads):
        waiting.append(newest)
        model.rows = int(newest.batch.serial[-1]) + 1
        while len(waiting) > 1 and model.rows - waiting[1].batch.serial[0] >= min(_HELD_OUT_ROWS, model.rows / 8):
            batch, examples = waiting.popleft()
            if batch.serial[0] >= learned.rows:
                model.learn([examples])
                learned.rows += len(batch)
                checkpoints.keep("learner", learned)
    model.background, model.grouping = float(totals[0] / totals[1]), grouping
    _finish(model, waiting, list(filter(len, reservoir.parts)))
    return model


def _finish(model: ClickModel, waiting: deque[_Prepared], sample: list[Batch]) -> None:
    """Score and learn the last rows, and calibrate."""
    config, last = model.config, [batch for batch, _ in waiting]

    def scored(runs: list[Batch], prepare: Callable[[Batch], Batch] = lambda run: run) -> Scored:
        """Without their features, which would be slow to copy."""
        logits = parallel.in_order(lambda run: model.score(prepare(run)), runs, config.threads)
        bare = [replace(run, numbers=run.numbers[:0], keys=run.keys[:0], bags=Bags.empty(len(run))) for run in runs]
        return Scored(np.concatenate([*logits]), Batch.concatenate(bare))

    held_out = scored(last)
    refuse_joint_leak(model.schema, sample, model.grouping, held_out)
    record_held_out(model, held_out.rows, held_out.logits, len(held_out.rows))
    model.learn(examples for _, examples in waiting)
    model.note_time(max(last, key=lambda rows: np.nan_to_num(rows.time).max(initial=0)))
    model.probe = draw_probe(model.schema, max(last, key=len))
    learned, folds = scored(sample, model.grouping.as_new), Folds(model.rows, False, config.seed, model.grouping)
    model.steady.calibrator = completed(fit_curve(held_out, learned, timed=False), learned, sample, folds, model.schema)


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
    fixed = schema.config.rate or learner_named(schema.config.learner).starts_slowly
    scale = 1.0 if fixed else layer.search(head, train, validation, 1).scale
    head.last = layer.fit(head, train, LearnerPlan(scale, passes=0))
    return model
