"""Events on their way to a broker. Workers write them to local files, so that ranking never waits for the network."""

import heapq
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import msgspec

from clickleaf.join.transports import open_writer
from clickleaf.join.transports.base import SourceDownError
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import open_private, replacing, try_lock
from clickleaf.serve import instruments
from clickleaf.serve.event_files import remove_if_read, sizes_in

log = logging.getLogger("clickleaf")
_BATCH_BYTES = 4 << 20
_IDLE_SECONDS, _OUTAGE_SECONDS, _REFUSAL_SECONDS = 0.02, 1.0, 60.0


class _Stamp(msgspec.Struct):
    time: float = 0.0
    heartbeat: float = 0.0


class _Progress(msgspec.Struct):
    sent: dict[str, int] = {}
    """How many bytes of each file the broker has confirmed."""
    problem: str | None = None


class Spool:
    """One folder and its broker. Servers on one machine may share it: whichever has its lock sends for all."""

    def __init__(self, folder: Path, address: str) -> None:
        self.folder, self._writer = folder, open_writer(address)
        self._lock = open(folder / "lock", "w", opener=open_private)  # noqa: SIM115
        self._progress: _Progress | None = None
        """None while another server sends."""

    def _read_progress(self) -> _Progress:
        try:
            return msgspec.json.decode((self.folder / "progress").read_bytes(), type=_Progress)
        except OSError, msgspec.DecodeError:  # all is sent again, and the stream spots the repeats
            return _Progress()

    @property
    def problem(self) -> str | None:
        return (self._progress or self._read_progress()).problem

    def unsent_bytes(self) -> int:
        sent = (self._progress or self._read_progress()).sent
        return sum(size - sent.get(path.name, 0) for path, size in sizes_in(self.folder).items())

    def send(self) -> bool:
        """The oldest events. Returns whether that was all."""
        if self._progress is None and try_lock(self._lock):
            self._progress = self._read_progress()
        if (progress := self._progress) is None:
            return True
        sizes, messages, size = sizes_in(self.folder), [], 0
        sent = {path.name: progress.sent.get(path.name, 0) for path in sizes}
        with ExitStack() as files:
            unsent = [_lines(files.enter_context(p.open("rb")), sent[p.name]) for p in sizes if sizes[p] > sent[p.name]]
            for _, name, end, line in heapq.merge(*unsent):
                messages += [line] * bool(line)
                sent[name], size = end, size + len(line)
                if size > _BATCH_BYTES:
                    break
        if messages:
            self._deliver(messages, progress)
        if sent != progress.sent:
            progress.sent = sent
            self._save(progress)
        for path in sizes:
            remove_if_read(path, sent[path.name])
        return size <= _BATCH_BYTES

    def _deliver(self, messages: list[bytes], progress: _Progress) -> None:
        try:
            instruments.EVENTS_DROPPED.inc(self._writer.send(messages))
            progress.problem = None
        except (SourceDownError, InputError) as error:
            problem = f"Cannot write to {str(error).rstrip('.')}. Events wait in {self.folder}."
            if problem != progress.problem:
                log.error("events wait for the broker", extra={"fields": {"error": str(error)}})
                progress.problem = problem
                self._save(progress)
            raise

    def _save(self, progress: _Progress) -> None:
        with suppress(OSError), replacing(self.folder / "progress", private=True) as temporary:
            temporary.write_bytes(msgspec.json.encode(progress))


def _lines(events: IO[bytes], offset: int) -> Iterator[tuple[float, str, int, bytes]]:
    """Each whole line, after its time, its file and where it ends. A damaged one is empty."""
    events.seek(offset)
    name = Path(events.name).name
    while (line := events.readline()).endswith(b"\n"):
        offset += len(line)
        try:
            stamp = msgspec.json.decode(line, type=_Stamp)
        except msgspec.DecodeError, UnicodeError:
            stamp, line = _Stamp(), b""
            instruments.EVENTS_DROPPED.inc()
        yield stamp.time or stamp.heartbeat, name, offset, line[:-1]


def forward(spools: list[Spool], stopping: threading.Event) -> None:
    """Until `stopping` is set and all is sent, or the broker fails then.

    The spools come clicks first, and each must be empty before the next is sent: an impression that got ahead of its
    click would be learned as a negative.
    """
    while True:
        last, pause = stopping.is_set(), _IDLE_SECONDS
        try:
            if not all(spool.send() for spool in spools):
                continue
        except SourceDownError:
            pause = _OUTAGE_SECONDS
        except InputError:  # someone must mend it, and ranking goes on meanwhile
            pause = _REFUSAL_SECONDS
        except Exception:
            log.exception("forwarding failed")
            pause = _OUTAGE_SECONDS
        if last:
            return
        stopping.wait(pause)
