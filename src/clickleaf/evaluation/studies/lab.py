"""What the studies share: one reading of the log, one pass of features, one long forest."""

from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from clickleaf import metrics, parallel
from clickleaf.arrays import F64, Array
from clickleaf.config import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.ordering import in_learning_order
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Spool
from clickleaf.errors import InputError
from clickleaf.features.design import Design
from clickleaf.features.folds import Folds, has_twins
from clickleaf.features.variables import Variable
from clickleaf.model.click_model import ClickModel
from clickleaf.model.fitting import Fitting
from clickleaf.model.head import Head
from clickleaf.model.last_layer import LastLayer
from clickleaf.model.sample import Part, level_shift, split
from clickleaf.model.tuning import learn_passes
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, Style

MOST_ROWS, LEAST_ROWS = 600_000, 1000
_SMALL_COST = 0.3  # percent of NE
PAPER_STYLE = Style(12, 0.1, 0.4)
_DEFAULTS = (
    "recipe",
    "learner",
    "schedule",
    "rate",
    "trees",
    "leaves",
    "tree_rows",
    "forest",
    "top_features",
    "keep_rows",
    "keep_negatives",
)


class CannotRunError(InputError):
    """This log does not allow the study."""


class Lab:
    def __init__(self, log: Log, schema: Schema) -> None:
        self.config = config = schema.config
        if config.many_classes:
            raise InputError("The studies are of click models, not of a label with many classes.")
        read = partial(Log.batches, schema=schema)
        with in_learning_order(log.read_as(config), read, config.memory_bytes // 3) as spool:
            some = partial(sampling.some_rows, MOST_ROWS / spool.rows, config.seed, "study")
            self.rows = Batch.concatenate(list(spool.each(some)))
        if len(self.rows) < LEAST_ROWS:
            raise InputError(f"{log.name} has {len(self.rows):,} rows, and a study needs {LEAST_ROWS:,}.")
        if not config.time and has_twins(self.rows):  # side by side, they fall on one side of any cut
            self.rows = self.rows.take(np.argsort(self.rows.digests(), kind="stable"))
            self.rows.serial.sort()
        cut = len(self.rows) * 4 // 5
        self.train, self.test = self.rows.take(slice(0, cut)), self.rows.take(slice(cut, None))
        held = Folds(cut, bool(config.time), config.seed).holds(np.arange(cut))
        self.schema = schema.seen_over(self.train.time[~held])  # as a fitting will
        clicks, trials = self.train.true_counts()
        self.background, self.threads = float(clicks.sum() / trials.sum()), parallel.thread_count(config.threads)

    def schema_with(self, **options: Any) -> Schema:
        """The user's way of reading the log, under a study's own choice of model."""
        plain = {name: getattr(Config(), name) for name in _DEFAULTS}
        return msgspec.structs.replace(
            self.schema, config=msgspec.structs.replace(self.config, **plain | options, baseline=None)
        )

    def fitting(self, rows: Batch, **options: Any) -> Fitting:
        return Fitting(self.schema_with(**options), Spool.of([rows], np.inf))

    def fit(self, rows: Batch, **options: Any) -> ClickModel:
        return self.fitting(rows, **{"label_delay": None} | options).run()

    @cached_property
    def featured(self) -> Fitting:
        fitting = self.fitting(self.train, recipe="trees")
        fitting.prepare()
        return fitting

    @cached_property
    def parts(self) -> tuple[Part, Part, Part]:
        """Rows to learn from, to choose settings on and to score, with every variable, history included."""
        fitting, model = self.featured, self.featured.model
        assert model.treatments
        batches = (*split(fitting.sample, fitting.folds), model.meet(self.test))
        frames = [model.treatments.frame(b, fitting.folds.of(b) if b is batches[0] else None) for b in batches]
        model.design = Design.fit(self.schema, batches[0], frames[0])
        indicators = slice(len(frames[0]) + len(model.design.sometimes_missing), None)
        train, held, test = (
            Part(batch, np.concatenate([frame, model.design(batch, frame)[indicators], batch.history[1:]]))
            for batch, frame in zip(batches, frames, strict=True)
        )
        return train, held, test

    @cached_property
    def variables(self) -> list[Variable]:
        model = self.featured.model
        assert self.parts and model.design
        static = model.design.variables(self.schema, model.variables(model.steady))
        return [v for v in static if v.treatment != "missing"] + (
            model.history.variables(self.schema) if model.history else []
        )

    @cached_property
    def _grower(self) -> Grower:
        return Grower(self.parts[0].tree_rows(self.featured.bias), self.config.seed, self.threads)

    @cached_property
    def long_forest(self) -> Forest:
        return self._grower.grow(PAPER_STYLE, 2000)

    @cached_property
    def forest(self) -> Forest:
        return self._grower.grow(PAPER_STYLE, None, self.parts[1].tree_rows(self.featured.bias))

    def tree_logits(self, forest: Forest, variables: Array | slice = slice(None)) -> F64:
        batch, frame = self.parts[2]
        assert frame is not None
        return np.asarray(self.featured.bias + batch.offset + forest.route(frame[variables], 0, self.threads)[0])

    def regrown(self, variables: Array | slice = slice(None), train: Part | None = None) -> F64:
        """The test logits of a forest grown on some of the variables, or on other rows."""
        rows, held = (part.tree_rows(self.featured.bias) for part in (train or self.parts[0], self.parts[1]))
        rows, held = (part._replace(frame=part.frame[variables]) for part in (rows, held))
        return self.tree_logits(Grower(rows, self.config.seed, self.threads).grow(PAPER_STYLE, None, held), variables)

    def learned(self, head: Head, most_passes: int, **options: Any) -> Head:
        """`head` under a learner whose rate and passes are chosen on the held-out rows."""
        train, held, _ = (part if head.forest is not None else Part(part.batch, None) for part in self.parts)
        layer = LastLayer(self.schema_with(**options), [], self.featured.bits, tracking=False)
        trial = layer.audition(head, train, held, 0.0, most_passes)
        head = msgspec.structs.replace(head, last=layer.create(head, train, trial.scale))
        assert head.last
        examples = head.examples(*train)
        learn_passes(head.last.learner, [examples], trial.passes)
        head.bias += level_shift(head.last.learner.logits(examples), train.batch, len(self.train))  # as `train` does
        return head

    def logits(self, head: Head) -> F64:
        batch, frame = self.parts[2]
        return head.logits(batch, frame if head.forest is not None else None)

    def compare(self, logits: F64, reference: F64, rows: Batch | None = None) -> dict[str, Any]:
        """A table row: NE, calibration, and the change from `reference` with its interval and verdict."""
        counts, p = (self.test if rows is None else rows).true_counts(), metrics.sigmoid(logits)
        scores = metrics.score(p, *counts, self.background)
        row = {"ne": scores.ne, "calibration": scores.calibration}
        if logits is reference:
            return row | {"change_%": 0.0, "verdict": "reference"}
        change = metrics.paired_difference(p, metrics.sigmoid(reference), *counts)
        unit = (scores.log_loss - change.estimate) / 100
        return row | {
            "change_%": change.estimate / unit,
            "low": change.low / unit,
            "high": change.high / unit,
            "verdict": change.verdict,
        }


def simplest_as_good(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The first row that is shown to cost little: a wide interval around no change is not enough."""
    return next(row for row in rows if row.get("high", 0) < _SMALL_COST)


def clear_winner(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The best row if it clearly beats the reference, and otherwise the reference."""
    best = min(rows, key=lambda row: row["ne"])
    return best if best["verdict"] == "better" else next(row for row in rows if row["verdict"] == "reference")
