"""The commands that apply a model to a log."""

from dataclasses import asdict
from typing import Annotated, Any

import typer
from msgspec.structs import astuple

import clickleaf
from clickleaf.cli.options import LABELLED, READING, Cluster, Columns, Data, Json, ModelFile, flags, take_out, taking
from clickleaf.cli.printing import print_comparison, print_json, print_scores, print_table
from clickleaf.config.options import split_names
from clickleaf.config.tools import Evaluating, OffPolicy
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import check_output
lazy from clickleaf.data.writers import write_tables
lazy from clickleaf.model.predicting import prediction_tables
lazy from clickleaf.training import transforming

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
    loaded = clickleaf.load(model)
    log = loaded.open(data, **options)
    if out:
        check_output(out, [*log.files, str(model)])
    with log.on(cluster) as log:
        tables = prediction_tables(loaded, log, split_names(",".join(columns or ())), top, uncertainty)
        write_tables(progress.counting(tables, "Predicting") if out else tables, out)


@taking(flags(Evaluating) | READING | LABELLED)
def evaluate(
    model: ModelFile,
    data: Data,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another model to compare with; replayed too.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Also score its segments. A,B crosses two. May be repeated.")
    ] = None,
    cluster: Cluster = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a model on a labelled log: log loss, NE, calibration and AUC."""
    chosen, other = take_out(Evaluating, options), clickleaf.load(against) if against else None
    result = clickleaf.evaluate(
        clickleaf.load(model), data, by=by, against=other, cluster=cluster, **asdict(chosen), **options
    )
    if json:
        print_json(result)
    else:
        print_comparison("model", result, result.baseline)
        if by:
            print()
            print_scores(result.groups, by[0] if len(by) == 1 else "segment")
        if result.gate:
            print(result.gate.reason)
    if result.gate and not result.gate.passed:
        raise typer.Exit(3)


@taking(READING | LABELLED)
def drift(
    model: ModelFile,
    data: Data,
    at: Annotated[str, typer.Option(metavar="TIME", help="Rows before this are compared with the rest.")],
    where: Annotated[
        list[str] | None, typer.Option(metavar="COL=VALUE", help="Only such rows. May be repeated.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Say which columns changed at some time, and what that did to p and to calibration."""
    if any("=" not in condition for condition in where or ()):
        raise InputError("Write --where as COL=VALUE.")
    conditions = dict(condition.split("=", 1) for condition in where or ())
    found = clickleaf.drift(clickleaf.load(model), data, at, where=conditions, **options)
    if json:
        return print_json(found)
    sides = (("before", found.before), ("after", found.after))
    print_table(("", "rows", "mean_p", "click_rate", "calibration"), ((name, *astuple(side)) for name, side in sides))
    print(f"\n{found.summary}")
    return print_table(
        ("column", "rows moved", "change in p", "in calibration", "how"),
        (
            (c.name, f"{c.moved:.0%}", f"{c.p_change:+.1%}", f"{c.calibration_change:+.1%}", c.how)
            for c in found.columns
        ),
    )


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
