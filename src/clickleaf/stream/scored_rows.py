"""Scoring an impression once, when it comes. What the trees made of it waits with it, to be learned from."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from clickleaf.data.batch import Batch, in_pieces
from clickleaf.data.columnar import Columnar
from clickleaf.join.events import ParsedImpressions
from clickleaf.model.click_model import ClickModel, HeadExamples
from clickleaf.runtime.arrays import F64, I64, Array, Bools


class ScoredRows(Columnar):
    rows: Batch
    """As the model read them, but for its level, which the guard gives when they are learned."""
    served: F64
    expected: F64
    """Each row's logit before anything was learned from it: the model's, and its steady head's without the level."""
    bases: F64 | None = None
    leaves: Array | None = None
    """What the heads' last layers were given, without the offsets, one head below the other. They are only a cache."""
    origin: I64 | None = None
    """Their numbers in the log of raw fields. Format 1 kept none."""
    shown_at: F64 | None = None
    """The slot that a server or a confirmation gave, counting from 1."""
    number: I64 | None = None
    row_time: F64 | None = None
    """Where outcomes are followed past the window: each row's number, and for a correction the time of its row."""

    def __post_init__(self) -> None:
        if self.origin is None:
            self.origin = np.full(len(self.served), -1, np.int64)
        if self.shown_at is None:
            self.shown_at = np.full(len(self.served), np.nan)

    @property
    def time(self) -> F64:
        return self.rows.time

    @property
    def corrections(self) -> Bools:
        return np.zeros(len(self), bool) if self.row_time is None else ~np.isnan(self.row_time)

    def without_corrections(self) -> ScoredRows:
        return self.take(~found) if (found := self.corrections).any() else self

    def without_leaves(self) -> ScoredRows:
        """For rows that are to outlive the trees."""
        return msgspec.structs.replace(self, bases=None, leaves=None)


def score_impressions(model: ClickModel, impressions: ParsedImpressions) -> ScoredRows:
    def of_piece(piece: ParsedImpressions) -> ScoredRows:
        return score_rows(model, piece.rows, piece.logged_logit, piece.origin)

    if not model.treatments:
        return of_piece(impressions)
    return ScoredRows.concatenate(list(in_pieces(of_piece, impressions, model.config.threads)))


def score_rows(model: ClickModel, unread: Batch, logged: F64, origin: I64 | None = None) -> ScoredRows:
    """What a server logged with an impression stands. The rest is filled in from the model as it is now."""
    rows = model.read(unread)
    if unread.history.shape == rows.history.shape and unread.history.size:
        rows = replace(rows, history=np.where(np.isnan(unread.history[0]), rows.history, unread.history))
    logits, outputs = model.forward(rows, every_head=True)
    scored = ScoredRows(rows, np.where(np.isnan(logged), logits, logged), outputs[0].logits, origin=origin)
    if all(head.forest and head.last and not head.last.encoder.scaler for head in model.heads):
        smallest = np.min_scalar_type(max(head.forest.trees.leaf_id.max() for head in model.heads if head.forest))
        scored.bases = np.stack([output.base - rows.offset for output in outputs.values()])
        leaves = [output.leaves for output in outputs.values() if output.leaves is not None]
        scored.leaves = np.concatenate(leaves, dtype=smallest, casting="unsafe")
    if model.level:
        level = model.level(rows)
        scored.rows, scored.expected = replace(rows, offset=rows.offset - level), scored.expected - level
    return scored


def training_examples(model: ClickModel, scored: ScoredRows) -> Iterator[HeadExamples]:
    """Of the labelled rows that the model's sampling keeps, and of all corrections."""
    parts, examples = [scored], partial(_examples, model)
    if model.config.keep_rows * model.config.keep_negatives < 1:
        rows = model.sampled(scored.without_corrections().rows)
        parts = [scored.take(np.searchsorted(scored.rows.serial, rows.serial)), scored.take(scored.corrections)]
        parts[0].rows = rows
    for part in filter(len, parts):
        yield from in_pieces(examples, part, model.config.threads) if model.treatments else [examples(part)]


def _examples(model: ClickModel, scored: ScoredRows) -> HeadExamples:
    if scored.bases is None or scored.leaves is None:
        return model.examples(scored.rows)
    heads = [(head, head.last.encoder) for head in model.heads if head.last]
    leaves = np.split(scored.leaves.astype(np.int32), [heads[0][1].inputs.trees])
    rows, parts = scored.rows, zip(heads, leaves, scored.bases, strict=False)
    return [head.encode(encoder, rows, None, own, base + rows.offset) for (head, encoder), own, base in parts]
