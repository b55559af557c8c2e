"""Putting another model in the stream's place, by way of the gate, and going back."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.log import GROUP
from clickleaf.data.parsing.arrow import plain_columns
from clickleaf.data.parsing.chunk import Chunk, require_columns
from clickleaf.features.grouping import group_reader
from clickleaf.join.coverage import DelaySample
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.model.replay import replay
from clickleaf.runtime.arrays import I64
from clickleaf.runtime.errors import InputError
from clickleaf.stream.export import JoinedLog
from clickleaf.stream.guard.guard import Guard
from clickleaf.stream.guard.timeline import Timeline
from clickleaf.stream.loop import Adoption, Era, Loop
from clickleaf.stream.row_bytes import recast
from clickleaf.stream.scored_rows import ScoredRows, score_rows
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import Trainer
from clickleaf.training.block_sums import BlockSums, blocks_of, row_sums
from clickleaf.training.gate import Verdict, add_segments, judge

_REPLAYED_ROWS, _FIRST_JUDGED = 300_000, 500


def adopt(model: ClickModel, force: bool, loop: Loop, folder: StateFolder) -> str:
    """Raises `GateError` if the model is worse than what was served."""
    model.schema = model.schema.with_tables(loop.settings.lookup)
    if loop.fields:
        require_columns(
            "The stream of impressions", map(model.schema.spellings, model.schema.required_features), loop.fields
        )
    words, probation = "", False
    if not force:
        known = [model.trained_until, model.learned_at, model.history.known_until if model.history else None]
        trained = max(filter(None, known), default=-np.inf)
        verdict = _compare(model, True, trained + 1e-6, loop.trainer.logged - _REPLAYED_ROWS, loop, folder)
        verdict.require_pass()
        # A model with no time may have been trained on these very rows, so only its failure says anything.
        probation = not verdict.conclusive or trained == -np.inf
        words = f" {verdict.reason}"
    if probation:
        words = " It is on probation: too few joined rows are known to be later than its training data."
        words += " The stream goes back by itself if the gate fails on the rows to come."
    predecessor = loop.trainer.name_for("model")
    folder.keep(predecessor, loop.model)
    _switch_to(model, loop, folder)
    loop.adoption = Adoption(predecessor, _FIRST_JUDGED if probation else None)
    return f"Adopted.{words} The offsets and {loop.joiner.hash_queue.waiting:,} waiting impressions are kept."


def undo_adoption(loop: Loop, folder: StateFolder) -> None:
    assert loop.adoption
    _switch_to(folder.fetch(loop.adoption.predecessor, ClickModel), loop, folder)
    loop.adoption = None


def review_probation(loop: Loop, folder: StateFolder) -> None:
    """Each time that its rows have doubled, what it served is compared with a replay of its predecessor."""
    adoption, rows = loop.adoption, loop.trainer.logged - loop.trainer.first_row
    if not adoption or adoption.judge_at is None or rows < adoption.judge_at:
        return
    try:
        first_row = max(loop.trainer.first_row, loop.trainer.logged - _REPLAYED_ROWS)
        verdict = _compare(folder.fetch(adoption.predecessor, ClickModel), False, -np.inf, first_row, loop, folder)
    except InputError as error:
        adoption.judge_at = None
        return loop.troubles.note(f"The probation ends unjudged: {error}", loop.joiner.now)
    adoption.judge_at = None if verdict.conclusive or (verdict.passed and rows > _REPLAYED_ROWS) else 2 * rows
    if not verdict.passed:
        undo_adoption(loop, folder)
        loop.troubles.note(
            f"The adopted model failed its probation, so its predecessor is back. {verdict.reason}", loop.joiner.now
        )
    return None


def _compare(model: ClickModel, is_new: bool, since: float, first_row: int, loop: Loop, folder: StateFolder) -> Verdict:
    """A replay of the model against the p that was served."""

    def batches() -> Iterator[Batch]:
        latest, serial = -np.inf, 0
        for table, scored in JoinedLog(loop, folder).tables(since, first_row=first_row):
            chunk, rows = _chunk_of(table), scored.rows
            batch = model.schema.batch(chunk, labelled=False, time=rows.time)
            times = np.maximum.accumulate(np.maximum(rows.time, latest))  # a late row is replayed when it came
            passed = {"served": scored.served, GROUP: group_reader(model.schema, always=True)[GROUP](chunk)}
            labels = {"clicks": rows.clicks, "trials": rows.trials, "coverages": rows.coverages, "delays": rows.delays}
            yield replace(batch, time=times, serial=serial + np.arange(len(rows)), passthrough=passed, **labels)  # type: ignore[arg-type]
            latest, serial = times[-1], serial + len(rows)

    totals = BlockSums()
    for batch, logits in replay(copy.deepcopy(model), batches(), loop.settings.window + loop.settings.interval / 2):
        pair = sigmoid(logits), sigmoid(batch.passthrough["served"])
        sums = row_sums(batch, *(pair if is_new else pair[::-1]))
        add_segments(totals, model.schema, batch, blocks_of(batch, model.grouping), sums)
    return judge(totals)


def _chunk_of(table: pa.Table) -> Chunk:
    columns = plain_columns(dict(zip(table.column_names, table.columns, strict=True)))
    return Chunk("The joined log", len(table), columns, lambda _: "The joined log", may_lack_columns=True)


def _switch_to(model: ClickModel, loop: Loop, folder: StateFolder) -> None:
    """The joined log stays, for exports and the gate. Restore points and regrowth begin anew, under the new columns."""
    previous, old, joiner = loop.trainer, loop.model.schema, loop.joiner
    loop.stop_regrowing()
    loop.learn_held(folder)
    previous.write_log(folder)
    loop.regrowth, loop.eras = None, [*loop.eras, Era(previous.logged, loop.timeline.copy())]
    loop.trainer = Trainer(
        model, previous.logged, previous.learned_until, previous.log_files, files_made=previous.files_made
    )
    loop.trainer.first_row, loop.trainer.expired_until = previous.logged, previous.expired_until
    timeline = Timeline.of(model)
    timeline.periods += [period for period in loop.timeline.periods if period.cause in ("operator", "gap")]
    loop.guard, loop.sample = Guard(timeline, trips=loop.guard.trips), DelaySample()

    def reread(rows: Batch, origin: I64 | None) -> Batch:
        assert origin is not None
        fields, kept = loop.raw.fields_of(origin, folder)
        with suppress(InputError):
            if kept.all():
                return replace(model.schema.batch(_chunk_of(fields), labelled=False, time=rows.time), sequences=None)
        return recast(rows, old, model.schema)

    def rescored(scored: ScoredRows) -> ScoredRows:
        return score_rows(model, reread(scored.rows, scored.origin), scored.served, scored.origin)

    joiner.waiting = list(map(rescored, joiner.waiting))
    loop.spill.change(rescored, previous, loop.trainer, folder)
    for impressions in joiner.impressions.buffered:
        impressions.rows = reread(impressions.rows, impressions.origin)
