"""Fitting a head's base: the forest, and the members that are blended with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import msgspec
import numpy as np

from clickleaf import parallel, progress
from clickleaf.arrays import F64, Array
from clickleaf.config import Config
from clickleaf.data.hashing import uniform
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.rates import Cross
from clickleaf.features.scaling import Scaler
from clickleaf.features.variables import Variable
from clickleaf.learners.base import Blueprint, Examples
from clickleaf.metrics import level_shift, observed
from clickleaf.model.head import Encoder, Head, Layer, Member
from clickleaf.model.importance import gain_by_column
from clickleaf.model.recipes import Recipe
from clickleaf.model.sample import Part, can_judge
from clickleaf.model.tuning import Trial, blueprint_for, create, losses_of, search_rate, with_early_stopping
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import MOST_TREES, Grower, Style

_FINAL_RATE = 0.06
_REGROWTH = {False: 1.2, True: 1.5}  # more rows and shorter steps bear more trees, above all with random thresholds
_SEARCHED_INPUTS = 750_000
_MOST_FFM_FIELDS, _MOST_FFM_SET_MEMBERS = 24, 30  # its cost grows with their square
_RUNS, _USUAL_FADING = 8, 0.1
_BLEND_PRIOR = 10.0  # nats for a weight of 1 away from an even blend, which small logs should stay near


@dataclass
class _Candidate:
    """A learner that may join the blend."""

    config: Config
    encoder: Encoder
    scale: float
    most_passes: int
    bits: int
    unpaired: Sequence[int] = ()
    passes: int = 1
    weight: float = 0.0

    def examples(self, part: Part, bias: float, shuffled: bool) -> Examples:
        if shuffled:
            part = part.take(np.argsort(uniform(part.batch.serial, "members", self.config.seed)))
        return self.encoder(part.batch, part.frame, None, bias + part.batch.offset)

    def blueprint(self, sample: Examples) -> Blueprint:
        return blueprint_for(self.config, self.encoder, sample, self.bits, on_base=False, unpaired=self.unpaired)

    def audition(self, train: Part, held: Part, bias: float) -> F64:
        """Choose its rate and passes. Returns its term of the held-out logits."""
        taught, asked = self.examples(train, bias, shuffled=True), self.examples(held, bias, shuffled=False)

        def attempt(scale: float) -> Trial:
            learner = create(self.blueprint(taught), self.scale * scale)

            def judge() -> tuple[F64, F64]:
                logits = learner.logits(asked)
                return losses_of(logits, asked), logits - asked.base

            return with_early_stopping(partial(learner.learn_pass, taught), judge, self.most_passes)

        cheap = taught.rows < len(taught.hashes) // 2 < _SEARCHED_INPUTS
        trial = search_rate(attempt, 0, 3 if cheap else 0)
        self.scale, self.passes = self.scale * trial.scale, trial.passes
        return trial.outputs

    def fit(self, whole: Part, bias: float) -> Member:
        taught = self.examples(whole, bias, shuffled=True)
        learner = create(self.blueprint(taught), self.scale)
        for number in range(1, self.passes + 1):
            learner.learn_pass(taught, number)
        return Member(Layer(self.encoder, learner.snapshot()), self.weight)  # type: ignore[arg-type]


@dataclass
class Ensemble:
    """`audition` chooses everything on held-out rows, and `fit` then uses those rows too."""

    schema: Schema
    recipe: Recipe
    bias: float
    bits: int
    crosses: list[Cross]
    forest: Forest | None = None
    forest_weight: float = 1.0
    style: Style | None = None
    candidates: list[_Candidate] = field(default_factory=list)

    @property
    def threads(self) -> int:
        return parallel.thread_count(self.schema.config.threads)

    def audition(self, train: Part, held: Part, variables: list[Variable]) -> tuple[Head, F64]:
        """A head with the trial forest alone, and what blending adds to its logits of the held-out rows."""
        config, judged = self.schema.config, can_judge(held.batch)
        grower = Grower(train.tree_rows(self.bias), config.seed, self.threads)
        asked = Encoder(Inputs.plan(self.schema, held.batch, [], 0, raw=False))(
            held.batch, None, None, self.bias + held.batch.offset
        )
        assert held.frame is not None
        trials = []
        for style in self.recipe.styles:
            if judged:
                forest = grower.grow(
                    self._slowed(style) if config.trees else style, config.trees, held.tree_rows(self.bias)
                )
                trials.append((losses_of(asked.base + forest.route(held.frame, 0)[0], asked).sum(), style, forest))
            else:
                count, loss = grower.cross_validate(style)
                trials.append((loss, style, grower.grow(style, config.trees or count)))
        _, self.style, self.forest = min(trials, key=lambda trial: trial[0])
        del grower
        terms = [self.forest.route(held.frame, 0)[0]]
        weights = np.ones(1)
        if self.recipe.members and judged:
            self.candidates = self._candidates(train, gain_by_column(variables, self.forest))
            with progress.task("Trying other learners beside the trees"):
                terms += parallel.in_order(lambda c: c.audition(train, held, self.bias), self.candidates, self.threads)
            weights = _blend(asked, np.array(terms))
        if config.time and judged:
            weights *= _durable_share(asked, weights @ terms)
        self.forest_weight = float(weights[0])
        for candidate, weight in zip(self.candidates, weights[1:].tolist(), strict=True):
            candidate.weight = weight
        alone = Head(self.bias, self.forest) if self.recipe.from_base else self._head(self.forest, [])
        return alone, (weights @ terms - terms[0]) * self.recipe.from_base

    def fit(self, whole: Part, regrow: Callable[[Style, int], Forest] | None) -> Head:
        """With `regrow` the forest is grown again, more slowly."""
        assert self.style and self.forest is not None
        config, forest = self.schema.config, self.forest
        if regrow and len(forest):
            style = self._slowed(self.style)
            count = config.trees or min(
                MOST_TREES, round(_REGROWTH[style.random_thresholds] * len(forest) * self.style.rate / style.rate)
            )
            forest = regrow(style, count)
        chosen = [candidate for candidate in self.candidates if candidate.weight]
        with progress.task("Fitting the blend"):
            return self._head(forest, list(parallel.in_order(lambda c: c.fit(whole, self.bias), chosen, self.threads)))

    def _slowed(self, style: Style) -> Style:
        """A short forest that the user asked for needs long steps."""
        trees = self.schema.config.trees
        return replace(style, rate=float(np.clip(8 / trees, _FINAL_RATE, 0.3)) if trees else _FINAL_RATE)

    def _head(self, forest: Forest, members: list[Member]) -> Head:
        if not self.recipe.from_base:
            return Head(0.0, forest, 0.0)
        return Head(self.bias, forest, self.forest_weight, None, members)

    def _candidates(self, train: Part, gains: dict[str, float]) -> list[_Candidate]:
        """A network over the trees' own variables, and a model over raw values, whose errors differ the most."""
        schema, plain = self.schema, Config(seed=self.schema.config.seed)
        assert train.frame is not None
        dense = Encoder(Inputs.plan(schema, train.batch, [], 0, raw=False), Scaler.fit(train.frame))
        raw = Encoder(Inputs.plan(schema, train.batch, self.crosses, 0))
        narrow = len(train.batch.bags.keys) / len(train.batch) <= _MOST_FFM_SET_MEMBERS
        by_gain = sorted(range(len(schema.columns)), key=lambda place: -gains.get(schema.columns[place].name, 0))
        weakest = [1 + place for place in by_gain[_MOST_FFM_FIELDS:]]
        pairs = msgspec.structs.replace(plain, learner="ffm" if narrow else "logistic")
        return [
            _Candidate(pairs, raw, 1.0 if narrow else 0.4, 6, self.bits, weakest),
            _Candidate(msgspec.structs.replace(plain, learner="wide-deep"), dense, 2.0, 30, 8),
        ]


def _blend(asked: Examples, terms: Array) -> F64:
    """Weights in tenths that sum to 1, with at least a tenth for the forest, which comes first."""
    even = np.array([0.5, *[0.5 / (len(terms) - 1)] * (len(terms) - 1)])
    options = [
        np.array([10 - sum(rest), *rest]) / 10 for rest in product(range(10), repeat=len(terms) - 1) if sum(rest) < 10
    ]
    costs = [losses_of(asked.base + w @ terms, asked).sum() + _BLEND_PRIOR * np.square(w - even).sum() for w in options]
    return np.asarray(options[int(np.argmin(costs))])


def _durable_share(asked: Examples, term: F64) -> float:
    """How much of the model's effects still held in the later, held-out rows. Part of what it learns drifts away.

    It is one Newton step from 1, in runs of rows that each have their own level, shrunk by how the runs disagree.
    """
    slopes, curvatures = np.zeros((2, _RUNS))
    for run, rows in enumerate(np.array_split(np.arange(asked.rows), _RUNS)):
        logits, (clicks, trials, *sampling) = asked.base[rows] + term[rows], (array[rows] for array in asked[6:])
        p = observed(logits + level_shift(logits, clicks, trials, *sampling), *sampling)
        variances = p * (1 - p) * trials + 1e-12
        centred = term[rows] - np.average(term[rows], weights=variances)
        slopes[run], curvatures[run] = (clicks - p * trials) @ centred, variances @ centred**2
    step = slopes.sum() / (curvatures.sum() + 1e-9)
    doubt = np.square(slopes - step * curvatures).sum() / (curvatures.sum() + 1e-9) ** 2
    return float(np.clip(1 + step * _USUAL_FADING**2 / (_USUAL_FADING**2 + doubt), 0.7, 1))
