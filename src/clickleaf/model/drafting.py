"""Making one head from the log's sample: first its choices, on held-out rows, and then the head itself."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial

import msgspec
import numpy as np

from clickleaf import parallel
from clickleaf.arrays import F64
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Spool
from clickleaf.features.design import Design
from clickleaf.features.offsets import volatility
from clickleaf.features.rates import Cross
from clickleaf.features.variables import Variable, coarse
from clickleaf.learners import learner_named
from clickleaf.model import featuring
from clickleaf.model.ensemble import Ensemble
from clickleaf.model.framing import Framing, tree_rows
from clickleaf.model.head import Head
from clickleaf.model.last_layer import LastLayer
from clickleaf.model.recipes import recipe_for
from clickleaf.model.sample import SMALL_ROWS, Part, Thinning, level_shift, split
from clickleaf.model.tuning import Trial, learn_passes
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, Style, grow_as_one_of

_SMALL_VALUES = 20_000_000


class Draft(msgspec.Struct):
    """A head whose online learner may have passes over the log still to make."""

    head: Head
    held_logits: F64
    passes: int
    durable: float
    """What its base is to fade to afterwards: beforehand, the learner would make up for that."""
    rows_learned: int = 0


@dataclass
class Drafting:
    schema: Schema
    spool: Spool
    framing: Framing
    sample: Batch
    bias: float
    bits: int
    variables: list[Variable]
    member_crosses: list[Cross]
    learner_crosses: list[Cross]
    sample_is_whole: bool
    beyond_sample: Thinning | None
    """The rows that the trees are to grow on, if they are more than one worker holds."""
    _trial: Trial = field(default_factory=lambda: Trial(np.empty(0), np.empty(0)))

    def __post_init__(self) -> None:
        self._recipe, self._head = recipe_for(self.schema.config), Head(self.bias)
        rows = len(self.sample)
        # A large log gains too little from trying every style in full, and from growing the trees again.
        small = self.sample_is_whole and rows <= SMALL_ROWS and rows * len(self.variables) <= _SMALL_VALUES
        self._ensemble = Ensemble(
            self.schema, self._recipe, self.bias, self.bits, self.member_crosses, self.spool.site, small
        )

    def audition(self, jitter: float = np.inf) -> None:
        config, recipe, framing = self.schema.config, self._recipe, self.framing
        self._last = LastLayer(self.schema, self.learner_crosses, self.bits, framing.fresh, jitter)
        train_rows, held_rows = split(self.sample, framing.folds)
        train, held = framing.part(train_rows), framing.part(held_rows, out_of_fold=False)
        members: F64 | float = 0.0
        if config.forest:
            self._head = featuring.imported_head(self.schema, config.forest)
            if not recipe.from_base:
                self._head.forest_weight = 0.0
        elif recipe.styles:
            self._head, members = self._ensemble.audition(train, held, self.variables)
        if recipe.learner:
            most = config.passes or (learner_named(config.learner).most_passes if self.sample_is_whole else 1)
            self._trial = self._last.audition(self._head, train, held, members, most)
            logits = self._trial.outputs
        else:
            logits = self._head.logits(*held) + members
        self._held_logits = logits - (held.batch.offset - held_rows.offset)

    def swing(self) -> float:
        """How far the log's hours stray from the trial head."""
        logits = self.framing.part(self.sample).map(self._head.logits, self.schema.config.threads)
        return volatility(self.sample, np.concatenate([*logits]))

    @cached_property
    def _whole(self) -> Part:
        return self.framing.part(self.sample)

    def design(self) -> Design | None:
        return None if self._whole.frame is None else Design.fit(self.schema, self.sample, self._whole.frame)

    def draft(self) -> Draft:
        whole, passes = self._whole, self._trial.passes
        regrow = self._grow_across if self.beyond_sample else self._grow if self._ensemble.small else None
        head = self._ensemble.fit(whole, regrow) if self._recipe.styles else copy.copy(self._head)
        if self.framing.fresh:  # its learner goes on learning
            head.fade(self._ensemble.durable)
            head.bias += level_shift(self.sample_logits(head), self.sample, self.spool.rows)
        if self._recipe.learner:
            head.last = self._last.create(head, whole, self._trial.scale)
            if self.sample_is_whole:
                learn_passes(head.last.learner, whole.map(head.examples, self.schema.config.threads), passes)
        if self.framing.fresh:  # only the steady head's frame is needed again
            del self._whole
        return Draft(head, self._held_logits, 0 if self.sample_is_whole else passes, self._ensemble.durable)

    def sample_logits(self, head: Head) -> F64:
        """Without the periods' terms, as predictions are."""
        logits = np.concatenate([*self._whole.map(head.logits, self.schema.config.threads)])
        return np.asarray(logits - (self._whole.batch.offset - self.sample.offset))

    def _grow(self, style: Style, count: int) -> Forest:
        config = self.schema.config
        rows, threads = self._whole.tree_rows(self.bias), parallel.thread_count(config.threads)
        return Grower(rows, config.seed, threads, coarse(self.variables)).grow(style, count)

    def _grow_across(self, style: Style, count: int) -> Forest:
        from clickleaf.cluster.gang import run_together

        site = self.spool.site
        framing = site.share(self.framing)
        shares = [
            [part.submit(site, tree_rows, framing, self.beyond_sample, self.bias) for part in share]
            for share in self.spool.dealt(site.workers).values()
        ]
        program = partial(grow_as_one_of, style, count, self.schema.config.seed, coarse(self.variables))
        return Forest(run_together(site, program, shares))
