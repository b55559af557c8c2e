"""The files that a server writes its events to. An event that is written there survives the death of the process."""

import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

from clickleaf.runtime.files import make_private, open_private, try_lock

_FILE_SECONDS, _FILE_BYTES = 3600, 64 << 20
_OURS = re.compile(r"\d+-[0-9a-f]{8}\.jsonl")
_MEASURE_SECONDS, _OPENING_SECONDS = 0.5, 60.0


class NoRoomError(OSError):
    pass


class EventFile:
    """A new one for each process, hour and so many bytes, so that no two writers meet and old events can be removed.

    It is locked for as long as it may grow.
    """

    def __init__(self, folder: Path, room: float | None = None) -> None:
        """`room` bounds the bytes of all writers' files together."""
        self._folder, self._room = folder, room
        self._file, self._hour, self._written = -1, -1, 0
        self._used, self._measured_at = 0, -_MEASURE_SECONDS
        make_private(folder)

    def write(self, lines: bytes) -> None:
        hour, most = int(time.time() // _FILE_SECONDS), min(_FILE_BYTES, (self._room or float("inf")) / 16)
        if hour != self._hour or self._written > most:
            self._close()
        if self._room:
            self._reserve(len(lines), self._room)
        if self._file < 0:
            make_private(self._folder)
            name = f"{hour}-{uuid.uuid4().hex[:8]}.jsonl"
            self._file, self._hour = open_private(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), hour
            try_lock(self._file)
        if (written := os.write(self._file, lines)) < len(lines):
            self._close()  # nothing may follow a torn line
            raise OSError("The disk is full.")
        self._written += written

    def _reserve(self, size: int, room: float) -> None:
        if time.monotonic() > self._measured_at + _MEASURE_SECONDS:
            self._used, self._measured_at = sum(sizes_in(self._folder).values()), time.monotonic()
        if self._used + size > room:
            self._close()
            raise NoRoomError(f"The spool {self._folder} is full.")
        self._used += size

    def _close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file, self._written = -1, 0


def sizes_in(folder: Path) -> dict[Path, int]:
    """Of the files that servers wrote there, the oldest first."""
    found: dict[Path, os.stat_result] = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            found |= {path: path.stat()} if _OURS.fullmatch(path.name) else {}
    return {path: found[path].st_size for path in sorted(found, key=lambda path: found[path].st_mtime)}


def remove_if_read(path: Path, offset: int) -> bool:
    """Only if its writer has let go of it, and no whole line follows the offset."""
    with path.open("rb") as events:
        state = path.stat()
        if (not state.st_size and time.time() < state.st_mtime + _OPENING_SECONDS) or not try_lock(events):
            return False
        events.seek(offset)
        if events.readline().endswith(b"\n"):
            return False
        path.unlink()
        return True
