"""The `clickleaf` command. Each command imports what it needs when it runs, so that help is instant."""

import gc
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer

import clickleaf
from clickleaf.cli import models, scoring, serving, streaming, studying, tools
from clickleaf.runtime.errors import GateError, InputError, MissingExtraError, without_secrets

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: list[Any] = [models.train, scoring.predict, scoring.evaluate, scoring.drift, models.update, models.inspect]
_COMMANDS += [scoring.transform, models.snapshot, studying.explain, studying.study, studying.report, scoring.off_policy]
_COMMANDS += [serving.serve, streaming.join, streaming.stream, tools.pagerank, tools.simulate, tools.demo, tools.warm]
for _command in _COMMANDS:
    app.command()(_command)
app.add_typer(streaming.state_app, name="state")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(clickleaf.__version__)
        raise typer.Exit


@app.callback()
def _top(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Calibrated click probabilities from impression logs."""


def run(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 3 for a model that the gate refuses, 2 for bad input, 1 for a failure of the system."""
    try:
        app(arguments, prog_name="clickleaf")
    except SystemExit as finished:
        return int(finished.code or 0)
    except (InputError, MissingExtraError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 3 if isinstance(error, GateError) else 2
    except (OSError, MemoryError) as error:
        print(f"Error: {without_secrets(str(error)) or 'out of memory. Lower --memory.'}", file=sys.stderr)
        return 1
    return 0


def main() -> None:
    notes = logging.StreamHandler()
    notes.addFilter(logging.Filter("clickleaf"))
    logging.basicConfig(format="%(message)s", handlers=[notes])
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and our matrices are small
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that temporary files are removed
    gc.set_threshold(200_000)  # imports make many objects and no garbage; collecting was a fifth of start-up
    status = run()
    gc.freeze()  # likewise at exit
    sys.exit(status)
