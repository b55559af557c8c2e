"""Training a click model. Every choice is made on held-out rows, which are scored and then learned too."""

from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.model.click_model import ClickModel
from clickleaf.training.calibration.level import Scored
from clickleaf.training.calibration.stage import calibrate
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.features import fit_features
from clickleaf.training.leakage import refuse_joint_leak, refuse_leaks
from clickleaf.training.plan import Plan
from clickleaf.training.refit import refit
from clickleaf.training.search import search
from clickleaf.training.splitting import split_and_sample
from clickleaf.training.values import fit_values


def fit_clicks(
    schema: Schema, partitions: PartitionedLog, checkpoints: Checkpoints, live: ClickModel | None = None
) -> ClickModel:
    """`live` is a stream's model, whose trees are to be regrown on rows that it has already read."""
    data = split_and_sample(schema, partitions)
    if not live:
        refuse_leaks(data.schema, data.sample)
    values, bad_values = fit_values(data) if schema.config.value and not live else (None, 0)
    features = fit_features(data, checkpoints, live)
    features.model.values, features.model.odd_outcomes.bad_values = values, bad_values
    plan = checkpoints.cached("plan", Plan, lambda: search(features, checkpoints))
    if not live:
        held_out = Scored(plan.steady.validation_logits, data.validation)
        refuse_joint_leak(data.schema, [data.sample], data.folds.grouping, held_out)
    model, dataset = refit(plan, features, checkpoints)
    return calibrate(model, plan, dataset, features.data)
