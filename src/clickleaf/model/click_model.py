"""The click model: shared features, a steady head, and perhaps a fresh one for as long as updates come."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.data import sampling
from clickleaf.data.batch import PIECE_ROWS, Batch, in_pieces
from clickleaf.data.column_kinds import with_ids_hashed
from clickleaf.data.log import Log
from clickleaf.data.outcomes.cut import OddOutcomes
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.records import plain_batch
from clickleaf.data.source import Data
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.features.design import Design
from clickleaf.features.history import AGE, History, with_readings
from clickleaf.features.offsets import PositionBias, with_position_bias
from clickleaf.features.sketch import Sketch
from clickleaf.features.treatments import Treatments
from clickleaf.features.values import Values
from clickleaf.features.variables import Variable
from clickleaf.learners.base import Examples
from clickleaf.learners.online import Update, predict_then_learn
from clickleaf.metrics import logit, sigmoid
from clickleaf.model.calibrator import Level
from clickleaf.model.head import Head, HeadOutput
from clickleaf.model.model import Model
from clickleaf.model.probe import draw_probe
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, U8, require, within
from clickleaf.runtime.errors import InputError

_LEAST_GRACE, _LEAST_FADE = 15 * 60, 2 * 3600

HeadExamples = list[Examples | None]
"""Some rows as each head's last layer sees them."""


class Forward(NamedTuple):
    logits: F64
    heads: dict[int, HeadOutput]
    """By their place in `ClickModel.heads`."""


class ClickModel(Model, tag="clicks", kw_only=True):
    """Rows go through three steps. `read` attaches what was known at their time, `forward` scores, and `learn`
    takes what `read` gave, so that it never sees fresher history than a prediction had."""

    background: float
    """The training data's true click rate."""
    steady: Head
    fresh: Head | None = None
    treatments: Treatments | None = None
    design: Design | None = None
    history: History | None = None
    position_bias: PositionBias | None = msgspec.field(default=None, name="slots")
    probe: Batch | None = None
    """Typical rows, none of them real: for vetting and explaining a model, and as contexts."""
    sketch: Sketch | None = None
    volatility: float = 0.0
    """How far an hour's clicks strayed from the steady head's expectation in training, as a log ratio."""
    trained_until: float | None = None
    """The time of the latest row that training or `update` gave it."""
    level: Level | None = None
    learned_at: float | None = None
    """The event time at which a stream last had it learn a row."""
    delays: Delays | None = None
    values: Values | None = None
    odd_outcomes: OddOutcomes = msgspec.field(default_factory=OddOutcomes)
    """In its training log."""

    def __post_init__(self) -> None:
        width = self.treatments.width if self.treatments else None
        require(0 < self.background < 1 and (self.history or not self.fresh), "model")
        for stage in (self.treatments, self.history):
            if stage:
                stage.check(self.schema)
        if self.probe is not None:
            self.schema.check(self.probe)
        require(within(np.array(self.grouping.places), len(self.schema.key_columns)), "groups")
        if self.level and self.level.segments:
            self.level.segments.check(self.schema)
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
            names = [self.schema.number_columns[row].number_name for row in head.forest_numbers]
            for codes in head.forest_codes:
                names.insert(codes.feature, self.schema.key_columns[codes.column].name)
            return [Variable(name, (name,), "number") for name in names]
        return self.matrix_variables(head is self.fresh)

    def matrix_variables(self, fresh: bool) -> list[Variable]:
        static = self.treatments.variables(self.schema) if self.treatments else []
        return static + self.history.variables(self.schema) if static and self.history and fresh else static

    def _with_offsets(self, batch: Batch) -> Batch:
        batch = with_position_bias(batch, self.position_bias)
        return replace(batch, offset=batch.offset + self.level(batch)) if self.level else batch

    def read(self, batch: Batch) -> Batch:
        batch = self._with_offsets(batch)
        return replace(batch, history=self.history.read(batch)) if self.history else batch

    def read_and_count(self, batch: Batch) -> Batch:
        """`read` for labelled rows in time order. It also counts them, each once its label delay has passed."""
        batch = self._with_offsets(batch)
        return replace(batch, history=self.history.read_and_count(batch)) if self.history else batch

    def matrices(self, batch: Batch, folds: U8 | None = None) -> list[F32 | None]:
        """A matrix for each head."""
        if not self.treatments:
            return [None] * len(self.heads)
        matrix = self.treatments.matrix(batch, folds)
        return [matrix, with_readings(matrix, batch)] if self.history else [matrix]

    def freshness(self, batch: Batch) -> F64:
        """The fresh head's share: 1 while updates arrive, then halving, and 0 for a row whose future it knows."""
        if not self.fresh:
            return np.zeros(len(batch))
        age, delay = batch.history[AGE].astype(np.float64), self.config.delay
        half_lives = np.maximum(age - max(delay, _LEAST_GRACE), 0) / max(delay, _LEAST_FADE)
        return np.where((age >= 0) & (half_lives < 10), np.exp2(-half_lives), 0.0)

    def forward(self, batch: Batch, every_head: bool = False, updates: Sequence[Update | None] = ()) -> Forward:
        """From rows that have been read to their logits. Every prediction goes through here.

        `every_head` also runs a head that has no share in them. With `updates`, each head learns between the rows.
        """
        matrices, heads = self.matrices(batch), self.heads
        outputs: dict[int, HeadOutput] = {}

        def run(index: int) -> F64:
            if index not in outputs:
                outputs[index] = heads[index].forward(batch, matrices[index], updates[index] if updates else None)
            return outputs[index].logits

        for index in range(len(heads)) if every_head or updates else ():
            run(index)
        return Forward(_blend(self.freshness(batch), run), outputs)

    def score(self, batch: Batch) -> F64:
        """The logits of any number of rows that have been read."""
        if len(batch) > PIECE_ROWS and self.treatments:
            return np.concatenate(list(in_pieces(self.score, batch, threads=1)))
        return self.forward(batch).logits

    def probabilities(self, unread: Batch) -> F64:
        return sigmoid(self.score(self.read(unread)))

    def spread(self, batch: Batch, steady: bool = False) -> F64:
        """The posterior standard deviation of each logit."""
        matrices = self.matrices(batch)

        def of_head(index: int) -> F64:
            head = self.heads[index]
            spreads = head.last.learner.spreads(head.examples(batch, matrices[index])) if head.last else None
            if spreads is None:
                raise InputError(
                    "This model keeps no uncertainty. Train it with --learner bopr, or per-coordinate logistic."
                )
            return spreads

        return of_head(0) if steady or self.config.learner == "logistic" else _blend(self.freshness(batch), of_head)

    def examples(self, batch: Batch) -> HeadExamples:
        """For each head with a learner, the rows as it sees them."""
        matrices = self.matrices(batch)
        return [
            head.examples(batch, matrix) if head.last else None
            for head, matrix in zip(self.heads, matrices, strict=True)
        ]

    def sampled(self, batch: Batch) -> Batch:
        return sampling.as_configured(batch, self.config)

    def learn(self, pieces: Iterable[HeadExamples]) -> None:
        with parallel.at_most(parallel.thread_count(self.config.threads)):
            for piece in pieces:
                for head, examples in zip(self.heads, piece, strict=True):
                    if head.last and examples:
                        predict_then_learn(head.last.learner, Update.of(examples))

    def note_time(self, batch: Batch) -> Batch:
        """Of rows that it is to learn."""
        if self.config.time and len(batch):
            self.trained_until = max(float(batch.time.max()), self.trained_until or -np.inf)
        return batch

    def learn_values(self, batch: Batch) -> Batch:
        if self.values:
            self.values.learn(batch)
        return batch

    def find_cut(self, log: Log) -> None:
        log.cut(self.schema, self.delays)

    def learn_all(self, batches: Iterable[Batch]) -> None:
        read = (self.sampled(self.read_and_count(self.learn_values(self.note_time(batch)))) for batch in batches)
        self.learn(parallel.in_order(self.examples, read, self.config.threads))

    def _check_update(self, partitions: PartitionedLog, stated_sampling: bool) -> None:
        if not self.history and not self.steady.last:
            raise InputError("A model of --recipe trees has no online learner to update. Train it again.")
        kept = self.config.presampled_negatives
        if kept < 1 and not stated_sampling:
            shift = float(logit((partitions.clicks + 0.5) / (partitions.trials + 1)) - logit(self.background))
            if shift < np.log(kept) / 2 - 3 / np.sqrt(partitions.trials * self.background + 1):
                raise InputError(
                    f"The model's first log kept {kept:g} of its negatives, but this one's click rate suggests that "
                    f"it kept all. Say which, with --presampled-negatives 1 or --presampled-negatives {kept:g}."
                )

    def predict_records(self, records: list[Any]) -> F64 | None:
        self.schema.refresh_tables()
        p = np.empty(len(records))
        for span in parallel.spans(len(records), PIECE_ROWS):
            if not (batch := plain_batch(self.schema, records[span])):
                return None
            p[span] = self.probabilities(batch)
        return p if records else None

    def predict_log(self, log: Log) -> F64:
        return sigmoid(np.concatenate([np.empty(0), *log.stream(_logits, self)]))

    def uncertainty(self, data: Data) -> F64:
        """The posterior standard deviation of each row's click probability."""
        spreads = self.open(data).map(self.schema, lambda batch, *_: self.with_uncertainty(batch)[1], labelled=False)
        return np.concatenate([np.empty(0), *spreads])

    def predict_value(self, data: Data) -> F64:
        """The expected value of each row's positive, should it have one."""
        if not (values := self.values):
            raise InputError("This model knows no values. Train it with --value COL.")
        found = self.open(data).map(self.schema, lambda batch, *_: values(batch), labelled=False)
        return np.concatenate([np.empty(0), *found])

    def with_uncertainty(self, batch: Batch) -> tuple[F64, F64]:
        batch = self.read(batch)
        p = sigmoid(self.score(batch))
        return p, p * (1 - p) * self.spread(batch)

    def snapshot(self) -> Self:
        fresh = self.fresh and self.fresh.snapshot()
        history = self.history and self.history.snapshot()
        taken = msgspec.structs.replace(self, steady=self.steady.snapshot(), fresh=fresh, history=history, learns=False)
        taken.values = deepcopy(self.values)
        if self.schema.rules < 2 and self.learns:  # format 1 kept real rows, and ids as text
            taken.probe = self.probe and draw_probe(self.schema, self.probe)
            taken.schema = msgspec.structs.replace(self.schema, columns=list(map(with_ids_hashed, self.schema.columns)))
        return taken


def _blend(freshness: F64, of_head: Callable[[int], F64]) -> F64:
    """Mix a figure of the steady head and of the fresh one, without computing that of a head that has no share."""
    if not freshness.any():
        return of_head(0)
    return of_head(1) if freshness.min() == 1 else (1 - freshness) * of_head(0) + freshness * of_head(1)


def _logits(log: Log, model: ClickModel) -> Iterator[F64]:
    return log.map(model.schema, lambda batch, *_: model.score(model.read(batch)), labelled=False)
