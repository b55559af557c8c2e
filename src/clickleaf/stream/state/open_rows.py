"""Released rows whose outcome may yet come. They wait on disk, in SQLite, where their key finds them.

Rows and outcomes are numbered, and the checkpoint has both counts. Whatever is past those is undone on opening.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from clickleaf.runtime.files import open_private

_TABLES = """
    CREATE TABLE IF NOT EXISTS rows (number INTEGER PRIMARY KEY, key INTEGER, time REAL, due REAL, layout, features);
    CREATE TABLE IF NOT EXISTS outcomes (number INTEGER PRIMARY KEY, row INTEGER UNIQUE);
    CREATE INDEX IF NOT EXISTS by_key ON rows (key);
    CREATE INDEX IF NOT EXISTS by_due ON rows (due) WHERE due IS NOT NULL;
"""
_DROPPED_SHARE = 20


class OpenRow(NamedTuple):
    number: int
    key: int
    time: float
    due: float | None
    layout: int
    features: bytes


class OpenRows:
    def __init__(self, path: Path, rows: int, outcomes: int) -> None:
        os.close(open_private(path, os.O_WRONLY | os.O_CREAT))
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.executescript(_TABLES)
        self._database.execute("DELETE FROM rows WHERE number >= ?", [rows])
        self._database.execute("DELETE FROM outcomes WHERE number >= ?", [outcomes])

    def add(self, rows: Iterable[tuple[object, ...]]) -> None:
        self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", rows)

    def add_outcome(self, number: int, row: int) -> bool:
        """False if the row has had one."""
        return bool(self._database.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?)", [number, row]).rowcount)

    def find(self, key: int, until: float) -> OpenRow | None:
        query = "SELECT * FROM rows WHERE key = ? AND time <= ? ORDER BY number DESC LIMIT 1"
        return next(map(OpenRow._make, self._database.execute(query, [key, until])), None)

    def due(self, after: float, until: float) -> list[OpenRow]:
        return list(
            map(OpenRow._make, self._database.execute("SELECT * FROM rows WHERE due > ? AND due <= ?", [after, until]))
        )

    @property
    def size(self) -> int:
        used, free, page = (
            self._database.execute(f"PRAGMA {n}").fetchone()[0] for n in ("page_count", "freelist_count", "page_size")
        )
        return int((used - free) * page)

    def drop(self, before: float, room: float) -> float | None:
        """Those that are older, and then the oldest until the rest fit. Returns the time that fitting has reached."""
        run, reached = self._database.execute, None
        (end,) = run("SELECT coalesce(max(number), 0) + 1 FROM rows").fetchone()
        (first,) = run("SELECT number FROM rows WHERE time >= ? ORDER BY number LIMIT 1", [before]).fetchone() or [end]
        while True:
            run("DELETE FROM rows WHERE number < ?", [first])
            run("DELETE FROM outcomes WHERE row < ?", [first])
            if first >= end or self.size <= room:
                return reached
            first += (end - first) // _DROPPED_SHARE + 1
            (reached,) = run("SELECT max(time) FROM rows WHERE number < ?", [first]).fetchone()

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        self._database.close()


@contextmanager
def as_system_errors(path: Path) -> Iterator[None]:
    """A full disk stops a stream here as it does elsewhere, and nothing is lost."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot use {path}: {error}") from None
