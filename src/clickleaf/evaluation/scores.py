"""Scoring a model on a labelled log: frozen, or replayed as production would meet it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from clickleaf import metrics, parallel, progress
from clickleaf.arrays import Array
from clickleaf.config import seconds
from clickleaf.data import labels
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk
from clickleaf.data.log import Data
from clickleaf.data.spool import in_learning_order
from clickleaf.data.times import Moment
from clickleaf.errors import InputError
from clickleaf.metrics import Comparison, Scores
from clickleaf.model.class_model import TOP, ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.replay import replay as replay_log

MAX_GROUPS = 10_000


class Evaluation(Scores, frozen=True, omit_defaults=True):
    groups: dict[str, Scores] = {}
    """By the value of the `by` column, the most frequent first."""
    baseline: Comparison | None = None
    training_files: list[str] = []
    """Files among the data that the model has learned from, which flatter it."""


def evaluate(
    model: ClickModel | ClassModel,
    data: Data,
    *,
    replay: bool = False,
    by: str | None = None,
    baseline: str | None = None,
    label_delay: str | None = None,
    presampled_negatives: float = 1.0,
    top: int = TOP,
    since: Moment | None = None,
    until: Moment | None = None,
    **reading: Any,
) -> Evaluation:
    """NE, log loss, calibration and AUC. The model is left as it was, even by a replay."""
    if isinstance(model, ClassModel) and (replay or baseline):
        raise InputError("--replay and --baseline are for click models, not for a label with many classes.")
    log = model.open(data, since, until, presampled_negatives=presampled_negatives, **reading)
    if learned := model.learned_among(log.identities()):
        progress.note(
            f"The model learned from {', '.join(learned)}: these scores are of training data, and flatter it."
        )
    notes = model.schema.baseline_reader(baseline) if baseline else {}
    names: dict[int, str] = {}
    if by:
        notes[by] = _group_reader(model, by, names)
    batches = progress.counting(log.batches(model.schema, notes), "Scoring")
    if isinstance(model, ClassModel):
        columns = _collect(
            parallel.in_order(lambda b: (b, (*model.outcomes(b, top), b.trials)), batches, log.config.threads)
        )
        scores: Callable[..., Scores] = lambda *arrays: model.scores(*arrays, top)  # type: ignore[call-arg]  # noqa: E731
    else:
        delay = seconds(label_delay) if label_delay else model.config.delay
        frozen = parallel.in_order(lambda batch: (batch, model.score(model.read(batch))), batches, log.config.threads)
        scored = _replayed(model, batches, delay) if replay else frozen
        columns = _collect((batch, (metrics.sigmoid(logits), *batch.true_counts())) for batch, logits in scored)
        scores = lambda *arrays: metrics.score(*arrays, model.background)  # type: ignore[call-arg]  # noqa: E731
    arrays, noted = columns
    groups = {names[key]: scores(*(a[rows] for a in arrays)) for key, rows in _grouped(noted[by])} if by else {}
    compared = None
    if baseline and isinstance(model, ClickModel):
        compared = metrics.compare(arrays[0], noted[baseline], arrays[1], arrays[2], model.background)
    return Evaluation(*msgspec.structs.astuple(scores(*arrays)), groups, compared, learned)  # type: ignore[call-arg]


def _replayed(model: ClickModel, batches: Iterable[Batch], delay: float) -> Iterator[tuple[Batch, Array]]:
    if not model.learns:
        raise InputError("This is a snapshot, which cannot learn. Replay the model that it was taken from.")
    if delay and not model.config.time:
        raise InputError("--label-delay needs a model that was trained with --time.")
    model, config = copy.deepcopy(model), model.config
    if model.history:
        model.history.delay = delay
    with in_learning_order(batches, config.memory_bytes // 2, bool(config.time), config.seed) as spool:
        yield from replay_log(model, progress.counting(spool, "Replaying", spool.rows), delay)


def _collect(results: Iterable[tuple[Batch, tuple[Array, ...]]]) -> tuple[list[Array], dict[str, Array]]:
    parts = [(arrays, batch.notes) for batch, arrays in results]
    joined = [np.concatenate(pieces) for pieces in zip(*(arrays for arrays, _ in parts), strict=True)]
    return joined, {name: np.concatenate([notes[name] for _, notes in parts]) for name in parts[0][1]}


def _group_reader(model: ClickModel | ClassModel, by: str, names: dict[int, str]) -> Callable[[Chunk], Array]:
    def read(chunk: Chunk) -> Array:
        texts, codes = labels.distinct_labels(model.schema.cells(chunk, by))
        keys = labels.label_keys(texts)
        names.update(zip(keys.tolist(), (text or "(missing)" for text in texts), strict=True))
        if len(names) > MAX_GROUPS:
            raise InputError(f"Column {by!r} has over {MAX_GROUPS:,} values, which is the limit for --by.")
        return keys[codes]

    return read


def _grouped(keys: Array) -> list[tuple[int, Array]]:
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(int(keys[rows[0]]), rows) for rows in sorted(groups, key=len, reverse=True)]
