"""A model's treated features and leaves, for other tools."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.parsing.arrow import from_numpy
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.data.writers import passed_through
from clickleaf.features.design import Design
from clickleaf.features.folds import Folds
from clickleaf.features.grouping import group_reader
from clickleaf.features.offsets import with_position_bias
from clickleaf.features.rates import Rates
from clickleaf.metrics import logit
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F32, I32
from clickleaf.runtime.errors import InputError
from clickleaf.training.group_search import find_grouping
from clickleaf.training.splitting import training_batches
from clickleaf.training.treatments import count, start_treatments


def matrix_of(model: ClickModel, batch: Batch, folds: Folds | None) -> F32:
    assert model.treatments
    return model.treatments.matrix(batch, folds.of(batch) if folds else None)


def variables(model: ClickModel, batch: Batch, matrix: F32, prune: bool) -> F32:
    """Shape (variables, rows)."""
    assert model.design
    return model.design(batch, matrix)[model.design.kept(prune)]


def leaves(model: ClickModel, matrix: F32) -> I32:
    """Shape (trees, rows)."""
    assert model.steady.forest is not None
    return model.steady.forest.route(matrix, len(model.steady.forest))[1]


def variable_names(model: ClickModel, prune: bool) -> list[str]:
    assert model.design
    every = model.design.variables(model.schema, model.variables(model.steady))
    return [every[index].name for index in model.design.kept(prune)]


def with_folds(model: ClickModel, log: Log) -> tuple[ClickModel, Folds]:
    """The model with its click rates counted again by fold, from this log."""
    assert model.treatments
    folds = Folds(model.rows, False, model.config.seed, model.grouping)
    rates = Rates.empty(folds.count, model.config.memory_bytes // 3, float(model.treatments.rates.totals[:, 1].sum()))
    treatments = msgspec.structs.replace(model.treatments, rates=rates)
    count(
        treatments,
        (
            with_position_bias(batch, model.position_bias)
            for batch in log.batches(model.schema, group_reader(model.schema))
        ),
        folds,
    )
    return msgspec.structs.replace(model, treatments=treatments), folds


def treatments_only(schema: Schema, log: Log) -> ClickModel:
    """A model that has treatments and predicts a constant."""
    batch = Batch.concatenate(list(training_batches(schema, log)))
    grouping = find_grouping(schema, PartitionedLog.of([batch], np.inf), batch)
    folds = Folds(len(batch), False, schema.config.seed, grouping)
    rate = float(batch.clicks.sum() / batch.trials.sum())
    treatments = start_treatments(schema, batch, folds, float(batch.trials.sum()))
    count(treatments, [batch], folds)
    design = Design.fit(schema, batch, treatments, folds)
    treatments.rates = treatments.rates.frozen()
    head = Head(float(logit(rate)))
    return ClickModel(
        schema=schema,
        rows=len(batch),
        background=rate,
        steady=head,
        treatments=treatments,
        design=design,
        grouping=grouping,
    )


def _was_trained_on(model: ClickModel, log: Log) -> bool:
    if any(file.overlaps(old) for file in log.identities() for old in model.files if not old.by_update):
        return True
    schema = model.schema.read_as(log.config)
    if log.has_pipe:
        batches: Iterator[Batch] = (schema.batch(chunk, False) for chunk in log.sample(schema.needed(False)))
    else:
        batches = log.map(schema, lambda batch, *_: batch, labelled=False)
    return bool(model.sketch and model.sketch.recognises(batches))


def transform(model: Any, log: Log, columns: list[str], prune: bool = True) -> Iterator[pa.Table]:
    """Rows that the model was trained on get a cross-frame: their own labels would leak through plain codes."""
    if not isinstance(model, ClickModel) or not model.design:
        raise InputError("This model has no treated features. Train it with a recipe that grows trees.")
    folds = None
    if _was_trained_on(model, log):
        if (
            log.has_pipe
            or log.sample([model.config.label or ""])[0].find(model.schema.spellings(model.config.label or "")) is None
        ):
            raise InputError(
                "The model was trained on these rows, so their codes would tell their labels. To be coded from the "
                f"other folds, they must come in a file, with column {model.config.label!r}."
            )
        progress.note("The model was trained on this data, so each row's codes come from the other folds.")
        model, folds = with_folds(model, log)
    names, schema = variable_names(model, prune), model.schema.read_as(log.config)

    def numbered() -> Iterator[tuple[Batch, dict[str, pa.Array]]]:
        def read(batch: Batch, chunk: Chunk, rows: Any) -> tuple[Batch, dict[str, pa.Array]]:
            batch.passthrough = {name: keys(chunk)[rows] for name, keys in group_reader(model.schema).items()}
            return batch, passed_through(schema, chunk, rows, columns)

        first = 0
        for batch, passed in log.map(model.schema, read, labelled=bool(folds), also=columns):
            batch.serial, first = np.arange(first, first + len(batch)), first + len(batch)
            yield batch, passed

    def table(part: tuple[Batch, dict[str, pa.Array]]) -> pa.Table:
        matrix = matrix_of(model, part[0], folds)
        named = list(zip(names, variables(model, part[0], matrix, prune), strict=True))
        named += [(f"leaf_{tree}", row) for tree, row in enumerate(leaves(model, matrix))]
        return pa.table({name: from_numpy(values) for name, values in named} | part[1])

    return parallel.in_order(table, numbered(), log.config.threads)
