"""Fitting a head's base: the forest, and the members that are blended with it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import msgspec
import numpy as np

from clickleaf import parallel, progress
from clickleaf.arrays import F32, F64, Array
from clickleaf.cluster.site import Site
from clickleaf.config import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.rates import Cross
from clickleaf.features.scaling import Scaler
from clickleaf.features.variables import Variable, coarse
from clickleaf.learners.base import Examples, Learner
from clickleaf.metrics import level_shift, observed
from clickleaf.model import styles
from clickleaf.model.head import Encoder, Head, Layer, Member
from clickleaf.model.importance import gain_by_column
from clickleaf.model.recipes import Recipe
from clickleaf.model.sample import Part, can_judge
from clickleaf.model.tuning import (
    Trial,
    blueprint_for,
    create,
    learn_passes,
    losses_of,
    search_rate,
    with_early_stopping,
)
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, Style

_SEARCHED_INPUTS = 750_000
_MOST_FFM_FIELDS, _MOST_FFM_SET_MEMBERS = 16, 30  # its cost grows with their square
_RUNS, _USUAL_FADING = 8, 0.1
_DURABLE_SHARES = 0.7, 0.95  # the held-out rows show one stretch of drift, and too much trust costs an auction more
_BLEND_PRIOR = 10.0  # nats for a weight of 1 away from an even blend, which small logs should stay near


@dataclass(frozen=True)
class _Candidate:
    """A learner that may join the blend."""

    config: Config
    encoder: Encoder
    bias: float
    scale: float
    most_passes: int
    bits: int
    unpaired: Sequence[int] = ()
    passes: int = 1
    weight: float = 0.0

    def _examples(self, batch: Batch, frame: F32 | None) -> Examples:
        return self.encoder(batch, frame, None, self.bias + batch.offset)

    def _lessons(self, part: Part) -> Iterable[Examples]:
        return part.map(self._examples, 1, np.argsort(uniform(part.batch.serial, "members", self.config.seed)))

    def _create(self, sample: Examples, scale: float) -> Learner:
        return create(blueprint_for(self.config, self.encoder, sample, self.bits, False, self.unpaired), scale)

    def audition(self, train: Part, held: Part) -> tuple["_Candidate", F64]:
        """Itself with its rate and passes chosen, and its term of the held-out logits."""
        lessons, asked = self._lessons(train), self._examples(*held)

        def attempt(scale: float) -> Trial:
            learner = self._create(asked, self.scale * scale)

            def judge() -> tuple[F64, F64]:
                logits = learner.logits(asked)
                return losses_of(logits, asked), logits - asked.base

            return with_early_stopping(learner, lessons, judge, self.most_passes)

        cheap = len(train.batch) < len(asked.hashes) * len(train.batch) / asked.rows // 2 < _SEARCHED_INPUTS
        trial = search_rate(attempt, 0, 3 if cheap else 0)
        return replace(self, scale=self.scale * trial.scale, passes=trial.passes), trial.outputs

    def fit(self, whole: Part) -> Member:
        learner = self._create(self._examples(*whole.some(100)), self.scale)
        learn_passes(learner, self._lessons(whole), self.passes)
        return Member(Layer(self.encoder, learner.snapshot()), self.weight)  # type: ignore[arg-type]


@dataclass
class Ensemble:
    """`audition` chooses everything on held-out rows, and `fit` then uses those rows too."""

    schema: Schema
    recipe: Recipe
    bias: float
    bits: int
    crosses: list[Cross]
    site: Site
    small: bool
    """The log is small enough for every choice to be tried at length."""
    forest: Forest | None = None
    forest_weight: float = 1.0
    durable: float = 1.0
    """The share of the base's effects that can be expected to last."""
    style: Style | None = None
    candidates: list[_Candidate] = field(default_factory=list)

    def audition(self, train: Part, held: Part, variables: list[Variable]) -> tuple[Head, F64]:
        """A head with the trial forest alone, and what blending adds to its logits of the held-out rows."""
        config, judged = self.schema.config, can_judge(held.batch)
        asked = Encoder(Inputs.plan(self.schema, held.batch, [], 0, raw=False))(
            held.batch, None, None, self.bias + held.batch.offset
        )
        assert held.frame is not None
        self.style, self.forest = self._try_trees(train, held, variables)
        terms = [self.forest.route(held.frame, 0)[0]]
        weights = np.ones(1)
        if self.recipe.members and judged:
            candidates = self._candidates(train, gain_by_column(variables, self.forest))
            with progress.task("Trying other learners beside the trees"):
                tried = self.site.at_once(_Candidate.audition, candidates, config.threads, train, held)
            self.candidates, terms = [pair[0] for pair in tried], terms + [pair[1] for pair in tried]
            weights = _blend(asked, np.array(terms))
        if config.time and judged:
            self.durable = _durable_share(asked, weights @ terms)
        self.forest_weight = float(weights[0])
        self.candidates = [replace(c, weight=w) for c, w in zip(self.candidates, weights[1:].tolist(), strict=True)]
        alone = Head(self.bias, self.forest) if self.recipe.from_base else self._head(self.forest, [])
        return alone, (self.durable * weights @ terms - terms[0]) * self.recipe.from_base

    def _try_trees(self, train: Part, held: Part, variables: list[Variable]) -> tuple[Style, Forest]:
        config, tried = self.schema.config, self.recipe.styles
        grower = Grower(
            train.tree_rows(self.bias), config.seed, parallel.thread_count(config.threads), coarse(variables)
        )
        asked = held.tree_rows(self.bias) if can_judge(held.batch) else None
        if asked:
            tried = styles.contenders(config, tried, grower, asked, self.small)
        return styles.try_in_full(config, tried, grower, asked)

    def fit(self, whole: Part, regrow: Callable[[Style, int], Forest] | None) -> Head:
        """With `regrow` the forest is grown again, more slowly."""
        assert self.style and self.forest is not None
        config, forest = self.schema.config, self.forest
        if regrow and len(forest):
            forest = regrow(*styles.final_growth(config, self.style, forest))
        chosen = [candidate for candidate in self.candidates if candidate.weight]
        with progress.task("Fitting the blend"):
            return self._head(forest, self.site.at_once(_Candidate.fit, chosen, config.threads, whole))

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
        pair_passes, network_passes = (6, 30) if self.small else (4, 3)
        return [
            _Candidate(pairs, raw, self.bias, 1.0 if narrow else 0.4, pair_passes, self.bits, weakest),
            _Candidate(msgspec.structs.replace(plain, learner="wide-deep"), dense, self.bias, 2.0, network_passes, 8),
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
    return float(np.clip(1 + step * _USUAL_FADING**2 / (_USUAL_FADING**2 + doubt), *_DURABLE_SHARES))
