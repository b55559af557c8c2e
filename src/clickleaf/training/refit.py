"""The fourth stage: fitting what the plan says on all rows, the validation rows included."""

from functools import cache, partial

import msgspec
from msgspec.structs import replace

from clickleaf.cluster.allreduce import Allreduce
from clickleaf.cluster.executor import CollectiveRank
from clickleaf.data.storage.partitioned_log import Batches
from clickleaf.features.design import Design
from clickleaf.features.variables import coarse
from clickleaf.learners import AnyLearner
from clickleaf.learners.curve import calibrated, raised
from clickleaf.model.calibrator import Calibrator
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head, Layer, Member
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F32
from clickleaf.training import members, whole_log
from clickleaf.training.calibration.level import Scored
from clickleaf.training.calibration.stage import curve_of
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import Dataset, DatasetBuilder, head_logits
from clickleaf.training.features import Features
from clickleaf.training.passes import learn_over
from clickleaf.training.plan import HeadPlan, Plan
from clickleaf.training.sampling import SamplingPlan
from clickleaf.training.splitting import TrainingData
from clickleaf.training.treatments import count_log
from clickleaf.trees.bins import find_edges
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, TreeParameters, TreeRows
from clickleaf.trees.tree import Trees
lazy from clickleaf.cluster.collective import run_together


class _Progress(msgspec.Struct):
    steady: Head
    fresh: Head | None
    rows_learned: list[int]
    """By the last layer of each, in its passes over a log that is larger than the sample."""


def refit(plan: Plan, features: Features, checkpoints: Checkpoints) -> tuple[ClickModel, Dataset]:
    """The model, and the sample as its steady head saw it. The model takes over the features' click-rate table."""
    data, builder = features.data, features.builder(fresh=False)
    if builder.treatments:
        count_log(builder.treatments, data, builder, held_out=True)
    dataset = cache(partial(builder.dataset, data.sample))

    def fit_heads() -> _Progress:  # the fresh one first, so that only one matrix is held at a time
        fresh = network = None
        if plan.network and any(head and head.network_weight for head in (plan.steady, plan.fresh)):
            whole_log.learn_held_out_rows(features, plan.network)
            network = plan.network.snapshot()
        if plan.fresh:
            fresh = _fit_head(plan.fresh, network, features, features.builder(True).dataset(data.sample), True)
        return _Progress(_fit_head(plan.steady, network, features, dataset(), False), fresh, [0, 0])

    done = checkpoints.cached("heads", _Progress, fit_heads)
    for index, (head, head_plan) in enumerate(((done.steady, plan.steady), (done.fresh, plan.fresh))):
        if head and head.last and head_plan and head_plan.last and _needs_whole_log(head_plan, data, bool(index)):
            encode = partial(features.builder(bool(index)).examples, replace(head, last=None), head.last.encoder)
            work = head.last.learner, encode, head_plan.last.passes, data.config.threads, done.rows_learned[index]
            for rows in learn_over(data.partitions, *work):
                done.rows_learned[index] = rows
                checkpoints.keep("heads", done)
    design = builder.treatments and Design.fit(data.schema, data.sample, builder.treatments, data.folds)
    return replace(features.model, steady=done.steady, fresh=done.fresh, design=design), dataset()


def _needs_whole_log(plan: HeadPlan, data: TrainingData, fresh: bool) -> bool:
    """Whether the last layer does. A network that has seen every row leaves it little, but for the latest changes."""
    return not data.sampling.keeps_all and (fresh or not plan.network_weight)


def _fit_head(
    plan: HeadPlan, network: Layer[AnyLearner] | None, features: Features, dataset: Dataset, fresh: bool
) -> Head:
    data, threads = features.data, features.data.config.threads
    forest = _grow(*plan.final_trees, features, dataset, fresh) if plan.final_trees else plan.trial.forest
    with progress.task("Fitting the blend"):
        fitted = data.partitions.executor.at_once(members.fit, plan.members, threads, dataset, features.bias)
    fitted += [Member(network, plan.network_weight)] if network and plan.network_weight else []
    head = replace(
        plan.trial, forest=forest, forest_weight=plan.trial.forest_weight * plan.forest_weight, members=fitted
    )
    if fresh:  # its learner keeps the level from here on, so it must start from the base that it will have
        curve = curve_of(plan, logits := head_logits(head, dataset, data.sample, threads), data)
        shift = Scored(calibrated(curve, logits, data.sample.offset), data.sample).next_shift()
        head.calibrator = Calibrator(raised(curve, shift))
    if plan.last:
        passes = 0 if _needs_whole_log(plan, data, fresh) else plan.last.passes
        head.last = features.last_layer(fresh).fit(head, dataset, replace(plan.last, passes=passes))
    return head


def _grow(parameters: TreeParameters, count: int, features: Features, dataset: Dataset, fresh: bool) -> Forest:
    data, flags = features.data, coarse(features.model.matrix_variables(fresh))
    config, executor = data.config, data.partitions.executor
    rows, threads = dataset.tree_rows(features.bias), parallel.thread_count(config.threads)
    if not data.tree_sampling:
        return Grower(rows, config.seed, threads, flags).grow(parameters, count)
    builder = executor.share(features.builder(fresh))
    shares = [
        [part.submit(executor, _tree_rows, builder, data.tree_sampling, features.bias) for part in share]
        for share in data.partitions.shares(executor.workers).values()
    ]
    edges = find_edges(rows.matrix, flags, threads)
    return Forest(run_together(executor, partial(_grow_together, parameters, count, config.seed, edges), shares))


def _grow_together(
    parameters: TreeParameters, count: int, seed: int, edges: list[F32], rank: CollectiveRank, parts: list[TreeRows]
) -> Trees:
    rows = TreeRows.concatenate(parts)
    parts.clear()
    return Grower(rows, seed, rank.threads, edges=edges, summed=Allreduce(rank)).grow(parameters, count).trees


def _tree_rows(batches: Batches, builder: DatasetBuilder, sampling: SamplingPlan, bias: float) -> TreeRows:
    return builder.dataset(sampling.draw(builder.config, batches)).tree_rows(bias)
