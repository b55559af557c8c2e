"""The commands that apply a model to a log."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import clickleaf
from clickleaf.cli.options import PRESAMPLED, READING, Cluster, Columns, Data, Json, ModelFile, flags, take_out, taking
from clickleaf.cli.printing import print_comparison, print_json, print_scores
from clickleaf.config.options import split_names
from clickleaf.config.tools import Evaluating, OffPolicy
from clickleaf.runtime import progress
from clickleaf.runtime.files import check_output

_OUT_HELP = "A .csv, .tsv, .parquet or .jsonl file."


@taking(READING)
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[str | None, typer.Option(metavar="FILE", help=f"{_OUT_HELP} Default: CSV on stdout.")] = None,
    columns: Columns = None,
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Add p_std, for --learner bopr.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="With many classes, list this many.")] = None,
    cluster: Cluster = None,
    **options: Any,
) -> None:
    """Write each row's click probability, as column p, in input order."""
    from clickleaf.data.writers import write_tables
    from clickleaf.model.predicting import prediction_tables

    loaded = clickleaf.load(model)
    log = loaded.open(data, **options)
    if out:
        check_output(out, [*log.files, str(model)])
    with log.on(cluster) as log:
        tables = prediction_tables(loaded, log, split_names(",".join(columns or ())), top, uncertainty)
        write_tables(progress.counting(tables, "Predicting") if out else tables, out)


@taking(flags(Evaluating) | READING | PRESAMPLED)
def evaluate(
    model: ModelFile,
    data: Data,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another model to compare with; replayed too.")
    ] = None,
    cluster: Cluster = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a model on a labelled log: log loss, NE, calibration and AUC."""
    chosen, other = take_out(Evaluating, options), clickleaf.load(against) if against else None
    result = clickleaf.evaluate(
        clickleaf.load(model), data, against=other, cluster=cluster, **asdict(chosen), **options
    )
    if json:
        return print_json(result)
    print_comparison("model", result, result.baseline)
    if chosen.by:
        print()
        print_scores(result.groups, chosen.by)
    return None


@taking(READING)
def transform(
    model: ModelFile,
    data: Data,
    out: Annotated[str, typer.Option(metavar="FILE", help=_OUT_HELP)],
    columns: Columns = None,
    prune: Annotated[bool, typer.Option(help="Leave out variables that look like noise.")] = True,
    **options: Any,
) -> None:
    """Write treated features and leaves, for other tools."""
    from clickleaf.data.writers import write_tables
    from clickleaf.training import transforming

    loaded = clickleaf.load(model)
    log = loaded.open(data, **options)
    check_output(out, [*log.files, str(model)])
    write_tables(
        progress.counting(
            transforming.transform(loaded, log, split_names(",".join(columns or ())), prune), "Transforming"
        ),
        out,
    )


@taking(flags(OffPolicy) | READING)
def off_policy(model: ModelFile, data: Data, json: Json = False, **options: Any) -> None:
    """Estimate the click rate that the model's own choices would have had."""
    value = clickleaf.policy_value(clickleaf.load(model), data, **options)
    if json:
        return print_json(value)
    rate = value.click_rate
    print(f"The model would have made the logged choice in {value.matched:,} of {value.rows:,} rows.")
    print(f"Its click rate: {rate.estimate:.3%} (95%: {rate.low:.3%} to {rate.high:.3%}).")
    return print(f"The log's own: {value.logged_click_rate:.3%}.")
