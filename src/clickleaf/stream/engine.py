"""Running the loop: sources in, steps, checkpoints, commands and published models out."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import msgspec

from clickleaf.config.streaming import StreamSettings
from clickleaf.join.reader import Reader
from clickleaf.join.transports import open_source
from clickleaf.join.transports.base import Decoder, SourceDownError
from clickleaf.join.windowed import MemoryLimitError, WindowedJoin
from clickleaf.model import file
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError, without_secrets
from clickleaf.runtime.files import PathLike, replacing
from clickleaf.stream.commands import Command, carry_out, learning_model
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import FolderInUseError, StateFolder
from clickleaf.stream.state.registry import ModelRegistry
from clickleaf.stream.status import status_of
from clickleaf.stream.trainer import Trainer

_IDLE_SECONDS, _LONGEST_BACKOFF = 0.1, 30.0
_BUSY_CHECKPOINT_SECONDS = 3.0
_CHECKPOINT_SHARE = 0.1  # of the wall clock, at most


class Stream:
    """Learns from two event sources, and keeps its model as `model.clickleaf` in the `state` folder.

    With no `clicks`, the impressions are joined rows, which have their labels.
    The wall clock decides only when to checkpoint, and how long a new file waits for that of its clicks.
    """

    def __init__(
        self,
        model: PathLike,
        impressions: PathLike,
        clicks: PathLike | None,
        state: PathLike,
        *,
        publish: str | None = None,
        decoder: Decoder | None = None,
        **settings: Any,
    ) -> None:
        self._model, self._decoder = str(model), decoder
        self._sources = list(map(str, filter(None, (impressions, clicks))))
        self._settings: dict[str, Any] = settings | {"joined": clicks is None}
        self._registry = ModelRegistry(publish) if publish else None
        self.folder, self.stopping = StateFolder(state), threading.Event()
        self.status: dict[str, Any] = {}
        self._saved_at, self._saving_took, self._unsaved = time.monotonic(), 0.0, True

    def run(self, until_end: bool = False, complete: bool = False) -> dict[str, Any]:
        """Until `stopping` is set, or with `until_end` until the sources have no more. Returns the status.

        With `complete`, no click is to come, so impressions whose window is still open are learned too.
        """
        with ExitStack() as stack:
            sources = [
                stack.enter_context(closing(open_source(name, self._decoder, until_end))) for name in self._sources
            ]
            stack.enter_context(self.folder)
            stack.enter_context(_noting_failure(self.folder))
            loop = self._open()
            stack.callback(loop.stop_regrowing)
            reader = Reader(loop.joiner, sources, lambda: loop.model.schema, loop.parse)
            try:
                self._follow(loop, reader, until_end)
            except MemoryLimitError:
                self._checkpoint(loop, reader)
                raise
            if until_end and not self.stopping.is_set() and (end := loop.joiner.end()) is not None:
                self._finish(loop, end + 1e-6 + (loop.settings.window if complete else 0))
            self._checkpoint(loop, reader)
        return self.status

    def _open(self) -> Loop:
        self.folder.remove_temporaries()
        if not self.folder.checkpoint.exists():
            model = learning_model(self._model)
            return Loop(WindowedJoin.empty(StreamSettings.of(model.config, **self._settings)), Trainer(model))
        progress.note(f"Resuming from {self.folder.path}, with the model that it has. `state adopt` changes that.")
        loop: Loop = self.folder.read_checkpoint(Loop)
        loop.joiner.settings = StreamSettings.of(loop.model.config, loop.settings, **self._settings)
        loop.joiner.hash_queue.horizon = max(loop.settings.horizon, loop.settings.window)
        self.folder.remove_all_but(loop.files())
        return loop

    def _follow(self, loop: Loop, reader: Reader, until_end: bool) -> None:
        backoff = 0.0
        with progress.task("Streaming") as advance:
            while not self.stopping.is_set():
                try:
                    now, backoff = reader.next_step(), 0.0
                except SourceDownError as error:
                    now, backoff = None, min(2 * backoff + 0.25, _LONGEST_BACKOFF)
                    progress.note(f"Cannot read {error}. Trying again in {backoff:g} s.")
                if now is not None:
                    before = loop.joiner.counts.impressions
                    self._step(loop, now)
                    advance(loop.joiner.counts.impressions - before)
                elif until_end and not backoff:
                    return
                waited, pace = time.monotonic() - self._saved_at, self._saving_took / _CHECKPOINT_SHARE
                if waited > max(pace, _BUSY_CHECKPOINT_SECONDS if now is not None else 0):
                    self._obey(loop, reader)
                    if self._unsaved or reader.dead_letters:
                        self._checkpoint(loop, reader)
                if now is None:
                    self.stopping.wait(backoff or _IDLE_SECONDS)

    def _step(self, loop: Loop, now: float) -> None:
        loop.joiner.check_memory()
        loop.step(now, self.folder)
        self._unsaved = True

    def _finish(self, loop: Loop, end: float) -> None:
        """No later event can be out of order, so time runs on to the last one."""
        while loop.joiner.now is None or loop.joiner.now < end:
            self._step(loop, min(loop.joiner.next_boundary(), end))

    def _obey(self, loop: Loop, reader: Reader) -> None:
        for path in sorted(self.folder.commands.glob("[!.]*.command")):
            reply = {"done": "Done."}
            if path.name not in loop.commands_done:
                reply = _obeyed(msgspec.json.decode(path.read_bytes(), type=Command), loop, self.folder)
                loop.commands_done = [*loop.commands_done[-100:], path.name]
                self._checkpoint(loop, reader)
            _write_json(path.with_suffix(".reply"), reply)
            path.unlink(missing_ok=True)

    def _checkpoint(self, loop: Loop, reader: Reader) -> None:
        started = time.monotonic()
        loop.dead_letter_bytes = self.folder.append_dead_letters(reader.dead_letters, loop.dead_letter_bytes)
        reader.dead_letters.clear()
        self.status = _save(loop, self.folder)
        if self._registry and loop.joiner.now is not None:
            try:
                self._registry.publish(loop.model, loop.joiner.now)
            except OSError as error:
                progress.note(f"Cannot publish, and will try again with the next version: {error}")
        self._saved_at, self._unsaved = time.monotonic(), False
        self._saving_took = self._saved_at - started


def _save(loop: Loop, folder: StateFolder) -> dict[str, Any]:
    folder.settle()
    file.write(folder.checkpoint, loop)
    folder.remove_all_but(loop.files())
    status = status_of(loop) | {"model": loop.model.save(folder.model)}
    _write_json(folder.status, status)
    return status


@contextmanager
def _noting_failure(folder: StateFolder) -> Iterator[None]:
    """The last status would otherwise go on saying that all is well."""
    try:
        yield
    except (InputError, OSError) as error:
        with suppress(OSError):
            status = msgspec.json.decode(folder.status.read_bytes())
            _write_json(folder.status, status | {"problem": f"The stream stopped. {without_secrets(str(error))}"})
        raise


def _write_json(path: PathLike, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.encode(value))


def _obeyed(command: Command, loop: Loop, folder: StateFolder) -> dict[str, str]:
    try:
        return {"done": carry_out(command, loop, folder)}
    except InputError as error:
        return {"refused": str(error)}


def send(state: PathLike, command: Command, patience: float = 120.0) -> str:
    """Have the stream carry out a command, or do it here if the stream is not running. Returns what was done."""
    folder = StateFolder(state)
    if not folder.checkpoint.exists():
        raise InputError(f"{state} holds no stream's state.")
    try:
        with folder:
            loop: Loop = folder.read_checkpoint(Loop)
            done = carry_out(command, loop, folder)
            _save(loop, folder)
            return done
    except FolderInUseError:
        path = folder.commands / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.command"
    _write_json(path, command)
    deadline = time.monotonic() + patience
    while not path.with_suffix(".reply").exists():
        if time.monotonic() > deadline:
            return "The stream is busy. It will carry this out at its next checkpoint."
        time.sleep(0.05)
    reply = msgspec.json.decode(path.with_suffix(".reply").read_bytes())
    path.with_suffix(".reply").unlink()
    if "refused" in reply:
        raise InputError(reply["refused"])
    return str(reply["done"])
