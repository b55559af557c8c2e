"""The commands that apply a model to a log."""

from typing import Annotated, Any

import typer

from clickleaf.cli.options import PRESAMPLED, READING, Cluster, Columns, Data, Json, ModelFile, names, taking
from clickleaf.cli.printing import print_comparison, print_json, print_scores
from clickleaf.files import check_output

_OUT_HELP = "A .csv, .tsv, .parquet or .jsonl file."


@taking(READING)
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[str | None, typer.Option(metavar="FILE", help=f"{_OUT_HELP} Default: CSV on stdout.")] = None,
    columns: Columns = "",
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Add p_std, for --learner bopr.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="With many classes, list this many.")] = None,
    cluster: Cluster = None,
    **options: Any,
) -> None:
    """Write each row's click probability, as column p, in input order."""
    from clickleaf import progress
    from clickleaf.data.writers import write_tables
    from clickleaf.model.loading import load
    from clickleaf.model.predicting import prediction_tables

    loaded = load(model)
    log = loaded.open(data, **options)
    if out:
        check_output(out, [*log.files, str(model)])
    with log.on(cluster) as log:
        tables = prediction_tables(loaded, log, names(columns), top, uncertainty)
        write_tables(progress.counting(tables, "Predicting") if out else tables, out)


@taking({"Reading": [*READING["Reading"], PRESAMPLED]})
def evaluate(
    model: ModelFile,
    data: Data,
    replay: Annotated[
        bool, typer.Option("--replay", help="Predict each row, and learn it after the label delay.")
    ] = False,
    label_delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="For --replay. Default: the model's.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COL", help="Also score each value of this column.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="COL", help="Another model's predictions to compare with.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another model to compare with; replayed too.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write charts, as one page.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="With many classes, the k of top-k accuracy.")] = 5,
    cluster: Cluster = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a model on a labelled log: log loss, NE, calibration and AUC."""
    from clickleaf.evaluation import scores
    from clickleaf.model.loading import load

    given = {name: value for name, value in options.items() if value is not None}
    given |= {"against": against and load(against), "html": html, "cluster": cluster}
    result = scores.evaluate(
        load(model), data, replay=replay, label_delay=label_delay, by=by, baseline=baseline, top=top, **given
    )
    if json:
        return print_json(result)
    print_comparison("model", result, result.baseline)
    if by:
        print()
        print_scores(result.groups, by)
    return None


@taking(READING)
def transform(
    model: ModelFile,
    data: Data,
    out: Annotated[str, typer.Option(metavar="FILE", help=_OUT_HELP)],
    columns: Columns = "",
    prune: Annotated[bool, typer.Option(help="Leave out variables that look like noise.")] = True,
    **options: Any,
) -> None:
    """Write treated features and leaves, for other tools."""
    from clickleaf import progress
    from clickleaf.data.writers import write_tables
    from clickleaf.model import transforming
    from clickleaf.model.loading import load

    loaded = load(model)
    log = loaded.open(data, **options)
    check_output(out, [*log.files, str(model)])
    write_tables(progress.counting(transforming.transform(loaded, log, names(columns), prune), "Transforming"), out)


@taking(READING)
def off_policy(
    model: ModelFile,
    data: Data,
    item: Annotated[str, typer.Option(metavar="COL", help="The item that was shown.")] = "item_id",
    propensity: Annotated[str, typer.Option(metavar="COL", help="The chance that it had of its slot.")] = "propensity",
    json: Json = False,
    **options: Any,
) -> None:
    """Estimate the click rate that the model's own choices would have had."""
    from clickleaf.evaluation.off_policy import policy_value
    from clickleaf.model.loading import load

    value = policy_value(load(model), data, item, propensity, **options)
    if json:
        return print_json(value)
    rate = value.click_rate
    print(f"The model would have made the logged choice in {value.matched:,} of {value.rows:,} rows.")
    print(f"Its click rate: {rate.estimate:.3%} (95%: {rate.low:.3%} to {rate.high:.3%}).")
    return print(f"The log's own: {value.logged_click_rate:.3%}.")
