"""Training a click model on a spooled log.

Every choice is made on held-out rows. Those rows are scored, and then learned too.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from clickleaf import metrics, parallel, progress
from clickleaf.arrays import F64
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Spool
from clickleaf.features.design import Design
from clickleaf.features.folds import Folds
from clickleaf.features.giveaway import refuse_giveaways
from clickleaf.features.history import History
from clickleaf.features.offsets import Periods, Slots, volatility
from clickleaf.features.rates import Cross
from clickleaf.learners import learner_named
from clickleaf.learners.base import Examples
from clickleaf.model import featuring
from clickleaf.model.click_model import ClickModel
from clickleaf.model.ensemble import Ensemble
from clickleaf.model.head import Head
from clickleaf.model.last_layer import LastLayer
from clickleaf.model.recipes import recipe_for
from clickleaf.model.sample import Part, Thinning, require_both_outcomes, split, table_bits
from clickleaf.model.tuning import Trial

_MOST_SAMPLED_ROWS = 500_000
_HISTORY_CROSSES = 6
_LEAST_JITTER = 0.018
_LEVEL_HALVINGS = 3  # of a row's weight, from the end of the log to its start


def record_held_out(model: ClickModel, held: Batch, logits: F64, rows: int) -> None:
    if len(held):
        p, counts = metrics.sigmoid(logits), held.true_counts()
        model.held_out = msgspec.structs.replace(metrics.score(p, *counts, model.background), rows=rows)
        if baseline := model.config.baseline:
            model.held_out_baseline = metrics.compare(p, held.notes[baseline], *counts, model.background)


def level_shift(logits: F64, sample: Batch, rows: int) -> float:
    """What makes the mean prediction right. Later rows count for more, as the future is likelier to resemble them."""
    weights = np.exp2(_LEVEL_HALVINGS * (sample.serial / rows - 1))
    counts = weights * sample.clicks, weights * sample.trials
    return metrics.level_shift(logits, *counts, sample.kept_negatives, sample.coverage)


class Fitting:
    def __init__(self, schema: Schema, spool: Spool, inherited: ClickModel | None = None) -> None:
        """`inherited` is a live model whose trees are to be regrown, on rows that it has already read."""
        self.inherited = inherited
        self.schema, self.config, self.spool = schema, schema.config, spool
        require_both_outcomes(spool.clicks, spool.trials, self.config.label)
        self.recipe = recipe_for(self.config)
        self.folds = Folds(spool.rows, bool(self.config.time), self.config.seed)
        background = min(spool.clicks / spool.trials, 1 - 1e-9)
        self.bias = float(metrics.logit(background))
        self.model = ClickModel(schema=schema, rows=spool.rows, background=background, steady=Head(self.bias))
        self.thinning = self._thinning()
        self.sample = self._draw_sample()
        require_both_outcomes(self.sample.clicks.sum(), self.sample.trials.sum(), self.config.label, " after sampling")
        self.bits = table_bits(spool, len(schema.columns) + len(self.sample.bags.keys) / len(self.sample))
        self.periods = Periods.fit(self.sample)
        self.crosses = featuring.named_crosses(schema)
        self.found: list[Cross] = []

    def _thinning(self) -> Thinning:
        config, spool = self.config, self.spool
        row_bytes = 3 * spool.nbytes / spool.rows + 16 * (3 * len(self.schema.columns) + 2 * self.recipe.crosses)
        most = int(np.clip(config.memory_bytes / row_bytes, 2000, _MOST_SAMPLED_ROWS))
        clicked = spool.clicked_rows * config.keep_rows
        others = (spool.rows - spool.clicked_rows) * config.keep_rows * config.keep_negatives
        return Thinning.to_fit(most, clicked + others, clicked, config.seed)

    def _draw_sample(self) -> Batch:
        return Batch.concatenate([self.thinning(self.model.sampled(batch)) for batch in self.spool])

    def prepare(self) -> None:
        """Everything that comes before the heads: checks, the slots' terms and the features."""
        model = self.model
        if not self.inherited:
            refuse_giveaways(self.schema, self.sample)
        if self.config.position:
            model.slots = self.inherited.slots if self.inherited else Slots.fit(self.schema, self.sample)
            self.sample = model.with_slots(self.sample)
            if self.sample.offset.any():  # the level is now the top slot's
                self.bias = level_shift(self.sample.offset, self.sample, self.spool.rows)
        self._fit_features()

    def run(self) -> ClickModel:
        self.prepare()
        model = self.model
        heads = [_HeadFitting(self, fresh) for fresh in ([False, True] if model.history else [False])]
        held = split(self.sample, self.folds)[1]
        heads[0].audition()
        for fresh in heads[1:]:
            swing = volatility(held, heads[0].held_logits) if held.clicks.any() else 0.0
            fresh.last = replace(fresh.last, jitter=max(swing / 3, _LEAST_JITTER))
            fresh.audition()
        if model.treatments:
            featuring.count(model.treatments, self._rows(held_out=True), self.folds)
        fitted = [head.fit() for head in heads]
        model.steady, model.fresh = fitted[0], fitted[1] if model.history else None
        model.keep_probe(self.sample)
        held_rows = sum(int(self.folds.held_out(batch).sum()) for batch in self.spool)
        record_held_out(model, held, heads[-1].held_logits, held_rows)
        if model.treatments:
            model.treatments.rates = model.treatments.rates.frozen()
        return model

    def in_period(self, batch: Batch) -> Batch:
        return replace(batch, offset=batch.offset + self.periods(batch.time))

    def _rows(self, held_out: bool) -> Iterator[Batch]:
        for batch in self.spool:
            wanted = self.folds.held_out(batch) == held_out
            if wanted.any():
                yield self.in_period(self.model.with_slots(batch if wanted.all() else batch.take(wanted)))

    def _fit_features(self) -> None:
        config, schema, model = self.config, self.schema, self.model
        train = self.in_period(split(self.sample, self.folds)[0])
        found = self.found
        if self.recipe.styles:
            treatments = featuring.start_treatments(schema, train, self.folds, self.spool.trials, self.inherited)
            featuring.count(treatments, self._rows(held_out=False), self.folds)
            featuring.prune_codes(schema, treatments, train, self.folds)
            found += featuring.find_crosses(schema, treatments, train, self.folds, self.bias, self.recipe.crosses)
            if found:
                featuring.count(treatments, self._rows(held_out=False), self.folds, found)
            treatments.crosses += found
            model.treatments = treatments
        if self.inherited:
            model.history = self.inherited.history
        elif config.label_delay:
            singles: list[Cross] = [(n,) for n, column in enumerate(schema.key_columns) if not column.clock]
            keyed = singles + self.crosses + found[:_HISTORY_CROSSES] if self.recipe.styles else []
            model.history = History.empty(schema, keyed, float(metrics.sigmoid(np.array(self.bias))))
            met = Spool(
                self.spool.budget, map(model.meet, progress.counting(self.spool, "Reading history", self.spool.rows))
            )
            self.spool.close()
            self.spool = met
            self.sample = self._draw_sample()


class _HeadFitting:
    def __init__(self, fitting: Fitting, fresh: bool) -> None:
        self.fitting, self.fresh = fitting, fresh
        wide = learner_named(fitting.config.learner).takes_crosses
        self.ensemble = Ensemble(
            fitting.schema, fitting.recipe, fitting.bias, fitting.bits, fitting.crosses + fitting.found
        )
        self.last = LastLayer(fitting.schema, fitting.crosses + fitting.found * wide, fitting.bits, tracking=fresh)
        self.head = Head(fitting.bias)
        self.trial = Trial(np.empty(0), np.empty(0))
        self.held_logits = np.empty(0)

    def _part(self, batch: Batch, out_of_fold: bool = True) -> Part:
        """The steady head learns with each period's level given. The fresh head has history to tell it."""
        fitting, treatments = self.fitting, self.fitting.model.treatments
        frame = treatments.frame(batch, fitting.folds.of(batch) if out_of_fold else None) if treatments else None
        if self.fresh:
            return Part(batch, None if frame is None else np.concatenate([frame, batch.history[1:]]))
        return Part(fitting.in_period(batch), frame)

    def audition(self) -> None:
        fitting, config = self.fitting, self.fitting.config
        train_rows, held_rows = split(fitting.sample, fitting.folds)
        train, held = self._part(train_rows), self._part(held_rows, out_of_fold=False)
        members: F64 | float = 0.0
        if config.forest:
            self.head = featuring.imported_head(fitting.schema, config.forest)
            if not fitting.recipe.from_base:
                self.head.forest_weight = 0.0
        elif fitting.recipe.styles:
            self.head, members = self.ensemble.audition(train, held, fitting.model.frame_variables(self.fresh))
        if fitting.recipe.learner:
            most = config.passes or (learner_named(config.learner).most_passes if fitting.thinning.keeps_all else 1)
            self.trial = self.last.audition(self.head, train, held, members, most)
            logits = self.trial.outputs
        else:
            logits = self.head.logits(*held) + members
        self.held_logits = logits - (held.batch.offset - held_rows.offset)

    def fit(self) -> Head:
        fitting = self.fitting
        whole = self._part(fitting.sample)
        if whole.frame is not None and not self.fresh:
            fitting.model.design = Design.fit(fitting.schema, whole.batch, whole.frame)
        head = self.ensemble.fit(whole, fitting.thinning.keeps_all) if fitting.recipe.styles else copy.copy(self.head)
        if fitting.recipe.learner:
            head.last = self.last.create(head, whole, self.trial.scale)
            self._pass_over_log(head, whole)
        if not self.fresh:
            logits = head.logits(*whole) - (whole.batch.offset - fitting.sample.offset)
            head.bias += level_shift(logits, fitting.sample, fitting.spool.rows)
            fitting.model.volatility = volatility(fitting.sample, logits) if fitting.config.time else 0.0
        return head

    def _pass_over_log(self, head: Head, whole: Part) -> None:
        fitting = self.fitting
        assert head.last

        def lesson(batch: Batch) -> Examples:
            return head.examples(*self._part(fitting.model.with_slots(fitting.model.sampled(batch))))

        kept = [head.examples(*whole)] if fitting.thinning.keeps_all else None
        for number in range(1, self.trial.passes + 1):
            batches = progress.counting(fitting.spool, "Learning", fitting.spool.rows)
            for examples in kept or parallel.in_order(lesson, batches, fitting.config.threads):
                head.last.learner.learn_pass(examples, number)
