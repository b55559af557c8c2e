"""One pass of `--recipe online` over a long log, which is never stored."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

import numpy as np

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.giveaway import refuse_giveaways
from clickleaf.model.click_model import ClickModel
from clickleaf.model.featuring import named_crosses
from clickleaf.model.fitting import record_held_out
from clickleaf.model.head import Head
from clickleaf.model.last_layer import LastLayer
from clickleaf.model.sample import Part

OPENING_ROWS = 250_000
"""A log that ends sooner is worth several passes."""
_SEARCHED_ROWS, _HELD_OUT_ROWS = 120_000, 50_000
_BITS = 22


def stream(schema: Schema, opening: deque[Batch], rest: Iterator[Batch]) -> ClickModel:
    """The rate is chosen on the opening rows. The last rows are scored before they are learned."""
    model = _start(schema, opening)
    held: deque[Batch] = deque()
    clicks = trials = 0.0
    for batch in chain((opening.popleft() for _ in range(len(opening))), rest):
        held.append(batch)
        counts = batch.true_counts()
        model.rows, clicks, trials = (model.rows + len(batch), clicks + counts[0].sum(), trials + counts[1].sum())
        while sum(map(len, held)) - len(held[0]) >= _HELD_OUT_ROWS:
            model.learn(held.popleft())
    model.background = float(clicks / trials)
    last = Batch.concatenate(held)
    record_held_out(model, last, model.score(last), len(last))
    model.learn(last)
    model.keep_probe(last)
    return model


def _start(schema: Schema, opening: deque[Batch]) -> ClickModel:
    clicks, trials = np.sum([np.sum(batch.true_counts(), axis=1) for batch in opening], axis=0)
    head = Head(float(metrics.logit(clicks / trials)))
    model = ClickModel(schema=schema, background=float(clicks / trials), steady=head)
    searched: list[Batch] = []
    for batch in opening:
        if sum(map(len, searched)) < _SEARCHED_ROWS:
            searched.append(model.sampled(batch))
    sample = Batch.concatenate(searched)
    refuse_giveaways(schema, sample)
    cut = len(sample) * 4 // 5
    train, held = (Part(sample.take(rows), None) for rows in (slice(0, cut), slice(cut, None)))
    layer = LastLayer(schema, named_crosses(schema), _BITS, tracking=False)
    scale = 1.0 if schema.config.rate else layer.audition(head, train, held, 0.0, 1).scale
    head.last = layer.create(head, train, scale)
    return model
