"""Going through a labelled log with a model, and keeping just what its scores need."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from clickleaf import metrics
from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.data.log import GROUP, Log
from clickleaf.data.storage.ordering import in_learning_order
from clickleaf.evaluation.diagnostics import segment_columns
from clickleaf.evaluation.segments import MAX_SEGMENTS, Segmenting, too_many_segments
from clickleaf.evaluation.tally import Tally
from clickleaf.features.grouping import group_reader
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.replay import replay
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F64, U64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.training.block_sums import BlockSums, blocks_of, row_sums
from clickleaf.training.gate import ALL_ROWS, add_segments

MOST_CHARTED_ROWS = 1_000_000


@dataclass(frozen=True)
class EvaluationRequest:
    model: ClickModel | ClassModel
    by: list[Segmenting]
    baseline: str | None
    against: ClickModel | None
    against_config: Config | None
    """How `against` reads the data."""
    charts: bool
    top: int
    gate: bool


@dataclass
class Scorecard:
    model: Tally = field(default_factory=Tally)
    baseline: Tally = field(default_factory=Tally)
    difference: F64 = field(default_factory=lambda: np.zeros(5))
    grouped: bool = False
    """Some rows arrived together, so `difference`, which takes them to be independent, would mislead."""
    segments: Tally = field(default_factory=Tally)
    segment_blocks: BlockSums = field(default_factory=BlockSums)
    """By their keys, as text."""
    names: dict[int, str] = field(default_factory=dict)
    """Of the segments."""
    compared: BlockSums = field(default_factory=BlockSums)
    """Both models' sums: over all rows, and for the gate over the frequent values too."""
    charted: list[dict[str, Array]] = field(default_factory=list)
    """Columns of the rows that charts are drawn from: the lowest draws, once there are too many."""

    def merge(self, other: Scorecard) -> None:
        self.model.merge(other.model)
        self.baseline.merge(other.baseline)
        self.difference += other.difference
        self.grouped |= other.grouped
        self.segments.merge(other.segments)
        self.segment_blocks.merge(other.segment_blocks)
        self.compared.merge(other.compared)
        self.names |= other.names
        self.charted += other.charted
        if len(self.names) > MAX_SEGMENTS:
            raise too_many_segments()
        if sum(len(part["draw"]) for part in self.charted) > 2 * MOST_CHARTED_ROWS:
            self.charted = [self.chart_rows()]

    def chart_rows(self) -> dict[str, Array]:
        columns = {name: np.concatenate([part[name] for part in self.charted]) for name in self.charted[0]}
        kept = np.sort(np.argsort(columns["draw"])[:MOST_CHARTED_ROWS])
        return {name: values[kept] for name, values in columns.items()}


def frozen(log: Log, request: EvaluationRequest) -> Iterator[Scorecard]:
    """A scorecard for each batch of a log, or of one piece of it."""
    model, names = request.model, dict[int, str]()
    batches = progress.counting(_read(request, names, log), "Scoring")
    if isinstance(model, ClassModel):
        return parallel.in_order(partial(_class_card, model, request, names), batches, log.config.threads)
    other = None
    if request.against and request.against_config:
        their_log = log.read_as(request.against_config)
        other = _aligned(_scored(request.against, their_log, their_log.batches(request.against.schema)))
    return (_card(request, names, *scored, other) for scored in _scored(model, log, batches))


def replayed(log: Log, request: EvaluationRequest, delay: float) -> Scorecard:
    """A replay goes in time order, so a cluster shares only the reading and the sorting."""
    model, card, names = request.model, Scorecard(), dict[int, str]()
    assert isinstance(model, ClickModel)
    other = None
    if request.against and request.against_config:
        read = partial(Log.batches, schema=request.against.schema)
        other = _aligned(_replayed(request.against, log.read_as(request.against_config), read, delay))
    for scored in _replayed(model, log, partial(_read, request, names), delay):
        card.merge(_card(request, {}, *scored, other))
    for found in log.stream(_group_names, request) if request.by and log.executor.remote else [names]:
        card.merge(Scorecard(names=found))
    return card


def _read(request: EvaluationRequest, names: dict[int, str], log: Log) -> Iterator[Batch]:
    model, schema = request.model, request.model.schema
    readers = schema.baseline_reader(request.baseline) if request.baseline else {}
    readers |= (
        group_reader(schema, always=True) if request.by or request.baseline or request.against or request.charts else {}
    )
    readers |= {f"(by {n})": partial(cut.read, model, names) for n, cut in enumerate(request.by)}
    columns = [*filter(None, [request.baseline]), *(name for cut in request.by for name in cut.columns)]
    return log.batches(schema, readers, columns)


def _group_names(log: Log, request: EvaluationRequest) -> Iterator[dict[int, str]]:
    """What workers found on the first reading stayed with them."""
    names: dict[int, str] = {}
    deque(_read(request, names, log), maxlen=0)
    yield names


def _scored(model: ClickModel, log: Log, batches: Iterator[Batch]) -> Iterator[tuple[Batch, F64]]:
    return parallel.in_order(lambda batch: (batch, model.score(model.read(batch))), batches, log.config.threads)


def _replayed(
    model: ClickModel, log: Log, read: Callable[[Log], Iterator[Batch]], delay: float
) -> Iterator[tuple[Batch, F64]]:
    if not model.learns:
        raise InputError("This is a snapshot, which cannot learn. Replay the model that it was taken from.")
    if delay and not model.config.time:
        raise InputError("--label-delay needs a model that was trained with --time.")
    model = copy.deepcopy(model)
    if model.history:
        model.history.delay = delay
    with in_learning_order(log, read, log.config.memory_bytes // 2) as partitions:
        yield from replay(model, progress.counting(partitions, "Replaying", partitions.rows), delay)


def _aligned(scored: Iterator[tuple[Batch, F64]]) -> Callable[[int], F64]:
    """Gives another model's logits for so many more rows, however its own reading cut the log up."""
    held = np.empty(0)

    def take(rows: int) -> F64:
        nonlocal held
        while len(held) < rows:
            held = np.concatenate([held, next(scored)[1]])
        taken, held = held[:rows], held[rows:]
        return taken

    return take


def _class_card(model: ClassModel, request: EvaluationRequest, names: dict[int, str], batch: Batch) -> Scorecard:
    card = Scorecard(names=names.copy())
    _tally(card, request, batch, np.zeros(len(batch)), model.terms(batch, request.top))
    return card


def _tally(card: Scorecard, request: EvaluationRequest, batch: Batch, logits: F64, terms: F64) -> list[U64]:
    """Returns each row's segment, for each way of cutting the log."""
    cuts = [batch.passthrough[f"(by {n})"] for n in range(len(request.by))]
    card.model.add(np.zeros(len(batch), np.uint64), logits, terms)
    for keys in cuts:
        card.segments.add(keys, logits, terms)
    return cuts


def _card(
    request: EvaluationRequest, names: dict[int, str], batch: Batch, logits: F64, other: Callable[[int], F64] | None
) -> Scorecard:
    card, p, counts = Scorecard(names=names.copy()), metrics.sigmoid(logits), batch.true_counts()
    cuts, model = _tally(card, request, batch, logits, metrics.terms(p, *counts)), request.model
    theirs = metrics.sigmoid(other(len(batch))) if other else batch.passthrough.get(request.baseline or "")
    if theirs is not None:
        card.baseline.add(np.zeros(len(batch), np.uint64), metrics.logit(theirs), metrics.terms(theirs, *counts))
        card.difference = metrics.difference_sums(p, theirs, *counts)
    if cuts or theirs is not None or request.charts:
        blocks, sums = blocks_of(batch, model.grouping), row_sums(batch, p, theirs)
        card.grouped = model.grouping.by != "row" or bool(np.any(batch.passthrough.get(GROUP, 0)))
        for keys in cuts:
            found, segment = np.unique(keys, return_inverse=True)
            card.segment_blocks.add(list(map(str, found.tolist())), segment, blocks, sums)
        if request.gate:
            add_segments(card.compared, model.schema, batch, blocks, sums)
        else:
            card.compared.add([ALL_ROWS], np.zeros(len(batch)), blocks, sums)
    if request.charts and isinstance(request.model, ClickModel):
        draw = uniform(batch.serial ^ logits.view(np.int64), "charts", 0)
        card.charted = [{"draw": draw, "p": p, "clicks": counts[0], "trials": counts[1]}]
        card.charted[0] |= segment_columns(request.model, batch)
    return card
