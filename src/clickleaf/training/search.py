"""The third stage: fitting on the training rows, and choosing by the validation rows."""

import numpy as np
from msgspec.structs import replace

from clickleaf.features.offsets import volatility
from clickleaf.features.variables import Variable
from clickleaf.learners import learner_named
from clickleaf.model.head import Head
from clickleaf.model.importance import gain_by_column
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.training import members, tree_search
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


def search(features: Features) -> Plan:
    steady = _search_head(features, fresh=False)
    if not features.model.history:
        return Plan(steady, None)
    sample, threads = features.data.sample, features.data.config.threads
    trial_logits = np.concatenate([*features.builder(fresh=False).dataset(sample).map(steady.trial.logits, threads)])
    jitter = max(volatility(sample, trial_logits) / 2, _LEAST_JITTER)
    return Plan(steady, _search_head(features, fresh=True, jitter=jitter))


def _search_head(features: Features, fresh: bool, jitter: float = np.inf) -> HeadPlan:
    data, builder = features.data, features.builder(fresh)
    config, recipe = data.config, recipe_for(data.config)
    train_rows, validation_rows = split(data.sample, data.folds)
    train, validation = builder.dataset(train_rows), builder.dataset(validation_rows, out_of_fold=False)
    plan, blended = HeadPlan(Head(features.bias)), np.zeros(len(validation_rows))
    if config.forest:
        imported = imported_head(data.schema, config.forest)
        plan = HeadPlan(imported if recipe.from_base else replace(imported, forest_weight=0.0))
    elif recipe.trees:
        plan, blended = _search_base(features, features.model.matrix_variables(fresh), train, validation)
    if recipe.learner:
        passes = config.passes or (learner_named(config.learner).most_passes if data.sampling.keeps_all else 1)
        trial = features.last_layer(fresh).search(plan.trial, train, validation, passes, blended, jitter)
        plan, logits = replace(plan, last=trial.plan), trial.outputs
    else:
        logits = plan.trial.logits(*validation) + blended
    return replace(plan, validation_logits=logits - (validation.batch.offset - validation_rows.offset))


def _search_base(
    features: Features, variables: list[Variable], train: Dataset, validation: Dataset
) -> tuple[HeadPlan, F64]:
    """The trees and their blend. With what blending adds to the trial forest's validation logits."""
    data, bias = features.data, features.bias
    config, recipe, small = data.config, recipe_for(data.config), _is_small(data, variables)
    parameters, forest = tree_search.search(config, data.folds, train, validation, bias, variables, small)
    assert validation.matrix is not None
    terms, weights, tried = [forest.route(validation.matrix, 0)[0]], np.ones(1), []
    if recipe.members and can_validate(validation.batch):
        crosses, gains = named_crosses(data.schema) + features.found_crosses, gain_by_column(variables, forest)
        candidates = members.candidates(data, train, crosses, gains, small)
        with progress.task("Trying other learners beside the trees"):
            tried = data.partitions.executor.at_once(
                members.search, candidates, config.threads, train, validation, bias
            )
        terms += [term for _, term in tried]
        weights = members.blend_weights(validation.batch, bias, np.array(terms))
    regrown = len(forest) and (small or data.tree_sampling)
    plan = HeadPlan(
        Head(bias, forest) if recipe.from_base else Head(0.0, forest, 0.0),
        tree_search.final_growth(config, parameters, forest) if regrown else None,
        float(weights[0]),
        tuple(replace(member, weight=w) for (member, _), w in zip(tried, weights[1:].tolist(), strict=True) if w),
    )
    return plan, (weights @ terms - terms[0]) * recipe.from_base


def _is_small(data: TrainingData, variables: list[Variable]) -> bool:
    """A large log gains too little from trying every choice at length, and from growing the trees again."""
    rows = len(data.sample)
    return data.sampling.keeps_all and rows <= SMALL_ROWS and rows * len(variables) <= _SMALL_VALUES
