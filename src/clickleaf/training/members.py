"""The learners that are blended with the trees: which they are, their rates and passes, and their weights."""

from collections.abc import Iterable
from functools import partial
from itertools import product

import numpy as np
from msgspec.structs import replace

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.features.inputs import Inputs
from clickleaf.features.rates import Cross
from clickleaf.features.scaling import Scaler
from clickleaf.learners.base import Examples, Learner
from clickleaf.model.head import Encoder, Layer, Member
from clickleaf.runtime.arrays import F32, F64, Array
from clickleaf.training import rate_search
from clickleaf.training.dataset import Dataset
from clickleaf.training.plan import LearnerPlan, MemberPlan
from clickleaf.training.rate_search import Trial, losses_of
from clickleaf.training.splitting import TrainingData

_SEARCHED_INPUTS = 750_000
_MOST_FFM_FIELDS, _MOST_FFM_SET_MEMBERS = 16, 30  # its cost grows with their square
_BLEND_PRIOR = 10.0  # nats for a weight of 1 away from an even blend, which small logs should stay near


def candidates(
    data: TrainingData, train: Dataset, crosses: list[Cross], gains: dict[str, float], small: bool
) -> list[MemberPlan]:
    """A model over raw values, and a network over the trees' own variables, each with the most passes to try.

    A log that is larger than its sample has a network of its own. Once the sample lacks clicks too, that is enough.
    """
    if data.sampling.rows < 1:
        return []
    schema, plain = data.schema, Config(seed=data.config.seed)
    assert train.matrix is not None
    by_gain = sorted(range(len(schema.columns)), key=lambda place: -gains.get(schema.columns[place].name, 0))
    weakest = tuple(1 + place for place in by_gain[_MOST_FFM_FIELDS:])
    narrow = len(train.batch.bags.keys) / len(train.batch) <= _MOST_FFM_SET_MEMBERS
    raw = Encoder(Inputs.plan(schema, train.batch, crosses, 0))
    pairs = replace(plain, learner="ffm" if narrow else "logistic")
    found = [MemberPlan(pairs, raw, LearnerPlan(1.0 if narrow else 0.4, 6 if small else 4), data.bits, weakest)]
    if data.sampling.keeps_all:
        dense = Encoder(Inputs.plan(schema, train.batch, [], 0, raw=False), Scaler.fit(train.matrix))
        found.append(MemberPlan(replace(plain, learner="dcn"), dense, LearnerPlan(0.4, 30 if small else 3), 8))
    return found


def search(member: MemberPlan, train: Dataset, validation: Dataset, bias: float) -> tuple[MemberPlan, F64]:
    """The member with its rate and passes chosen, and its term of the validation logits."""
    examples, queries, start = _shuffled(member, train, bias), _encode(member, bias, *validation), member.learner

    def attempt(scale: float) -> Trial:
        learner = _create(member, queries, start.scale * scale)

        def validate() -> tuple[F64, F64]:
            logits = learner.logits(queries)
            return losses_of(logits, queries), logits - queries.base

        return rate_search.with_early_stopping(learner, examples, validate, start.passes)

    cheap = len(train.batch) < len(queries.hashes) * len(train.batch) / queries.rows // 2 < _SEARCHED_INPUTS
    trial = rate_search.search_rate(attempt, 0, 3 if cheap else 0)
    return replace(member, learner=LearnerPlan(start.scale * trial.scale, trial.passes)), trial.outputs


def fit(member: MemberPlan, dataset: Dataset, bias: float) -> Member:
    learner = _create(member, _encode(member, bias, *dataset.some(100)), member.learner.scale)
    rate_search.learn_passes(learner, _shuffled(member, dataset, bias), member.learner.passes)
    return Member(Layer(member.encoder, learner.snapshot()), member.weight)  # type: ignore[arg-type]


def _encode(member: MemberPlan, bias: float, batch: Batch, matrix: F32 | None) -> Examples:
    return member.encoder(batch, matrix, None, bias + batch.offset)


def _shuffled(member: MemberPlan, dataset: Dataset, bias: float) -> Iterable[Examples]:
    order = np.argsort(uniform(dataset.batch.serial, "members", member.config.seed))
    return dataset.map(partial(_encode, member, bias), 1, order)


def _create(member: MemberPlan, sample: Examples, scale: float) -> Learner:
    spec = rate_search.learner_spec(member.config, member.encoder, sample, member.bits, False, member.unpaired)
    return rate_search.create(spec, scale)


def blend_weights(validation: Batch, bias: float, terms: Array) -> F64:
    """Weights in tenths that sum to 1, with at least a tenth for the forest, which comes first."""
    if len(terms) == 1:
        return np.ones(1)
    even, base = np.array([0.5, *[0.5 / (len(terms) - 1)] * (len(terms) - 1)]), bias + validation.offset
    options = [
        np.array([10 - sum(rest), *rest]) / 10 for rest in product(range(10), repeat=len(terms) - 1) if sum(rest) < 10
    ]
    costs = [losses_of(base + w @ terms, validation).sum() + _BLEND_PRIOR * np.square(w - even).sum() for w in options]
    return np.asarray(options[int(np.argmin(costs))])
