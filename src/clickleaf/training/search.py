"""The third stage: fitting on the training rows, and choosing by the validation rows."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from clickleaf.features.offsets import volatility
from clickleaf.features.variables import Variable
from clickleaf.learners import AnyLearner, learner_named
from clickleaf.model.head import Head, Layer, Member
from clickleaf.model.importance import gain_by_column
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.training import members, tree_search, whole_log
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import Dataset
from clickleaf.training.features import Features
from clickleaf.training.imported_forest import imported_head
from clickleaf.training.plan import HeadPlan, Plan
from clickleaf.training.recipes import recipe_for
from clickleaf.training.sampling import SMALL_ROWS
from clickleaf.training.splitting import TrainingData, split
from clickleaf.training.treatments import named_crosses
from clickleaf.training.validation import can_validate

_SMALL_VALUES = 20_000_000
_LEAST_JITTER = 0.016


def search(features: Features, checkpoints: Checkpoints) -> Plan:
    data = features.data
    streamed = recipe_for(data.config).members and not data.sampling.keeps_all and can_validate(data.validation)
    network = whole_log.learn_training_rows(features, checkpoints) if streamed else None
    steady = _search_head(features, network, fresh=False)
    if not features.model.history:
        return Plan(steady, None, network)
    sample, threads = data.sample, data.config.threads
    trial_logits = np.concatenate([*features.builder(fresh=False).dataset(sample).map(steady.trial.logits, threads)])
    jitter = max(volatility(sample, trial_logits) / 2, _LEAST_JITTER)
    return Plan(steady, _search_head(features, network, fresh=True, jitter=jitter), network)


def _search_head(
    features: Features, network: Layer[AnyLearner] | None, fresh: bool, jitter: float = np.inf
) -> HeadPlan:
    data, builder = features.data, features.builder(fresh)
    config, recipe = data.config, recipe_for(data.config)
    train_rows, validation_rows = split(data.sample, data.folds)
    train, validation = builder.dataset(train_rows), builder.dataset(validation_rows, out_of_fold=False)
    plan, blended = HeadPlan(Head(features.bias)), np.zeros(len(validation_rows))
    if config.forest:
        imported = imported_head(data.schema, config.forest)
        plan = HeadPlan(imported if recipe.from_base else replace(imported, forest_weight=0.0))
    elif recipe.trees:
        variables, splits = features.model.matrix_variables(fresh), builder.cross_validation(train_rows)
        plan, blended = _search_base(features, network, variables, train, validation, splits)
    head = plan.trial  # its forest stands in for the members, which are only fitted later
    if network and plan.network_weight:
        head = replace(head, forest_weight=1 - plan.network_weight, members=[Member(network, plan.network_weight)])
    if recipe.learner:
        passes = config.passes or (learner_named(config.learner).most_passes if data.sampling.keeps_all else 1)
        trial = features.last_layer(fresh).search(head, train, validation, passes, blended, jitter)
        plan, logits = replace(plan, last=trial.plan), trial.outputs
    else:
        logits = head.logits(*validation) + blended
    return replace(plan, validation_logits=logits - (validation.batch.offset - validation_rows.offset))


def _search_base(
    features: Features,
    network: Layer[AnyLearner] | None,
    variables: list[Variable],
    train: Dataset,
    validation: Dataset,
    splits: Iterable[tuple[Dataset, Dataset]],
) -> tuple[HeadPlan, F64]:
    """The trees and their blend. With what the members add to the validation logits, in the trial forest's place."""
    data, bias = features.data, features.bias
    config, recipe, small = data.config, recipe_for(data.config), _is_small(data, variables)
    parameters, forest = tree_search.search(config, splits, train, validation, bias, variables, small)
    assert validation.matrix is not None
    of_forest, tried = forest.route(validation.matrix, 0)[0], []
    if recipe.members and can_validate(validation.batch):
        crosses, gains = named_crosses(data.schema) + features.found_crosses, gain_by_column(variables, forest)
        candidates = members.candidates(data, train, crosses, gains, small)
        with progress.task("Trying other learners beside the trees"):
            tried = data.partitions.executor.at_once(
                members.search, candidates, config.threads, train, validation, bias
            )
    terms = [of_forest, *(term for _, term in tried), *([Member(network, 1).term(*validation)] if network else [])]
    weights = members.blend_weights(validation.batch, bias, np.array(terms)).tolist()
    weighted = [(replace(member, weight=w), term) for (member, term), w in zip(tried, weights[1:], strict=False) if w]
    regrown = len(forest) and (small or data.tree_sampling)
    plan = HeadPlan(
        Head(bias, forest) if recipe.from_base else Head(0.0, forest, 0.0),
        tree_search.final_growth(config, parameters, forest) if regrown else None,
        weights[0],
        tuple(member for member, _ in weighted),
        weights[-1] if network else 0.0,
    )
    return plan, sum((member.weight * (term - of_forest) for member, term in weighted), np.zeros(len(of_forest)))


def _is_small(data: TrainingData, variables: list[Variable]) -> bool:
    """A large log gains too little from trying every choice at length, and from growing the trees again."""
    rows = len(data.sample)
    return data.sampling.keeps_all and rows <= SMALL_ROWS and rows * len(variables) <= _SMALL_VALUES
