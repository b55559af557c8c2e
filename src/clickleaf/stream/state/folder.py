"""The state folder. Only the checkpoint is ever replaced; other files count once it names them."""

import fcntl
import os
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any, Self

from clickleaf.model import file
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike
from clickleaf.stream.state.migration import from_format_1

_MOST_DEAD_LETTER_BYTES = 100 << 20


class FolderInUseError(InputError):
    pass


class StateFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.checkpoint, self.model = self.path / "checkpoint", self.path / "model.clickleaf"
        self.status, self.dead_letters = self.path / "status.json", self.path / "dead-letters.jsonl"
        self.commands, self.kept = self.path / "commands", self.path / "kept"
        self._lock: IO[str] | None = None
        self._writer, self._writing = ThreadPoolExecutor(1), list[Future[str]]()

    def __enter__(self) -> Self:
        """Take the lock, which the system lets go of however the process ends."""
        for folder in (self.commands, self.kept):
            folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise FolderInUseError(f"Another process is using {self.path}. Stop it, or name another --state.") from None
        for temporary in self.path.glob(".*"):
            if temporary.name.endswith(
                (self.checkpoint.name, self.model.name, self.status.name)
            ) or temporary.name.startswith(".tmp"):
                temporary.unlink()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._lock
        wait(self._writing)
        self._writing.clear()
        self._lock.close()

    def keep(self, name: str, state: Any) -> None:
        self.settle()
        file.write(self.kept / name, state)

    def keep_meanwhile(self, name: str, state: Any) -> None:
        """`keep` without waiting for the disk, of a state that no longer changes."""
        self.settle()
        self._writing.append(self._writer.submit(file.write, self.kept / name, state, False))

    def settle(self) -> None:
        """Until what is being written is safe on disk."""
        for write in self._writing:
            write.result()
        self._writing.clear()

    def fetch(self, name: str, kind: Any) -> Any:
        self.settle()
        return file.read(self.kept / name, kind, from_format_1)[0]

    def read_checkpoint(self, kind: Any) -> Any:
        return file.read(self.checkpoint, kind, from_format_1)[0]

    def remove_all_but(self, names: Collection[str]) -> None:
        for path in self.kept.iterdir():
            if path.name not in names and not path.name.startswith("."):
                path.unlink()

    def remove_temporaries(self) -> None:
        for temporary in self.kept.glob(".*"):
            temporary.unlink()

    def append_dead_letters(self, lines: list[bytes], length: int) -> int:
        """Write from `length` on, so that a replay after a crash repeats nothing. Returns the new length."""
        if not lines and not self.dead_letters.exists():
            return 0
        with self.dead_letters.open("ab") as letters:
            letters.truncate(min(length, letters.tell()))
            letters.write(b"".join(lines) if length < _MOST_DEAD_LETTER_BYTES else b"")
            letters.flush()
            os.fsync(letters.fileno())
            return letters.seek(0, 2)
