"""Running the loop: sources in, steps, checkpoints, commands and published models out."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from clickleaf.config.streaming import StreamSettings
from clickleaf.join.reader import Reader
from clickleaf.join.transports import open_source
from clickleaf.join.transports.base import Decoder, GapError, SourceDownError
from clickleaf.model import file
from clickleaf.runtime import progress
from clickleaf.runtime.errors import GateError, InputError, without_secrets
from clickleaf.runtime.files import PathLike
from clickleaf.stream import mailbox
from clickleaf.stream.commands import Command, carry_out, learning_model
from clickleaf.stream.loop import Loop
from clickleaf.stream.promotion import review_probation
from clickleaf.stream.state.folder import FolderInUseError, StateFolder
from clickleaf.stream.state.registry import ModelRegistry
from clickleaf.stream.status import hang_of, read_status, status_of

_IDLE_SECONDS, _LONGEST_BACKOFF = 0.1, 4.0
_BUSY_CHECKPOINT_SECONDS, _PULSE_SECONDS = 3.0, 1.0
_CHECKPOINT_SHARE = 0.1  # of the wall clock, at most
_AWAITING_KEY = "Waiting for the first click and impression, to see whether both name item_id. --key would say."


class Stream:
    """Learns from two event sources, and keeps its model as `model.clickleaf` in the `state` folder.

    With no `clicks`, the impressions are joined rows, which have their labels.
    The wall clock decides only when to checkpoint, and how long a partition is waited for.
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
        self.after_checkpoint: Callable[[Loop], None] = lambda loop: None
        self._saved: dict[str, Any] = {}
        self._obstacles: dict[str, str | None] = {}
        """What keeps it from reading or from publishing just now."""
        self._saved_at, self._saving_took, self._unsaved = time.monotonic(), 0.0, True
        self._running = False

    @property
    def status(self) -> dict[str, Any]:
        """As of the last checkpoint, with any trouble since."""
        problems = self._running and hang_of(self.folder), *self._obstacles.values(), self._saved.get("problem")
        return self._saved and self._saved | {"running": self._running, "problem": next(filter(None, problems), None)}

    def run(self, until_end: bool = False, complete: bool = False) -> dict[str, Any]:
        """Until `stopping` is set, or with `until_end` until the sources have no more. Returns the status.

        With `complete`, no click is to come, so impressions whose window is still open are learned too.
        """
        with ExitStack() as stack:
            sources = [
                stack.enter_context(closing(open_source(name, self._decoder, until_end))) for name in self._sources
            ]
            stack.enter_context(self.folder)
            stack.enter_context(self._showing_life())
            loop = self._open()
            loop.schema().refresh_tables()
            stack.callback(loop.stop_regrowing)
            reader = Reader(loop.joiner, sources, loop.schema, loop.parse, until_end, complete)
            self._follow(loop, reader, until_end)
            if until_end and not self.stopping.is_set() and (end := loop.joiner.end()) is not None:
                self._finish(loop, end + 1e-6 + (loop.settings.window if complete else 0))
                if complete:
                    self._learn_the_rest(loop, end)
            self._running = False
            self._checkpoint(loop, reader)
        return self.status

    @contextmanager
    def _showing_life(self) -> Iterator[None]:
        """A pulse while any other thread computes or polls, however long a step takes, and the reason for a failure."""
        ended = threading.Event()

        def pulse() -> None:
            worked = 0.0
            while not ended.wait(_PULSE_SECONDS):
                if (work := time.process_time() - time.thread_time()) > worked + 1e-4:
                    with suppress(OSError):
                        self.folder.pulse()
                worked = work

        self.folder.pulse()
        threading.Thread(target=pulse, daemon=True).start()
        self._running = True
        try:
            yield
        except Exception as error:
            stopped = {"running": False, "problem": f"The stream stopped. {without_secrets(str(error))}"}
            with suppress(OSError):
                if last := read_status(self.folder):
                    self.folder.write_json(self.folder.status, last | stopped)
            raise
        finally:
            self._running = False
            ended.set()

    def _open(self) -> Loop:
        if not self.folder.checkpoint.exists():
            return self._begin(self._model)
        progress.note(f"Resuming from {self.folder.path}, with the model that it has. `state adopt` changes that.")
        try:
            loop: Loop = self.folder.read_checkpoint(Loop)
        except file.DamagedFileError:
            return self._recover()
        loop.configure(StreamSettings.of(loop.model.config, loop.settings, **self._settings))
        self.folder.remove_all_but(loop.files())
        return loop

    def _begin(self, path: str) -> Loop:
        model = learning_model(path)
        return Loop.begin(model, StreamSettings.of(model.config, **self._settings))

    def _recover(self) -> Loop:
        """From the last model. The sources are read again, past the rows that it has learned."""
        try:
            loop = self._begin(str(self.folder.model))
        except file.DamagedFileError:
            loop = self._begin(self._model)
        self.folder.checkpoint.replace(self.folder.checkpoint.with_suffix(".damaged"))
        if (now := loop.model.learned_at) is not None:
            loop.joiner.now, loop.joiner.hash_queue.forgotten_until = now, now - loop.settings.window
        loop.troubles.note("The checkpoint was damaged. Learning goes on from the last model, with new counts.", now)
        return loop

    def _follow(self, loop: Loop, reader: Reader, until_end: bool) -> None:
        backoff = 0.0
        with progress.task("Streaming") as advance:
            while not self.stopping.is_set():
                try:
                    now, backoff = self._next_step(loop, reader), 0.0
                    self._meet("reading", _AWAITING_KEY if reader.awaits_key else None)
                except SourceDownError as error:
                    now, backoff = None, min(2 * backoff + 0.25, _LONGEST_BACKOFF)
                    self._meet("reading", f"Cannot read {str(error).rstrip('.')}. Trying again.")
                if now is not None:
                    before = loop.joiner.counts.impressions
                    self._step(loop, now)
                    advance(loop.joiner.counts.impressions - before)
                elif until_end and not backoff:
                    return
                waited, pace = time.monotonic() - self._saved_at, self._saving_took / _CHECKPOINT_SHARE
                if waited > max(pace, _BUSY_CHECKPOINT_SECONDS if now is not None else 0):
                    self._refresh_tables(loop)
                    self._obey(loop, reader)
                    if self._unsaved or reader.dead_letters:
                        self._checkpoint(loop, reader)
                if now is None:
                    self.stopping.wait(backoff or _IDLE_SECONDS)

    def _next_step(self, loop: Loop, reader: Reader) -> float | None:
        try:
            now = reader.next_step()
            if now is None and (late := reader.overtaken()):
                loop.rewind(*late)
                now = reader.next_step()
            return now
        finally:
            while reader.gaps:
                loop.note_gap(reader.gaps.pop(0), self.folder)
                self._unsaved = True

    def _refresh_tables(self, loop: Loop) -> None:
        try:
            loop.schema().refresh_tables()
            self._meet("reading its side tables", None)
        except (InputError, OSError) as error:
            self._meet("reading its side tables", f"It keeps the side tables that it had. {error}")

    def _meet(self, task: str, obstacle: str | None) -> None:
        if obstacle != self._obstacles.get(task):
            self._obstacles[task] = obstacle
            progress.note(obstacle or f"It is {task} again.")
            if self._saved:
                self.folder.write_json(self.folder.status, self.status)

    def _step(self, loop: Loop, now: float) -> None:
        loop.step(now, self.folder)
        review_probation(loop, self.folder)
        self._unsaved = True

    def _finish(self, loop: Loop, end: float) -> None:
        """No later event can be out of order, so time runs on to the last one."""
        while loop.joiner.now is None or loop.joiner.now < end:
            self._step(loop, min(loop.joiner.next_boundary(), end))

    def _learn_the_rest(self, loop: Loop, end: float) -> None:
        """Late impressions wait from their arrival, and the guard may be in doubt, but no more is to come."""
        while loop.joiner.hash_queue.waiting or loop.joiner.impressions.next_due() < end:
            self._step(loop, loop.joiner.next_boundary())
        loop.learn_held(self.folder)

    def _obey(self, loop: Loop, reader: Reader) -> None:
        for path, command in mailbox.pending(self.folder):
            if path.name in loop.commands_done:
                command = mailbox.Reply(done="Done.")
            elif isinstance(command, Command):
                try:
                    command = mailbox.Reply(done=carry_out(command, loop, self.folder))
                except InputError as error:
                    command = mailbox.Reply(refused=str(error), by_gate=isinstance(error, GateError))
                loop.commands_done = [*loop.commands_done[-100:], path.name]
                self._checkpoint(loop, reader)
            mailbox.answer(self.folder, path, command)

    def _checkpoint(self, loop: Loop, reader: Reader) -> None:
        started, newest = time.monotonic(), loop.joiner.impressions.latest()
        loop.dead_letter_bytes = self.folder.append_dead_letters(reader.dead_letters, loop.dead_letter_bytes)
        reader.dead_letters.clear()
        with suppress(SourceDownError, GapError):
            newest = newest if self._obstacles.get("reading") else reader.newest()
        self._saved = _save(loop, self.folder, newest)
        self.folder.write_json(self.folder.status, self.status)
        self.after_checkpoint(loop)
        if self._registry and loop.joiner.now is not None:
            try:
                self._registry.publish(loop.model, loop.joiner.now)
                self._meet("publishing", None)
            except OSError as error:
                reason = without_secrets(str(error))
                self._meet("publishing", f"Cannot publish, and will try again with the next version: {reason}")
        self._saved_at, self._unsaved = time.monotonic(), False
        self._saving_took = self._saved_at - started


def _save(loop: Loop, folder: StateFolder, newest: float | None) -> dict[str, Any]:
    """Returns the status."""
    folder.settle()
    folder.commit_open_rows()
    file.write(folder.checkpoint, loop, private=True)
    folder.remove_all_but(loop.files())
    return status_of(loop, newest) | {"model": file.write(folder.model, loop.model, private=True), "running": False}


def send(state: PathLike, command: Command, patience: float = 120.0) -> str:
    """Have the stream carry out a command, or do it here if the stream is not running. Returns what was done."""
    folder = StateFolder(state)
    if not folder.checkpoint.exists():
        raise InputError(f"{state} holds no stream's state.")
    try:
        with folder:
            loop: Loop = folder.read_checkpoint(Loop)
            done = carry_out(command, loop, folder)
            folder.write_json(folder.status, _save(loop, folder, loop.joiner.impressions.latest()))
            return done
    except FolderInUseError:
        path, deadline = mailbox.post(folder, command), time.monotonic() + patience
    while (reply := mailbox.take_reply(path)) is None:
        if time.monotonic() > deadline:
            return "The stream is busy. It will carry this out at its next checkpoint."
        time.sleep(0.05)
    if reply.refused:
        raise (GateError if reply.by_gate else InputError)(reply.refused)
    return str(reply.done)
