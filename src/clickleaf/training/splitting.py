"""The first stage: a bounded sample of the log, and which rows are held out for validation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.features.folds import Folds
from clickleaf.features.grouping import group_reader
from clickleaf.runtime.errors import InputError
from clickleaf.training.group_search import find_grouping
from clickleaf.training.recipes import recipe_for
from clickleaf.training.sampling import SamplingPlan, plan_sampling


@dataclass(frozen=True)
class TrainingData:
    schema: Schema
    partitions: PartitionedLog
    sample: Batch
    """On which trees grow and every choice is made."""
    folds: Folds
    sampling: SamplingPlan
    tree_sampling: SamplingPlan | None
    """The rows that the final trees grow on, if they are more than one worker holds."""

    @property
    def config(self) -> Config:
        return self.schema.config

    @property
    def click_rate(self) -> float:
        return min(self.partitions.clicks / self.partitions.trials, 1 - 1e-9)

    @property
    def validation(self) -> Batch:
        return self.sample.take(self.folds.held_out(self.sample))

    @property
    def bits(self) -> int:
        return table_bits(self.partitions, len(self.schema.columns) + len(self.sample.bags.keys) / len(self.sample))

    def drawn_from(self, partitions: PartitionedLog) -> TrainingData:
        """The same rows, from a copy of the log that has more attached to them."""
        return replace(self, partitions=partitions, sample=_draw(self.sampling, self.config, partitions))


def split_and_sample(schema: Schema, partitions: PartitionedLog) -> TrainingData:
    config = schema.config
    require_both_outcomes(partitions.clicks, partitions.trials, config.label)
    sampling, tree_sampling = plan_sampling(schema, partitions, recipe_for(config))
    sample = _draw(sampling, config, partitions)
    require_both_outcomes(sample.clicks.sum(), sample.trials.sum(), config.label, " after sampling")
    folds = folds_for(schema, partitions, sample)
    schema = schema.seen_over(sample.time[~folds.held_out(sample)])
    if all(column.idle for column in schema.columns):
        raise InputError("The time is the only feature, and the log is too short to learn from its hours.")
    return TrainingData(schema, partitions, sample, folds, sampling, tree_sampling)


def folds_for(schema: Schema, partitions: PartitionedLog, sample: Batch) -> Folds:
    grouping = find_grouping(schema, partitions, sample)
    folds = Folds(partitions.rows, bool(schema.config.time), schema.config.seed, grouping).keeping_whole(sample)
    if grouping.names and folds.held_out(sample).all():
        raise InputError(f"Column {grouping.names[0]!r} has too few values for its groups to be split. See --group.")
    return folds


def _draw(sampling: SamplingPlan, config: Config, partitions: PartitionedLog) -> Batch:
    return Batch.concatenate(list(partitions.each(partial(sampling.draw, config), config.threads)))


def split(sample: Batch, folds: Folds) -> tuple[Batch, Batch]:
    """The training rows, and the validation rows."""
    held_out = folds.held_out(sample)
    return sample.take(~held_out), sample.take(held_out)


def require_both_outcomes(clicks: float, trials: float, label: str | None, where: str = "") -> None:
    if not 0 < clicks < trials:
        which = "no row is a click" if clicks == 0 else "every row is a click"
        raise InputError(
            f"Column {label!r} has one class only{where}: {which}, so there is nothing to learn. "
            "Check the label, --positive, and any weights or sampling."
        )


def table_bits(partitions: PartitionedLog, inputs_per_row: float) -> int:
    """Space for every input that the log could hold, and for as many again from later updates."""
    return int(
        np.clip(np.ceil(np.log2(2 * partitions.rows * inputs_per_row + 1)), 18, 22 if partitions.rows < 10**7 else 24)
    )


def training_batches(schema: Schema, log: Log) -> Iterator[Batch]:
    batches = log.batches(schema, schema.baseline_reader() | group_reader(schema))
    return (replace(batch, sequences=None) for batch in batches)
