"""From data and options to a trained model."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from clickleaf.cluster.executor import Cluster
from clickleaf.config.training import Config, configure
from clickleaf.data.batch import Batch, at_least
from clickleaf.data.inference import infer_schema
from clickleaf.data.log import Log
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.parsing.times import Moment
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data
from clickleaf.data.storage.ordering import in_learning_order, is_mixed
from clickleaf.features.grouping import Grouping
from clickleaf.learners import learner_named
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.importance import importance
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike, absolute
from clickleaf.training import single_pass
from clickleaf.training.checkpoints import Checkpoints, remove_checkpoints
from clickleaf.training.many_classes import fit_classes
from clickleaf.training.pipeline import fit_clicks
from clickleaf.training.precompiling import learners_compiling
from clickleaf.training.splitting import training_batches


def train(
    data: Data,
    label: str | None = None,
    *,
    config: Config | PathLike | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    cluster: Cluster = None,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> ClickModel | ClassModel:
    """Train on files or a frame. `options` are the command line's flags, and override `config`.

    A long training keeps its progress in the folder `checkpoint`, and the same call resumes from there.
    """
    configured = configure(config, label=label, **options)
    with Log(data, configured, since, until).on(cluster) as log, learners_compiling(configured):
        model = fit(log, prepare(log), checkpoint)
    remove_checkpoints(checkpoint)
    return model


def prepare(log: Log) -> Schema:
    config = log.config
    learner_named(config.learner)
    if (config.top_features or config.pagerank) and (config.recipe == "online" or config.forest):
        raise InputError("top_features and pagerank need a recipe that grows its own trees.")
    if config.top_features and log.has_pipe:
        raise InputError("--top-features reads the log twice, so it cannot come from a pipe.")
    return infer_schema(log)


def fit(log: Log, schema: Schema, checkpoint: PathLike | None = None) -> ClickModel | ClassModel:
    log = log.read_as(schema.config)
    model = _fit(log, schema, checkpoint)
    keep = schema.config.top_features
    if keep and keep < len(schema.columns) and isinstance(model, ClickModel):
        model = _fit(log, _pruned(schema, [entry.column for entry in importance(model)], keep), checkpoint)
    model.files = log.identities()
    _explain_grouping(model.grouping)
    return model


def _explain_grouping(grouping: Grouping) -> None:
    if grouping.description:
        progress.note(f"Kept together in folds and held-out rows: {grouping.description}. --group COL overrules that.")
    if name := grouping.doubtful:
        progress.note(
            f"Rows with the same {name!r} have alike labels. Its values were taken to return in new traffic, which a "
            f"log without times cannot show. If each is one visit, pass --group {name}."
        )


def _pruned(schema: Schema, ranked: list[str], keep: int) -> Schema:
    """Columns that the config crosses or ranks by name stay as well, and so do those that others are derived from."""
    config, names = schema.config, {column.name for column in schema.columns}
    named = {fold(name) for name in (*chain(*config.crosses), *(graph.column for graph in config.pagerank))}
    dropped = [name for name in [name for name in ranked if name in names][keep:] if fold(name) not in named]
    sources = {name for column in schema.columns if column.name not in dropped for name in column.sources}
    dropped = [name for name in dropped if name not in sources]
    columns = [column for column in schema.columns if column.name not in dropped]
    return msgspec.structs.replace(schema, columns=columns, unused=schema.unused | dict.fromkeys(dropped, "pruned"))


def _fit(log: Log, schema: Schema, checkpoint: PathLike | None) -> ClickModel | ClassModel:
    config, checkpoints = schema.config, Checkpoints.of(checkpoint, log, schema)
    graphs = tuple(msgspec.structs.replace(graph, edges=absolute(graph.edges)) for graph in config.pagerank)
    for_workers = msgspec.structs.replace(config, forest=config.forest and absolute(config.forest), pagerank=graphs)
    if log.executor.remote:
        model = log.executor.delegate(_learn, log, msgspec.structs.replace(schema, config=for_workers), checkpoints)
    else:
        with parallel.at_most(parallel.thread_count(config.threads)):
            model = _learn(log, schema, checkpoints)
    model.schema = msgspec.structs.replace(model.schema, config=msgspec.structs.replace(config, as_of=None))
    return model


def _learn(log: Log, schema: Schema, checkpoints: Checkpoints) -> ClickModel | ClassModel:
    config = schema.config
    read: Callable[[Log], Iterator[Batch]] = partial(training_batches, schema)
    needs_order = config.many_classes or config.time or config.position or config.value or (config.passes or 1) > 1
    cut = log.cut(schema)
    if config.recipe == "online" and not needs_order and not log.executor.remote:
        batches = at_least(4096, read(log))
        opening, long = single_pass.open_with(batches, config)
        if long and is_mixed(opening) and (grouping := single_pass.grouping_in_runs(schema, opening)):
            return single_pass.fit_single_pass(schema, opening, batches, grouping, checkpoints, log.has_pipe)
        read = partial(_read_on, opening, batches)
    with in_learning_order(log, read, config.memory_bytes // 4) as partitions:
        if config.many_classes:
            return fit_classes(schema, partitions, checkpoints)
        model = fit_clicks(schema, partitions, checkpoints)
    if cut:
        model.delays = cut.delays
        model.odd_outcomes = msgspec.structs.replace(cut.odd, bad_values=model.odd_outcomes.bad_values)
    return model


def _read_on(opening: deque[Batch], rest: Iterator[Batch], log: Log) -> Iterator[Batch]:
    return single_pass.drained(opening, rest)
