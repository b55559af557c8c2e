"""What a long training has done so far, so that the same command can go on from there.

Training is repeatable, so any of its steps may be recalled and the others done again.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec
import xxhash

import clickleaf
from clickleaf.data.log import Log
from clickleaf.data.schema import Schema
from clickleaf.model import file
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike

LEAST_SECONDS = 60.0
_SHARE_OF_TIME = 0.05
_SUFFIX = ".step"


class Checkpoints:
    """Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None = None, job: str = "") -> None:
        self._folder, self._job = folder, job
        self._pause = self._least = LEAST_SECONDS
        self._kept_at = time.time()

    @classmethod
    def of(cls, folder: PathLike | None, log: Log, schema: Schema) -> Checkpoints:
        """A step is known by all that it depends on. Frames and pipes cannot be told again, so they get none."""
        files = log.identities() if folder else []
        if not folder or not files or len(files) < len(log.files):
            return cls()
        config = msgspec.structs.replace(schema.config, threads=None)
        touched = [Path(name).stat().st_mtime_ns for name in log.files if Path(name).exists()]
        job = clickleaf.__version__, msgspec.structs.replace(schema, config=config), files, touched, log.executor.remote
        return cls(Path(folder).absolute(), xxhash.xxh3_64_hexdigest(msgspec.json.encode(job)))

    def recall(self, step: str, kind: Any) -> Any:
        """None if the step was not kept, or was damaged."""
        if self._folder:
            with suppress(InputError):
                state = file.read(self._folder / f"{self._job}-{step}{_SUFFIX}", kind)[0]
                progress.note(f"Resuming from the {step} in {self._folder}.")
                return state
        return None

    def cached[Result](self, step: str, kind: type[Result], compute: Callable[[], Result]) -> Result:
        if (state := self.recall(step, kind)) is None:
            self.keep(step, state := compute())
        return cast(Result, state)

    def keep(self, step: str, state: Any) -> None:
        """Only if enough work has been done since the last time."""
        started = time.time()
        if not self._folder or started - self._kept_at < self._pause:
            return
        try:
            self._folder.mkdir(exist_ok=True)
            file.write(self._folder / f"{self._job}-{step}{_SUFFIX}", state)
        except (OSError, InputError) as error:
            progress.note(f"Training goes on without a checkpoint: {error}")
        self._kept_at = time.time()
        self._pause = self._least and max(self._least, (self._kept_at - started) / _SHARE_OF_TIME)


def remove_checkpoints(folder: PathLike | None) -> None:
    """Those of earlier commands too. Anything else in the folder stays."""
    if folder:
        for path in list(Path(folder).glob(f"*{_SUFFIX}")):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            Path(folder).rmdir()
