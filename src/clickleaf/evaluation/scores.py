"""Scoring a model on a labelled log: frozen, or replayed as production would meet it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from clickleaf import metrics, parallel, progress
from clickleaf.arrays import Array
from clickleaf.config import seconds
from clickleaf.data import labels
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk
from clickleaf.data.log import Data, Log
from clickleaf.data.spool import in_learning_order
from clickleaf.display import cell, html_table
from clickleaf.errors import InputError
from clickleaf.evaluation.diagnostics import diagnose, segment_notes
from clickleaf.files import PathLike, check_output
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

    def _repr_html_(self) -> str:
        named = {"all rows": self} | ({"baseline": self.baseline.scores} if self.baseline else {}) | self.groups
        rows = ((name, s.rows, s.log_loss, s.ne, s.calibration, s.auc) for name, s in named.items())
        return html_table(("", "rows", "log_loss", "ne", "calibration", "auc"), rows)


def evaluate(
    model: ClickModel | ClassModel,
    data: Data,
    *,
    replay: bool = False,
    by: str | None = None,
    baseline: str | None = None,
    against: ClickModel | ClassModel | None = None,
    html: PathLike | None = None,
    label_delay: str | None = None,
    presampled_negatives: float = 1.0,
    top: int = TOP,
    **reading: Any,
) -> Evaluation:
    """NE, log loss, calibration and AUC. The model is left as it was, even by a replay.

    It is compared with the predictions in the column `baseline`, or with the model `against`.
    """
    if ClassModel in (type(model), type(against)) and (replay or baseline or against or html):
        raise InputError("--replay, --baseline, --against and --html are not for a label with many classes.")
    if not isinstance(by or "", str):
        raise InputError("`by` takes the name of one column.")
    log = model.open(data, presampled_negatives=presampled_negatives, **reading)
    if html:
        check_output(html, log.files)
    if learned := model.learned_among(log.identities()):
        progress.note(
            f"The model learned from {', '.join(learned)}: these scores are of training data, and flatter it."
        )
    names: dict[int, str] = {}
    notes = (model.schema.baseline_reader(baseline) if baseline else {}) | (
        {by: _group_reader(model, by, names)} if by else {}
    )
    batches = progress.counting(log.batches(model.schema, notes), "Scoring")
    if isinstance(model, ClassModel):
        outcomes = parallel.in_order(
            lambda b: ((*model.outcomes(b, top), b.trials), b.notes), batches, log.config.threads
        )
        (arrays, noted), scores = _collect(outcomes), partial(model.scores, k=top)
        return Evaluation(
            *msgspec.structs.astuple(scores(*arrays)),
            _by_group(scores, arrays, noted.get(by or ""), names),
            None,
            learned,
        )  # type: ignore[call-arg]
    delay = (seconds(label_delay) if label_delay else model.config.delay) if replay else None
    arrays, noted = _predictions(model, log, batches, delay, segments=bool(html))
    others = noted.get(baseline or "")
    if isinstance(against, ClickModel):
        if against.config.time != model.config.time and replay:
            raise InputError("To be replayed side by side, two models need the same time column.")
        their_log = against.open(data, presampled_negatives=presampled_negatives, **reading)
        others = _predictions(against, their_log, their_log.batches(against.schema), delay, segments=False)[0][0]
    compared = None if others is None else metrics.compare(arrays[0], others, arrays[1], arrays[2], model.background)
    scores = partial(metrics.score, background=model.background)
    groups = _by_group(scores, arrays, noted.get(by or ""), names)
    result = Evaluation(*msgspec.structs.astuple(scores(*arrays)), groups, compared, learned)  # type: ignore[call-arg]
    if html:
        from clickleaf.evaluation.charts import write_page

        summary = f"{result.rows:,} rows: log loss {result.log_loss:.4f}, NE {result.ne:.4f}, "
        summary += f"calibration {cell(result.calibration)}."
        if compared:
            change = compared.log_loss_difference
            summary += f" Against the baseline: {change.estimate:+.4f} ({change.low:+.4f} to {change.high:+.4f}), "
            summary += f"{change.verdict}."
        write_page(
            html,
            f"Scores on {log.name.rpartition('/')[2]}",
            summary,
            diagnose(model, arrays[0], arrays[1], arrays[2], noted),
        )
    return result


def _predictions(
    model: ClickModel, log: Log, batches: Iterable[Batch], delay: float | None, segments: bool
) -> tuple[list[Array], dict[str, Array]]:
    """p, clicks and trials, and the rows' notes. With a `delay`, by replay."""
    if delay is None:
        scored = parallel.in_order(lambda batch: (batch, model.score(model.read(batch))), batches, log.config.threads)
    else:
        scored = _replayed(model, batches, delay)
    return _collect(
        (
            (metrics.sigmoid(logits), *batch.true_counts()),
            batch.notes | (segment_notes(model, batch) if segments else {}),
        )
        for batch, logits in scored
    )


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


def _collect(results: Iterable[tuple[tuple[Array, ...], dict[str, Array]]]) -> tuple[list[Array], dict[str, Array]]:
    parts = list(results)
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


def _by_group(
    scores: Callable[..., Scores], arrays: list[Array], keys: Array | None, names: dict[int, str]
) -> dict[str, Scores]:
    if keys is None:
        return {}
    order = np.argsort(keys, kind="stable")
    groups = sorted(np.split(order, np.flatnonzero(np.diff(keys[order])) + 1), key=len, reverse=True)
    return {names[int(keys[rows[0]])]: scores(*(array[rows] for array in arrays)) for rows in groups}
