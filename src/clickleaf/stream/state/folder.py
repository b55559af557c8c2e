"""The state folder. Only the checkpoint is ever replaced; other files count once it names them."""

import os
import re
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from clickleaf.model import file
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, TEMPORARY, PathLike, open_private, replacing, try_lock
from clickleaf.stream.state.migration import from_format_1
from clickleaf.stream.state.open_rows import OpenRows, as_system_errors

_MOST_DEAD_LETTER_BYTES = 100 << 20
_KEPT = re.compile(r"(regrown-from-)?(model|joined|waiting|raw)-\d{8}(\.job)?")
_LOCK_ATTEMPTS = 10


class FolderInUseError(InputError):
    pass


class StateFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.checkpoint, self.model = self.path / "checkpoint", self.path / "model.clickleaf"
        self.status, self.dead_letters = self.path / "status.json", self.path / "dead-letters.jsonl"
        self.commands, self.kept = self.path / "commands", self.path / "kept"
        self.open_rows_path = self.path / "open-rows.sqlite"
        self._open_rows: OpenRows | None = None
        self.damaged: list[Path] = []
        """Kept files that could not be read, until the loop has told of them."""
        self._lock: IO[str] | None = None
        self._writer, self._writing = ThreadPoolExecutor(1), list[Future[str]]()

    def __enter__(self) -> Self:
        for folder in (self.path, self.commands, self.kept):
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        self._lock = open(self.path / "lock", "w", opener=open_private)
        for _ in range(_LOCK_ATTEMPTS):  # `in_use` holds it for an instant
            if try_lock(self._lock):
                self._tidy()
                return self
            time.sleep(0.01)
        self._lock.close()
        raise FolderInUseError(f"Another process is using {self.path}. Stop it, or name another --state.")

    def _tidy(self) -> None:
        """Format 1 left its files open to all. On a shared volume, the folder may not be ours to close."""
        own = [self.checkpoint, self.model, self.status, self.dead_letters, self.path / "lock"]
        for path in [self.path, self.commands, self.kept, *own, *self.kept.iterdir(), *self.path.glob("events/**/*")]:
            with suppress(OSError):
                path.chmod(PRIVATE_FOLDER if path.is_dir() else PRIVATE_FILE)
        for path in (*self.path.iterdir(), *self.kept.iterdir()):
            if TEMPORARY.fullmatch(path.name) and path.is_file():
                path.unlink()

    def in_use(self) -> bool:
        try:
            with (self.path / "lock").open() as lock:
                return not try_lock(lock)
        except FileNotFoundError:
            return False

    def pulse(self) -> None:
        """A sign of life that needs no room on the disk."""
        os.utime(self.path / "lock")

    def seconds_since_pulse(self) -> float:
        return time.time() - (self.path / "lock").stat().st_mtime

    def __exit__(self, *exception: object) -> None:
        assert self._lock
        wait(self._writing)
        self._writing.clear()
        self._close_open_rows()
        self._lock.close()

    def open_rows(self, rows: int, outcomes: int) -> OpenRows:
        """The counts are the checkpoint's."""
        self._open_rows = self._open_rows or OpenRows(self.open_rows_path, rows, outcomes)
        return self._open_rows

    def commit_open_rows(self) -> None:
        if self._open_rows:
            with as_system_errors(self.open_rows_path):
                self._open_rows.commit()

    def discard_open_rows(self) -> None:
        self._close_open_rows()
        self.open_rows_path.unlink()
        self.damaged.append(self.open_rows_path)

    def _close_open_rows(self) -> None:
        if self._open_rows:
            self._open_rows.close()
        self._open_rows = None

    def keep(self, name: str, state: Any) -> None:
        self.settle()
        file.write(self.kept / name, state, private=True)

    def keep_meanwhile(self, name: str, state: Any) -> None:
        """`keep` without waiting for the disk, of a state that no longer changes."""
        self.settle()
        self._writing.append(self._writer.submit(file.write, self.kept / name, state, False, True))

    def settle(self) -> None:
        """Until what is being written is safe on disk."""
        for write in self._writing:
            write.result()
        self._writing.clear()

    def fetch(self, name: str, kind: Any) -> Any:
        self.settle()
        return file.read(self.kept / name, kind, from_format_1)[0]

    def fetch_if_whole(self, name: str, kind: Any) -> Any:
        try:
            return self.fetch(name, kind)
        except file.DamagedFileError:
            self.damaged.append(self.kept / name)
            return None

    def write_json(self, path: Path, value: Any) -> None:
        with replacing(path, private=True) as temporary:
            temporary.write_bytes(msgspec.json.encode(value))

    def read_checkpoint(self, kind: Any) -> Any:
        return file.read(self.checkpoint, kind, from_format_1)[0]

    def remove_all_but(self, names: Collection[str]) -> None:
        for path in self.kept.iterdir():
            if path.name not in names and _KEPT.fullmatch(path.name):
                path.unlink()

    def append_dead_letters(self, lines: list[bytes], length: int) -> int:
        """Write from `length` on, so that a replay after a crash repeats nothing. Returns the new length."""
        if not lines and not self.dead_letters.exists():
            return 0
        with open(self.dead_letters, "ab", opener=open_private) as letters:
            letters.truncate(min(length, letters.tell()))
            letters.write(b"".join(lines) if length < _MOST_DEAD_LETTER_BYTES else b"")
            letters.flush()
            os.fsync(letters.fileno())
            return letters.seek(0, 2)
