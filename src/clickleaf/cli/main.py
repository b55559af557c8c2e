"""The `clickleaf` command. Each command imports what it needs when it runs, so that help is instant."""

import logging
import os
import sys
from typing import Annotated

import typer

import clickleaf
from clickleaf.cli import models, scoring, tools
from clickleaf.errors import InputError, MissingExtraError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    models.train,
    scoring.predict,
    scoring.evaluate,
    models.update,
    models.inspect,
    scoring.transform,
    models.snapshot,
    tools.pagerank,
    tools.simulate,
    tools.demo,
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(clickleaf.__version__)
        raise typer.Exit


@app.callback()
def _top(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Calibrated click probabilities from impression logs."""


def main() -> None:
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and our matrices are small
    try:
        app(prog_name="clickleaf")
    except (InputError, MissingExtraError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (OSError, MemoryError) as error:
        print(f"Error: {error or 'out of memory. Lower --memory.'}", file=sys.stderr)
        sys.exit(1)
