"""Progress bars and notes, on stderr. Bars appear only on a terminal."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

note = logging.getLogger("clickleaf").warning
_lock = threading.Lock()


@functools.cache
def _display() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,.0f}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar while the block runs. Yields the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    with _lock:
        display = _display()
        bar = display.add_task(description, total=total)
        display.start()
    try:
        yield functools.partial(display.advance, bar)
    finally:
        with _lock:
            display.remove_task(bar)
            if not display.tasks:
                display.stop()


def counting[Counted: Sized](
    batches: Iterable[Counted], description: str, total: float | None = None
) -> Iterator[Counted]:
    """Pass batches through, with a bar that counts their rows."""
    with task(description, total) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))
