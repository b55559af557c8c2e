"""Training a click model on a spooled log.

Every choice is made on held-out rows. Those rows are scored, and then learned too.
"""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from clickleaf import metrics, progress
from clickleaf.arrays import F64
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Spool
from clickleaf.errors import InputError
from clickleaf.features.design import Design
from clickleaf.features.folds import Folds, has_twins
from clickleaf.features.giveaway import refuse_giveaways
from clickleaf.features.history import History
from clickleaf.features.offsets import Periods, Slots, volatility, with_slots
from clickleaf.features.rates import Cross
from clickleaf.features.treatments import Treatments
from clickleaf.learners import learner_named
from clickleaf.model import featuring
from clickleaf.model.checkpoints import Checkpoints
from clickleaf.model.click_model import ClickModel
from clickleaf.model.drafting import Draft, Drafting
from clickleaf.model.framing import Framing
from clickleaf.model.head import Head
from clickleaf.model.passes import learn_over
from clickleaf.model.recipes import recipe_for
from clickleaf.model.sample import level_shift, plan_thinning, require_both_outcomes, split, table_bits

_HISTORY_CROSSES = 6
_LEAST_JITTER = 0.016


def record_held_out(model: ClickModel, held: Batch, logits: F64, rows: int) -> None:
    if len(held):
        p, counts = metrics.sigmoid(logits), held.true_counts()
        model.held_out = msgspec.structs.replace(metrics.score(p, *counts, model.background), rows=rows)
        if baseline := model.config.baseline:
            model.held_out_baseline = metrics.compare(p, held.notes[baseline], *counts, model.background)


class _Features(msgspec.Struct):
    treatments: Treatments
    found: list[Cross]


class _Heads(msgspec.Struct):
    drafts: list[Draft]
    design: Design | None


class Fitting:
    def __init__(
        self, schema: Schema, spool: Spool, inherited: ClickModel | None = None, checkpoints: Checkpoints | None = None
    ) -> None:
        """`inherited` is a live model whose trees are to be regrown, on rows that it has already read."""
        self.inherited, self.checkpoints = inherited, checkpoints or Checkpoints()
        self.config, self.spool = schema.config, spool
        require_both_outcomes(spool.clicks, spool.trials, self.config.label)
        self.recipe = recipe_for(self.config)
        background = min(spool.clicks / spool.trials, 1 - 1e-9)
        self.bias = float(metrics.logit(background))
        self.thinning, self.tree_thinning = plan_thinning(schema, spool, self.recipe)
        self.sample = self._draw_sample()
        require_both_outcomes(self.sample.clicks.sum(), self.sample.trials.sum(), self.config.label, " after sampling")
        self.folds = Folds(spool.rows, bool(self.config.time), self.config.seed, has_twins(self.sample))
        self.schema = schema.seen_over(self.sample.time[~self.folds.held_out(self.sample)])
        if all(column.idle for column in self.schema.columns):
            raise InputError("The time is the only feature, and the log is too short to learn from its hours.")
        self.model = ClickModel(schema=self.schema, rows=spool.rows, background=background, steady=Head(self.bias))
        self.bits = table_bits(spool, len(schema.columns) + len(self.sample.bags.keys) / len(self.sample))
        self.framing = Framing(self.config, self.folds, Periods.fit(self.sample))
        self.crosses = featuring.named_crosses(self.schema)
        self.found: list[Cross] = []

    def _draw_sample(self) -> Batch:
        return Batch.concatenate(list(self.spool.each(partial(self.thinning.draw, self.config))))

    def prepare(self) -> None:
        """Everything that comes before the heads: checks, the slots' terms and the features."""
        model = self.model
        if not self.inherited:
            refuse_giveaways(self.schema, self.sample)
        if self.config.position:
            model.slots = self.inherited.slots if self.inherited else Slots.fit(self.schema, self.sample)
            self.sample, self.framing = with_slots(self.sample, model.slots), replace(self.framing, slots=model.slots)
            if self.sample.offset.any():  # the level is now the top slot's
                self.bias = level_shift(self.sample.offset, self.sample, self.spool.rows)
        if self.recipe.styles:
            features = self.checkpoints.recall("features", _Features) or self._fit_features()
            model.treatments, self.found = features.treatments, features.found
        if self.inherited:
            model.history = self.inherited.history
        elif self.config.label_delay:
            self._read_history()

    def _count(self, treatments: Treatments, held_out: bool, crosses: list[Cross] | None = None) -> None:
        spool = self.spool.after(self.folds.first_held_out) if held_out else self.spool
        featuring.count_over(spool, treatments, partial(self.framing.counted, held_out), self.folds, crosses)

    def _fit_features(self) -> _Features:
        schema, train = self.schema, self.framing.in_period(split(self.sample, self.folds)[0])
        treatments = featuring.start_treatments(schema, train, self.folds, self.spool.trials, self.inherited)
        self._count(treatments, held_out=False)
        featuring.prune_codes(schema, treatments, train, self.folds)
        if found := featuring.find_crosses(schema, treatments, train, self.folds, self.bias, self.recipe.crosses):
            self._count(treatments, held_out=False, crosses=found)
        treatments.crosses += found
        self.checkpoints.keep("features", features := _Features(treatments, found))
        return features

    def _read_history(self) -> None:
        singles: list[Cross] = [(n,) for n, column in enumerate(self.schema.key_columns) if not column.clock]
        keyed = singles + self.crosses + self.found[:_HISTORY_CROSSES] if self.recipe.styles else []
        history = History.empty(self.schema, keyed, float(metrics.sigmoid(np.array(self.bias))))
        reader = msgspec.structs.replace(self.model, treatments=None, history=history)
        with self.spool as unread, progress.task("Reading history"):
            self.spool, reader = unread.through(reader, ClickModel.meet)
        self.model.history, self.sample = reader.history, self._draw_sample()

    def run(self) -> ClickModel:
        self.prepare()
        model, held = self.model, split(self.sample, self.folds)[1]
        draftings = [self._drafting(fresh) for fresh in ([False, True] if model.history else [False])]
        heads: _Heads | None = self.checkpoints.recall("heads", _Heads)
        if not heads:
            draftings[0].audition()
            for fresh in draftings[1:]:
                fresh.audition(jitter=max(draftings[0].swing() / 2, _LEAST_JITTER))
        if model.treatments:
            self._count(model.treatments, held_out=True)
        if not heads:
            heads = _Heads([drafting.draft() for drafting in reversed(draftings)][::-1], draftings[0].design())
            self.checkpoints.keep("heads", heads)
        for drafting, draft in zip(draftings, heads.drafts, strict=True):
            self._learn(drafting.framing, draft, heads)
        model.steady, model.fresh = heads.drafts[0].head, heads.drafts[1].head if model.history else None
        model.design = heads.design
        model.steady.fade(heads.drafts[0].durable)
        logits = draftings[0].sample_logits(model.steady)
        model.steady.bias += level_shift(logits, self.sample, self.spool.rows)
        model.volatility = volatility(self.sample, logits) if self.config.time else 0.0
        model.keep_probe(self.sample)
        held_rows = len(held) if self.folds.by_content else self.folds.held_out_rows()
        record_held_out(model, held, heads.drafts[-1].held_logits, held_rows)
        if model.treatments:
            model.treatments.rates = model.treatments.rates.frozen()
        return model

    def _drafting(self, fresh: bool) -> Drafting:
        wide = learner_named(self.config.learner).takes_crosses
        return Drafting(
            self.schema,
            self.spool,
            replace(self.framing, treatments=self.model.treatments, fresh=fresh),
            self.sample,
            self.bias,
            self.bits,
            self.model.frame_variables(fresh),
            member_crosses=self.crosses + self.found,
            learner_crosses=self.crosses + self.found * wide,
            sample_is_whole=self.thinning.keeps_all,
            beyond_sample=self.tree_thinning,
        )

    def _learn(self, framing: Framing, draft: Draft, heads: _Heads) -> None:
        if not (last := draft.head.last) or not draft.passes:
            return
        lesson = partial(framing.lesson, msgspec.structs.replace(draft.head, last=None), last.encoder)
        for rows in learn_over(self.spool, last.learner, lesson, draft.passes, self.config.threads, draft.rows_learned):
            draft.rows_learned = rows
            self.checkpoints.keep("heads", heads)
