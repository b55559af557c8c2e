"""He et al.'s questions, asked of the user's own log."""

from collections.abc import Callable
from typing import Any

from clickleaf.cluster.executor import Cluster
from clickleaf.config.training import Config, configure
from clickleaf.data.log import Log
from clickleaf.data.parsing.times import Moment
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data
from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.studies import data_studies, feature_studies, model_studies
from clickleaf.evaluation.studies.context import CannotRunError, StudyContext
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError, suggest
from clickleaf.runtime.files import PathLike, check_output
from clickleaf.training.train import prepare
lazy from clickleaf.evaluation.charts import write_page

STUDIES: dict[str, Callable[[StudyContext], Finding]] = {
    "hybrid": model_studies.hybrid,
    "freshness": data_studies.freshness,
    "schedules": model_studies.schedules,
    "learners": model_studies.learners,
    "trees": model_studies.trees,
    "importance": feature_studies.importance,
    "feature-groups": feature_studies.feature_groups,
    "sampling": data_studies.sampling,
}


def _log(
    data: Data,
    config: Config | PathLike | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    **options: Any,
) -> Log:
    return Log(data, configure(config, **options), since, until)


def _run_one(name: str, log: Log, schema: Schema) -> Finding:
    return STUDIES[name](StudyContext(log, schema))


def _run_all(log: Log, schema: Schema) -> tuple[list[Finding], str]:
    """The findings, and a few words on how they were come by."""
    context, findings = StudyContext(log, schema), list[Finding]()
    for name, run in STUDIES.items():
        progress.note(f"Study {len(findings) + 1} of {len(STUDIES)}: {name}")
        try:
            findings.append(run(context))
        except CannotRunError as error:
            findings.append(Finding(name, f"The {name} study did not run", [], str(error)))
    return findings, (
        f"Models learn from {len(context.train):,} rows and are scored on the "
        f"{'latest' if context.config.time else 'last'} {len(context.test):,}. NE is log loss over that of a constant "
        "guess, so lower is better. A change is that of NE against the table's "
        "reference on the same rows, with its 95% interval."
    )


def study(name: str, data: Data, cluster: Cluster = None, **options: Any) -> Finding:
    """Run one study, with `train`'s options. For `window`, the data is a pair: impressions and clicks."""
    if name == "window":
        if not isinstance(data, list | tuple) or len(data) != 2:
            raise InputError("The window study takes two logs: impressions, then clicks.")
        return data_studies.window(data[0], data[1], options.get("time"), cluster)
    if name not in STUDIES:
        raise InputError(f"Unknown study {name!r}. {suggest(name, [*STUDIES, 'window'])}")
    with _log(data, **options).on(cluster) as log:
        return log.executor.delegate(_run_one, name, log, prepare(log))


def report(
    data: Data, out: PathLike, events: tuple[Data, Data] | None = None, cluster: Cluster = None, **options: Any
) -> tuple[list[Finding], Config]:
    """Run every study that applies, and write one HTML file. Returns the findings and the config that follows."""
    check_output(out)
    with _log(data, **options).on(cluster) as log:
        check_output(out, log.files)
        schema = prepare(log)
        findings, introduction = log.executor.delegate(_run_all, log, schema)
    if events:
        findings.append(data_studies.window(*events, schema.config.time, cluster))
    settings = {name: value for finding in findings for name, value in finding.recommended.items()}
    if settings.get("recipe") == "online":
        settings.pop("top_features", None)
    if not schema.config.time:
        settings.pop("label_delay", None)
    config = configure(schema.config, **settings)
    sections = (finding._repr_html_() for finding in findings)
    write_page(out, f"Studies of {log.name.rpartition('/')[2]}", introduction, sections, config.to_toml())
    return findings, config
