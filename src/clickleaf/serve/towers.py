"""The cascade's cheap first stage: a context vector against item vectors computed ahead.

The vectors come from a factorization machine that is trained to imitate the model, so any model can have them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.derived import OF_VECTORS
from clickleaf.features.inputs import Inputs
from clickleaf.learners.fm import Fm
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Encoder
from clickleaf.model.pairing import paired
from clickleaf.runtime.arrays import F32, F64, I64, Array
from clickleaf.training.rate_search import learn_passes, learner_spec

_ROWS, _PASSES, _REFERENCES = 200_000, 3, 3
_TRIALS_PER_ROW = 3.0  # expected clicks a row: the model's p is exact, so it can bear more weight than a label


class Towers:
    def __init__(self, model: ClickModel, items: Batch, item_columns: list[str]) -> None:
        assert model.probe is not None
        schema, random = model.schema, np.random.default_rng(0)
        contexts = replace(model.probe, slot=np.full(len(model.probe), np.nan))

        def logits(context_rows: I64, item_rows: I64) -> tuple[Batch, F64]:
            rows = paired(schema, contexts.take(context_rows), items.take(item_rows), item_columns)
            return rows, model.score(model.read(rows))

        everything = np.arange(len(items))
        references = random.integers(0, len(contexts), (_REFERENCES, 1))
        alone = np.mean([logits(reference, everything)[1] for reference in references], axis=0)
        chosen = random.integers(0, len(items), _ROWS)
        rows, targets = logits(random.integers(0, len(contexts), _ROWS), chosen)
        trials = np.full(_ROWS, _TRIALS_PER_ROW / model.background)
        self._encoder = Encoder(Inputs.plan(schema, replace(rows, clicks=np.resize([0.0, 1.0], _ROWS)), [], 0))
        examples = self._encoder(
            replace(rows, clicks=sigmoid(targets) * trials, trials=trials), None, None, alone[chosen]
        )
        config = Config(learner="fm", factors=16, rate=0.15)
        self._machine = Fm.create(learner_spec(config, self._encoder, examples, 20, on_base=False))
        learn_passes(self._machine, [examples], _PASSES)
        self._of_items = np.array([False, *(column.name in item_columns for column in schema.columns)])
        vectors, own = self._machine.tower(self._encoder(items, None, None, alone), self._of_items)
        self._vectors: F32 = np.ascontiguousarray(vectors.T)
        self._own = own.astype(np.float32)
        self._schema, self._items, self._item_columns = schema, items, item_columns
        self._directions: list[tuple[str, F32]] = []
        """A vector of the context's, and the items' vectors of length 1 that it is compared with."""
        for pair in dict.fromkeys(c.sources for c in schema.derived_columns if c.derivation in OF_VECTORS):
            shared, varying = sorted(pair, key=item_columns.__contains__)
            if shared not in item_columns and varying in item_columns:
                parts = np.nan_to_num(items.numbers[schema.vector_rows[varying]])
                self._directions.append((shared, (parts / (np.linalg.norm(parts, axis=0) + 1e-30)).astype(np.float32)))

    def shortlist(self, context: Batch, places: I64 | None, bids: F64, count: int) -> I64:
        """Where the `count` likeliest winners stand among `places`, or among all items.

        Vectors made ahead know nothing of what this context lists or resembles, so such items are added to those.
        """
        vector, level = self._machine.tower(self._encoder(context, None, None, np.zeros(1)), ~self._of_items)
        logits = vector[0] @ self._vectors + self._own + np.float32(level[0])
        scores = bids.astype(np.float32) / (1 + np.exp(-np.clip(logits if places is None else logits[places], -30, 30)))
        best = [_largest(scores, count)]
        for related, by_score in self._related(context):
            related = related if places is None else related[places]
            chosen = _largest(
                np.where(related, scores, -1) if by_score else np.nan_to_num(related * bids), count // 3 + 1
            )
            best.append(chosen[related[chosen] > 0])
        return np.unique(np.concatenate(best)) if len(best) > 1 else best[0]

    def _related(self, context: Batch) -> Iterator[tuple[Array, bool]]:
        """For each match, which items it holds for; for each pair of vectors, each item's cosine. With which it is."""
        schema, items, own = self._schema, self._items, self._item_columns
        for number, (listed, category) in enumerate(schema.matches):
            if (listed in own) != (category in own):
                lists, keys = (items if name in own else context for name in (listed, category))
                values = keys.keys[schema.record_places[category][1]]
                assert lists.sequences
                entries = lists.sequences.only(lists.sequences.columns == number)
                if listed in own:
                    yield np.bincount(entries.owners(), entries.keys == values, len(items)) > 0, True
                else:
                    yield np.isin(values, entries.keys), True
        for name, directions in self._directions:
            yield context.numbers[schema.vector_rows[name], 0].astype(np.float32) @ directions, False


def _largest(values: Array, count: int) -> I64:
    return np.argpartition(values, len(values) - count)[-count:]
