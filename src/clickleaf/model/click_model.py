"""The click model: shared features, a steady head, and perhaps a fresh one that fades when updates stop."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np

from clickleaf import parallel
from clickleaf.arrays import F32, F64, U8, require
from clickleaf.data import sampling
from clickleaf.data.batch import PIECE_ROWS, Batch, in_pieces
from clickleaf.data.log import Log
from clickleaf.data.records import plain_batch
from clickleaf.data.source import Data
from clickleaf.data.spool import Spool
from clickleaf.errors import InputError
from clickleaf.features.design import Design
from clickleaf.features.history import AGE, History, with_readings
from clickleaf.features.offsets import Slots, with_slots
from clickleaf.features.treatments import Treatments
from clickleaf.features.variables import Variable
from clickleaf.learners.base import Examples
from clickleaf.metrics import logit, sigmoid
from clickleaf.model.head import Head
from clickleaf.model.model import Model

_PROBE_ROWS = 256
_LEAST_GRACE, _LEAST_FADE = 15 * 60, 2 * 3600


class ClickModel(Model, tag="clicks", kw_only=True):
    """Rows go through three steps. `read` attaches what was known at their time, `score` is pure, and `learn`
    takes what `read` gave, so that it never sees fresher history than a prediction had."""

    background: float
    """The training data's true click rate."""
    steady: Head
    fresh: Head | None = None
    treatments: Treatments | None = None
    design: Design | None = None
    history: History | None = None
    slots: Slots | None = None
    probe: Batch | None = None
    """A few training rows as keys and numbers, without labels: for vetting a model, and as typical contexts."""
    volatility: float = 0.0
    """How far an hour's clicks strayed from the steady head's expectation in training, as a log ratio."""

    def __post_init__(self) -> None:
        width = self.treatments.width if self.treatments else None
        require(0 < self.background < 1 and (self.history or not self.fresh), "model")
        for stage in (self.treatments, self.history):
            if stage:
                stage.check(self.schema)
        if self.probe is not None:
            self.schema.check(self.probe)
        if self.design:
            self.design.check(self.schema, width or 0)
        self.steady.check(self.schema, width, self.learns)
        if self.fresh and self.history:
            self.fresh.check(self.schema, width and width + self.history.width, self.learns)

    @property
    def heads(self) -> list[Head]:
        return [self.steady, self.fresh] if self.fresh else [self.steady]

    def variables(self, head: Head) -> list[Variable]:
        """What the head's forest splits on."""
        if head.forest_numbers is not None:
            names = [self.schema.number_columns[row].name for row in head.forest_numbers]
            return [Variable(name, (name,), "number") for name in names]
        return self.frame_variables(head is self.fresh)

    def frame_variables(self, fresh: bool) -> list[Variable]:
        static = self.treatments.variables(self.schema) if self.treatments else []
        return static + self.history.variables(self.schema) if static and self.history and fresh else static

    def read(self, batch: Batch) -> Batch:
        batch = with_slots(batch, self.slots)
        return replace(batch, history=self.history.read(batch)) if self.history else batch

    def meet(self, batch: Batch) -> Batch:
        """`read` for labelled rows in time order. It also counts them, each once its label delay has passed."""
        batch = with_slots(batch, self.slots)
        return replace(batch, history=self.history.meet(batch)) if self.history else batch

    def frames(self, batch: Batch, folds: U8 | None = None) -> list[F32 | None]:
        """A frame for each head."""
        if not self.treatments:
            return [None] * len(self.heads)
        frame = self.treatments.frame(batch, folds)
        return [frame, with_readings(frame, batch)] if self.history else [frame]

    def freshness(self, batch: Batch) -> F64:
        """The fresh head's share: 1 while updates arrive, then halving, and 0 for a row whose future it knows."""
        if not self.fresh:
            return np.zeros(len(batch))
        age, delay = batch.history[AGE].astype(np.float64), self.config.delay
        half_lives = np.maximum(age - max(delay, _LEAST_GRACE), 0) / max(delay, _LEAST_FADE)
        return np.where((age >= 0) & (half_lives < 10), np.exp2(-half_lives), 0.0)

    def blend(self, batch: Batch, of_head: Callable[[int], F64]) -> F64:
        """Mix a figure of each head by freshness, without computing that of a head that has no share."""
        share = self.freshness(batch)
        if not share.any():
            return of_head(0)
        return of_head(1) if share.all() and share.min() == 1 else (1 - share) * of_head(0) + share * of_head(1)

    def score(self, batch: Batch) -> F64:
        """The logits of rows that have been read."""
        if len(batch) > PIECE_ROWS and self.treatments:
            return np.concatenate(list(in_pieces(self.score, batch, threads=1)))
        frames = self.frames(batch)
        return self.blend(batch, lambda index: self.heads[index].logits(batch, frames[index]))

    def spread(self, batch: Batch, steady: bool = False) -> F64:
        """The posterior standard deviation of each logit."""
        frames = self.frames(batch)

        def of_head(index: int) -> F64:
            head = self.heads[index]
            spreads = head.last.learner.spreads(head.examples(batch, frames[index])) if head.last else None
            if spreads is None:
                raise InputError(
                    "This model keeps no uncertainty. Train it with --learner bopr, or per-coordinate logistic."
                )
            return spreads

        return of_head(0) if steady or self.config.learner == "logistic" else self.blend(batch, of_head)

    def examples(self, batch: Batch) -> list[Examples | None]:
        """For each head with a learner, the rows as it sees them."""
        frames = self.frames(batch)
        return [
            head.examples(batch, frame) if head.last else None for head, frame in zip(self.heads, frames, strict=True)
        ]

    def sampled(self, batch: Batch) -> Batch:
        return sampling.as_configured(batch, self.config)

    def teach(self, lessons: list[Examples | None]) -> None:
        for head, examples in zip(self.heads, lessons, strict=True):
            if head.last and examples:
                head.last.learner.learn(examples, 0, examples.rows)

    def learn(self, batch: Batch, examples: "Examiner | None" = None) -> None:
        """Learn from labelled rows that have been read."""
        rows, examine = self.sampled(batch), partial(examples or ClickModel.examples, self)
        for lessons in in_pieces(examine, rows, self.config.threads) if self.treatments else [examine(rows)]:
            self.teach(lessons)

    def keep_probe(self, sample: Batch) -> None:
        rows = sample.take(np.linspace(0, len(sample) - 1, min(len(sample), _PROBE_ROWS)).astype(np.intp))
        self.probe = replace(
            self.schema.blank_batch(rows.time, rows.slot), numbers=rows.numbers, keys=rows.keys, bags=rows.bags
        )

    def learn_known(self, batch: Batch, now: float, examples: "Examiner | None" = None) -> None:
        """Count and learn rows that have been read, and whose labels are known by `now`."""
        jobs = [partial(self.learn, batch, examples)]
        jobs += [partial(self.history.count, batch, now)] if self.history else []
        parallel.side_by_side(operator.call, jobs, self.config.threads if len(batch) > PIECE_ROWS else 1)
        self.rows += len(batch)

    def learn_all(self, batches: Iterable[Batch]) -> None:
        met = (self.sampled(self.meet(batch)) for batch in batches)
        for lessons in parallel.in_order(self.examples, met, self.config.threads):
            self.teach(lessons)

    def _check_update(self, spool: Spool, stated_sampling: bool) -> None:
        if not self.history and not self.steady.last:
            raise InputError("A model of --recipe trees has no online learner to update. Train it again.")
        kept = self.config.presampled_negatives
        if kept < 1 and not stated_sampling:
            shift = float(logit((spool.clicks + 0.5) / (spool.trials + 1)) - logit(self.background))
            if shift < np.log(kept) / 2 - 3 / np.sqrt(spool.trials * self.background + 1):
                raise InputError(
                    f"The model's first log kept {kept:g} of its negatives, but this one's click rate suggests that "
                    f"it kept all. Say which, with --presampled-negatives 1 or --presampled-negatives {kept:g}."
                )

    def predict_records(self, records: list[Any]) -> F64 | None:
        p = np.empty(len(records))
        for span in parallel.spans(len(records), PIECE_ROWS):
            if not (batch := plain_batch(self.schema, records[span])):
                return None
            p[span] = sigmoid(self.score(self.read(batch)))
        return p if records else None

    def predict_log(self, log: Log) -> F64:
        return sigmoid(np.concatenate([np.empty(0), *log.stream(_logits, self)]))

    def uncertainty(self, data: Data) -> F64:
        """The posterior standard deviation of each row's click probability."""
        spreads = self.open(data).map(self.schema, lambda batch, *_: self.with_uncertainty(batch)[1], labelled=False)
        return np.concatenate([np.empty(0), *spreads])

    def with_uncertainty(self, batch: Batch) -> tuple[F64, F64]:
        batch = self.read(batch)
        p = sigmoid(self.score(batch))
        return p, p * (1 - p) * self.spread(batch)

    def snapshot(self) -> Self:
        fresh = self.fresh and self.fresh.snapshot()
        history = self.history and self.history.snapshot()
        return msgspec.structs.replace(self, steady=self.steady.snapshot(), fresh=fresh, history=history, learns=False)


Examiner = Callable[[ClickModel, Batch], list[Examples | None]]
"""A quicker way to what `ClickModel.examples` gives."""


def _logits(log: Log, model: ClickModel) -> Iterator[F64]:
    return log.map(model.schema, lambda batch, *_: model.score(model.read(batch)), labelled=False)
