"""What the studies share: one reading of the log, one pass of features, one long forest."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from clickleaf import metrics
from clickleaf.config.training import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.schema import Schema
from clickleaf.data.storage.ordering import in_learning_order
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.features.design import Design
from clickleaf.features.folds import Folds
from clickleaf.features.variables import Variable
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.training.calibration.level import Scored
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import Dataset
from clickleaf.training.features import Features, fit_features
from clickleaf.training.group_search import find_grouping
from clickleaf.training.last_layer import LastLayer
from clickleaf.training.leakage import refuse_leaks
from clickleaf.training.pipeline import fit_clicks
from clickleaf.training.splitting import split, split_and_sample, training_batches
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, TreeParameters

MOST_ROWS, LEAST_ROWS = 600_000, 1000
_SMALL_COST = 0.3  # percent of NE
PAPER_TREES = TreeParameters(12, 0.1, 0.4)
_MODEL_OPTIONS = ("recipe", "learner", "schedule", "rate", "trees", "leaves", "tree_rows", "forest", "top_features")
_DEFAULTS = (*_MODEL_OPTIONS, "keep_rows", "keep_negatives")


class CannotRunError(InputError):
    """This log does not allow the study."""


class StudyContext:
    def __init__(self, log: Log, schema: Schema) -> None:
        self.config = config = schema.config
        if config.many_classes:
            raise InputError("The studies are of click models, not of a label with many classes.")
        log.cut(schema)
        read = partial(training_batches, schema)
        with in_learning_order(log.read_as(config), read, config.memory_bytes // 3) as partitions:
            some = partial(sampling.some_rows, MOST_ROWS / partitions.rows, config.seed, "study")
            self.rows = Batch.concatenate(list(partitions.each(some)))
            grouping = find_grouping(schema, partitions, self.rows)
        if len(self.rows) < LEAST_ROWS:
            raise InputError(f"{log.name} has {len(self.rows):,} rows, and a study needs {LEAST_ROWS:,}.")
        if not config.time and grouping.by != "row":  # side by side, they fall on one side of any cut
            self.rows = self.rows.take(np.argsort(grouping.keys(self.rows), kind="stable"))
            self.rows.serial.sort()
        cut = len(self.rows) * 4 // 5
        self.train, self.test = self.rows.take(slice(0, cut)), self.rows.take(slice(cut, None))
        validation = Folds(cut, bool(config.time), config.seed).held_out(replace(self.train, serial=np.arange(cut)))
        self.schema = schema.seen_over(self.train.time[~validation])  # as training will
        clicks, trials = self.train.true_counts()
        self.background, self.threads = float(clicks.sum() / trials.sum()), parallel.thread_count(config.threads)

    def schema_with(self, **options: Any) -> Schema:
        """The user's way of reading the log, under a study's own choice of model."""
        plain = {name: getattr(Config(), name) for name in _DEFAULTS}
        return msgspec.structs.replace(
            self.schema, config=msgspec.structs.replace(self.config, **plain | options, baseline=None)
        )

    def fit(self, rows: Batch, **options: Any) -> ClickModel:
        schema = self.schema_with(**{"label_delay": None} | options)
        return fit_clicks(schema, PartitionedLog.of([rows], np.inf), Checkpoints())

    @cached_property
    def features(self) -> Features:
        data = split_and_sample(self.schema_with(recipe="trees"), PartitionedLog.of([self.train], np.inf))
        refuse_leaks(data.schema, data.sample)
        return fit_features(data, Checkpoints())

    @cached_property
    def datasets(self) -> tuple[Dataset, Dataset, Dataset]:
        """Rows to learn from, to choose settings on and to score, with every variable, history included."""
        data, model = self.features.data, self.features.model
        assert model.treatments
        batches = (*split(data.sample, data.folds), model.read_and_count(self.test))
        matrices = [
            model.treatments.matrix(b, data.folds.of(b) if b is batches[0] else None, pooled=True) for b in batches
        ]
        model.design = Design.fit(self.schema, batches[0], model.treatments, data.folds)
        indicators = slice(len(matrices[0]) + len(model.design.sometimes_missing), None)
        train, validation, test = (
            Dataset(batch, np.concatenate([matrix, model.design(batch, matrix)[indicators], batch.history[1:]]))
            for batch, matrix in zip(batches, matrices, strict=True)
        )
        return train, validation, test

    @cached_property
    def variables(self) -> list[Variable]:
        model = self.features.model
        assert self.datasets and model.design
        static = model.design.variables(self.schema, model.variables(model.steady))
        return [v for v in static if v.treatment != "missing"] + (
            model.history.variables(self.schema) if model.history else []
        )

    @cached_property
    def _grower(self) -> Grower:
        return Grower(self.datasets[0].tree_rows(self.features.bias), self.config.seed, self.threads)

    @cached_property
    def long_forest(self) -> Forest:
        return self._grower.grow(PAPER_TREES, 2000)

    @cached_property
    def forest(self) -> Forest:
        return self._grower.grow(PAPER_TREES, None, self.datasets[1].tree_rows(self.features.bias))

    def tree_logits(self, forest: Forest, variables: Array | slice = slice(None)) -> F64:
        batch, matrix = self.datasets[2]
        assert matrix is not None
        return np.asarray(self.features.bias + batch.offset + forest.route(matrix[variables], 0, self.threads)[0])

    def regrown(self, variables: Array | slice = slice(None), train: Dataset | None = None) -> F64:
        """The test logits of a forest grown on some of the variables, or on other rows."""
        rows, validation = (
            part.tree_rows(self.features.bias) for part in (train or self.datasets[0], self.datasets[1])
        )
        rows, validation = (part._replace(matrix=part.matrix[variables]) for part in (rows, validation))
        return self.tree_logits(
            Grower(rows, self.config.seed, self.threads).grow(PAPER_TREES, None, validation), variables
        )

    def learned(self, head: Head, most_passes: int, **options: Any) -> Head:
        """`head` under a learner whose rate and passes are chosen on the held-out rows."""
        train, validation, _ = (
            part if head.forest is not None else Dataset(part.batch, None) for part in self.datasets
        )
        layer = LastLayer(self.schema_with(**options), [], self.features.data.bits, tracking=False)
        plan = layer.search(head, train, validation, most_passes).plan
        head = msgspec.structs.replace(head, last=layer.fit(head, train, plan))
        head.bias += Scored(head.logits(*train), train.batch).next_shift()  # as `train` does
        return head

    def logits(self, head: Head) -> F64:
        batch, matrix = self.datasets[2]
        return head.logits(batch, matrix if head.forest is not None else None)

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


def clear_winner(rows: list[dict[str, Any]], column: str) -> tuple[str, str]:
    """The best of those that clearly beat the reference, or else the reference; and why, in words."""
    reference = next(row[column] for row in rows if row["verdict"] == "reference")
    best = min([row for row in rows if row["verdict"] == "better"] or rows, key=lambda row: row["ne"])
    if best["verdict"] == "reference":
        close = [row[column] for row in rows if row["verdict"].startswith("no")]
        return (
            reference,
            f"{reference} scores best{', though not clearly better than ' * bool(close)}{' or '.join(close)}.",
        )
    change = f"{-best['change_%']:.2f}% ({-best['high']:.2f} to {-best['low']:.2f})"
    if best["verdict"] == "better":
        return best[column], f"{best[column]} beats {reference} by {change}."
    return reference, f"{best[column]} leads {reference} by {change}, which may be chance, so either will do."
