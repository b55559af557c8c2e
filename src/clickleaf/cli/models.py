"""The commands that make, change and describe models."""

import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

import clickleaf
from clickleaf.cli.options import LABELLED, READING, TRAINING, Cluster, Data, Json, ModelFile, taking
from clickleaf.cli.printing import print_columns, print_comparison, print_json, print_scores, print_table
from clickleaf.config.training import configure
from clickleaf.runtime.errors import InputError, without_secrets
from clickleaf.runtime.files import check_output
from clickleaf.runtime.stores import is_url
lazy from clickleaf.data.log import Log
lazy from clickleaf.data.readers.paths import expand, name_of
lazy from clickleaf.data.survey import survey
lazy from clickleaf.model.description import describe, describe_columns
lazy from clickleaf.model.loading import load_versioned
lazy from clickleaf.training.checkpoints import remove_checkpoints
lazy from clickleaf.training.precompiling import learners_compiling
lazy from clickleaf.training.train import fit, prepare


def open_log(data: list[str], options: dict[str, Any]) -> Any:
    since, until = options.pop("since", None), options.pop("until", None)
    return Log(data, configure(options.pop("config", None), **options), since, until)


@taking(TRAINING)
def train(
    data: Data,
    out: Annotated[str | None, typer.Option(metavar="MODEL", help="Where to save the model.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show how the log is read, and stop.")] = False,
    cluster: Cluster = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a long run keeps its progress. Default: MODEL.checkpoint.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Train a model on an impression log."""
    if out is None and not dry_run:
        raise InputError("Say where to save the model, with --out.")
    log = open_log(data, options)
    if out:
        check_output(out, log.files)
    if dry_run or out is None:
        schema = prepare(log)
        return _dry_run(log, schema, describe_columns(schema), json)
    with log.on(cluster) as log, learners_compiling(log.config):
        schema = prepare(log)
        print_columns(describe_columns(schema), sys.stderr if json else sys.stdout)
        model = fit(log, schema, folder := checkpoint or f"{name_of(out) if is_url(out) else out}.checkpoint")
    model.save(out)
    remove_checkpoints(folder)
    if json:
        validation = {
            "held_out": model.held_out,
            "baseline": model.held_out_baseline,
            "kept_together": model.grouping.description,
            "odd_outcomes": getattr(model, "odd_outcomes", None),
        }
        print_json(
            {"model": without_secrets(out), "rows": model.rows, "columns": describe_columns(model.schema)} | validation
        )
        return None
    print(f"\nLearned from {model.rows:,} rows, and saved {without_secrets(out)}.")
    if model.held_out:
        print_comparison("held out", model.held_out, model.held_out_baseline)
    return None


def _dry_run(log: Any, schema: Any, columns: dict[str, str], json: bool) -> None:
    found = survey(log, schema)
    if json:
        return print_json({"columns": columns} | msgspec.structs.asdict(found))
    print_table(
        ("column", "taken for", "missing"), ((name, role, found.missing.get(name)) for name, role in columns.items())
    )
    print()
    days = [(day, counts.rows, counts.click_rate) for day, counts in found.days.items()]
    return print_table(("day", "rows", "click rate"), [*days, ("all", found.rows, found.click_rate)])


@taking(READING | LABELLED)
def update(
    model: ModelFile,
    data: Data,
    out: Annotated[str, typer.Option(metavar="MODEL", help="Where to save the result. It may be MODEL itself.")],
    json: Json = False,
    **options: Any,
) -> None:
    """Learn from more rows, without growing the trees again."""
    check_output(out, expand(data))
    loaded = clickleaf.load(model)
    before = loaded.rows
    loaded.update(data, **options).save(out)
    if json:
        print_json({"model": without_secrets(out), "rows": loaded.rows - before, "total_rows": loaded.rows})
    else:
        print(f"Learned from {loaded.rows - before:,} more rows, and saved {without_secrets(out)}.")


def snapshot(model: ModelFile, out: Annotated[str, typer.Option(metavar="MODEL", help="Where to save it.")]) -> None:
    """Save a smaller copy of a model, which scores the same and cannot learn."""
    check_output(out, [str(model)])
    clickleaf.load(model).snapshot().save(out)


def inspect(
    model: ModelFile,
    config: Annotated[bool, typer.Option("--config", help="Print its config, as TOML for train --config.")] = False,
    variables: Annotated[
        bool, typer.Option("--variables", help="List the derived variables and their scores.")
    ] = False,
    json: Json = False,
) -> None:
    """Describe a model: its columns, its parts, and which columns matter."""
    loaded, version = load_versioned(model)
    if config and not json:
        return print(loaded.config.to_toml(), end="")
    found: dict[str, Any] = {"version": version} | describe(loaded)
    if json:
        return print_json(found)
    if variables:
        return print_table(
            ("variable", "group", "p_value", "kept"), (list(v.values()) for v in found.get("variables", ()))
        )
    facts = [
        (key.replace("_", " "), found[key])
        for key in ("version", "recipe", "rows", "click_rate", "classes", "kept_together")
        if found.get(key) is not None
    ]
    facts += [("learned from", ", ".join(found["files"]) or None)]
    facts += [(f"{name} head", _head(head)) for name, head in found.get("heads", {}).items()]
    facts += [("cross", " * ".join(cross)) for cross in found.get("crosses", ())]
    facts += [
        (f"position {slot}", f"{term:+.3f} on the logit") for slot, term in (found.get("positions") or {}).items()
    ]
    facts += [
        (
            f"{name.replace('_', ' ')} table",
            "{keys:,} keys in {slots:,} slots, {megabytes:.0f} MB, {evicted:,} evicted".format(**table),
        )
        for name, table in found.get("tables", {}).items()
    ]
    print_table(None, facts)
    print()
    print_columns(found["columns"])
    if ranked := found.get("importance"):
        print()
        print_table(("column", "importance", "historical part"), (list(entry.values()) for entry in ranked))
    if loaded.held_out:
        print()
        print_scores({"held out": loaded.held_out})
    return None


def _head(head: dict[str, Any]) -> str:
    parts = [f"{head['trees']:,} trees with {head['leaves']:,} leaves"] if head["trees"] else []
    parts += [f"{weight:.0%} {name}" for name, weight in head["members"].items()]
    parts += [f"online {head['learner']} at rate {head['rate']:.2g}"] if head["learner"] else []
    return ", ".join(parts)
