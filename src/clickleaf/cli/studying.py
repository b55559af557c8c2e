"""The commands that ask why: studies, the report and explanations."""

from typing import Annotated, Any

import typer

import clickleaf
from clickleaf.cli.options import READING, TRAINING, Cluster, Data, Json, ModelFile, flags, take_out, taking
from clickleaf.cli.printing import print_json, print_table
from clickleaf.config.tools import Explaining
from clickleaf.runtime.errors import InputError

_NAMES = "hybrid, freshness, schedules, learners, trees, importance, feature-groups, sampling or window."


@taking(TRAINING)
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAMES)],
    data: Data,
    cluster: Cluster = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Ask one of the paper's questions of a log. `window` takes impressions and clicks."""
    finding = clickleaf.study(name, data, cluster, **options)
    if json:
        return print_json(finding)
    print(finding.question, end="\n\n")
    print_table(finding.header, finding.table())
    return print(f"\n{finding.conclusion}")


@taking(TRAINING)
def report(
    data: Data,
    out: Annotated[str, typer.Option(metavar="FILE.html", help="One file, which works offline.")],
    impressions: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --clicks, adds the window study.")
    ] = None,
    clicks: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    cluster: Cluster = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Run every study that applies. Prints the config that follows from them."""
    if bool(impressions) != bool(clicks):
        raise InputError("Give both --impressions and --clicks.")
    findings, config = clickleaf.report(data, out, (impressions, clicks) if impressions else None, cluster, **options)
    return print_json({"studies": findings, "config": config}) if json else print(config.to_toml(), end="")


@taking(flags(Explaining) | READING)
def explain(model: ModelFile, data: Data, json: Json = False, **options: Any) -> None:
    """Show what each column adds to a row's logit, and the tree rules that fired."""
    found = clickleaf.explain(clickleaf.load(model), data, take_out(Explaining, options).rows, **options)
    if json:
        return print_json({"rows": found})
    for number, row in enumerate(found, 1):
        print(f"Row {number}: p = {row.p:.4f}")
        parts = [(part.column, "" if part.value is None else str(part.value), part.logit) for part in row.contributions]
        print_table(
            ("column", "value", "logit"),
            [("(a typical row)", "", row.typical_logit), *parts, ("(the sum)", "", row.logit)],
        )
        print_table(None, ((f"tree {rule.tree}", rule.logit, "; ".join(rule.conditions)) for rule in row.rules))
        print()
    return None
