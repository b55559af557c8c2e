"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Data = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Files, folders or globs, here or at s3://; - for stdin.")
]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="A model file.")]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler, or with local:N on so many workers.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Columns = Annotated[str, typer.Option(metavar="A,B", help="Columns of the input to copy to the output.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random numbers.")]

Option = tuple[str, Any, str, str]
"""Name, type, metavar and help."""

READING: dict[str, list[Option]] = {
    "Reading": [
        ("format", str, "NAME", "csv, parquet, jsonl, criteo, vw, libsvm or libffm, where the extension does not say."),
        ("since", str, "TIME", "Only rows from this time on."),
        ("until", str, "TIME", "Only rows before this time."),
        ("time_format", str, "FORMAT", "How times are spelled, as for strptime, if that is ambiguous."),
        ("decimal", str, "MARK", "The decimal mark, . or , if that is ambiguous."),
        ("threads", int, "N", "Default: all cores. Results do not depend on it."),
    ]
}
PRESAMPLED: Option = ("presampled_negatives", float, "W", "The log kept only this share of its negatives.")
TRAINING: dict[str, list[Option]] = {
    "Columns": [
        ("label", str, "COL", "The column to predict."),
        ("positive", str, "VALUE", "The label's value for a click, if it is not 1, true or yes."),
        ("out_of", str, "COL", "Impressions, in a report whose label counts clicks."),
        ("weight", str, "COL", "How many impressions each row stands for."),
        ("time", str, "COL", "Orders the rows, and adds hour and weekday."),
        ("timezone", str, "ZONE", "Of hour and weekday, and of times that name no offset. Default: UTC."),
        ("label_delay", str, "DURATION", "The model will be kept fresh, with labels known this long after their time."),
        ("position", str, "COL", "The slot, learned as a separate term."),
        ("baseline", str, "COL", "Another model's predictions, to compare with."),
        ("ignore", str, "A,B", "Columns to leave out."),
        ("categorical", str, "A,B", "Columns to read as categories only."),
        ("numeric", str, "A,B", "Columns to read as numbers only."),
        ("text", str, "A,B", "Columns to read as sets of words."),
        ("allow", str, "A,B", "Columns to keep although they seem to give the label away."),
    ],
    "Model": [
        ("config", Path, "FILE.toml", "Options from a file. Flags override it."),
        ("recipe", str, "NAME", "auto (the default), paper, trees or online."),
        ("learner", str, "NAME", "logistic, ftrl, bopr, fm, ffm, wide-deep, softmax or hierarchical-softmax."),
        ("trees", int, "N", "How many trees. Default: as many as help on held-out rows."),
        ("leaves", int, "N", "The most leaves in a tree."),
        ("tree_rows", int, "N", "The most rows that trees grow on. Default: up to 500,000."),
        ("forest", str, "FILE", "Use this LightGBM or XGBoost model instead of growing trees."),
        ("top_features", int, "K", "Keep only the K most important columns."),
        ("schedule", str, "NAME", "per-coordinate, per-weight-sqrt, per-weight, global or constant."),
        ("rate", float, "R", "The learning rate. Default: chosen on held-out rows."),
        ("passes", int, "N", "The most passes of the learner. It stops early."),
        ("bits", int, "N", "The learner has 2^N weights."),
        ("factors", int, "N", "The length of a vector in fm, ffm and wide-deep."),
        ("l1", float, "X", "The L1 penalty of ftrl and wide-deep."),
        ("seed", int, "N", "The seed of folds, samples and start values."),
    ],
    "Sampling": [
        ("keep_rows", float, "R", "Learn from this share of rows."),
        ("keep_negatives", float, "W", "Learn from this share of rows without a click."),
        PRESAMPLED,
        ("memory", float, "GB", "The memory to aim for. Past it, rows wait on disk. Default: 2."),
    ],
    **READING,
}


def taking(panels: dict[str, list[Option]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add these options to a command, which gets them as `**options`, each `None` unless given."""

    def add(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[
                    kind | None,
                    typer.Option("--" + name.replace("_", "-"), metavar=metavar, help=text, rich_help_panel=panel),
                ],
            )
            for panel, options in panels.items()
            for name, kind, metavar, text in options
        ]
        wrapper = functools.wraps(command)(lambda **arguments: command(**arguments))
        wrapper.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return wrapper

    return add


def names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
