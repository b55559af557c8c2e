"""A server's upkeep: new models, heartbeats, the learner, the broker, and the status that tells of them all."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from clickleaf.config.serving import ServerSettings
from clickleaf.join.event_format import HEARTBEAT, REQUEST
from clickleaf.runtime.errors import without_secrets
from clickleaf.serve import instruments
from clickleaf.serve.event_files import EventFile
from clickleaf.serve.events import encode_lines
from clickleaf.serve.learner_process import LearnerProcess
from clickleaf.serve.models import Models
from clickleaf.serve.spool import Spool, forward
from clickleaf.serve.status import DEMO_FIGURES, ServerStatus
from clickleaf.stream.state.folder import StateFolder

log = logging.getLogger("clickleaf")
_HISTORY_POINTS, _HISTORY_SECONDS = 900, 2.0
_ROUND_SECONDS, _HEARTBEAT_SECONDS, _LAST_SEND_SECONDS = 0.1, 0.5, 10.0


@dataclass
class _Task:
    name: str
    run: Callable[[], None]
    every: float = 0.0
    due: float = 0.0
    failure: str | None = None


class Supervisor:
    def __init__(self, settings: ServerSettings, folder: Path) -> None:
        self.folder, self.status = folder, ServerStatus("", time.time(), time.time())
        self._latency, self._posted = np.zeros(2), b""
        files = [EventFile(sink.folder, sink.room) for sink in settings.sinks()]
        self._spools = [Spool(sink.folder, sink.broker) for sink in reversed(settings.sinks()) if sink.broker]
        self._learner = LearnerProcess(StateFolder(settings.state), folder) if settings.state else None
        self._tasks = [_Task("Storing events", lambda: _beat(files[0]), _HEARTBEAT_SECONDS)] if files else []
        self._tasks += [
            _Task("Looking for a new model", Models(settings, folder, self.status, self._post).look),
            _Task("Tending the learner", self._tend_learner),
            _Task("Noting figures", self._note_figures, _HISTORY_SECONDS),
            _Task("Posting the status", self._report),
        ]
        self._post()

    def run(self, stopping: threading.Event) -> None:
        """A task that fails stops no other, is named in the status, and is tried again."""
        sending = threading.Thread(target=forward, args=(self._spools, stopping), daemon=True)
        if self._spools:
            sending.start()
        while not stopping.wait(_ROUND_SECONDS):
            for task in (task for task in self._tasks if time.monotonic() >= task.due):
                task.due, failure = time.monotonic() + task.every, None
                try:
                    task.run()
                except Exception as error:
                    failure = f"{task.name} fails: {without_secrets(str(error))}"
                    if failure != task.failure:
                        log.exception("upkeep failed")
                task.failure = failure
        if self._learner:
            self._learner.stop()
        if self._spools:
            sending.join(_LAST_SEND_SECONDS)

    def _tend_learner(self) -> None:
        if self._learner:
            self.status.stream = self._learner.tend()

    def _note_figures(self) -> None:
        self.status.spooled_bytes = sum(spool.unsent_bytes() for spool in self._spools)
        samples = (s for metric in instruments.registry(lambda: self.status).collect() for s in metric.samples)
        totals = np.zeros(2)
        for sample in samples:
            if sample.labels.get("route") in ("/v1/rank", "/v1/predict", "/v2/models/infer") and sample.name.endswith(
                ("_sum", "_count")
            ):
                totals[int(sample.name.endswith("_count"))] += sample.value
        (seconds, requests), self._latency = (totals - self._latency).tolist(), totals
        figures = {name: self.status.stream.get(name) for name in ("recent_ne", "recent_calibration", "click_coverage")}
        point = {name: value if isinstance(value, float) else None for name, value in figures.items()} | {
            "time": time.time(),
            "latency_ms": 1000 * seconds / requests if requests else None,
            "model_age": time.time() - self.status.loaded_at,
            "tripped": float(self.status.stream.get("guard") in ("tripped", "paused")),
        }
        with suppress(OSError, msgspec.DecodeError):
            point |= msgspec.json.decode((self.folder / DEMO_FIGURES).read_bytes())
        self.status.history = [*self.status.history[1 - _HISTORY_POINTS :], point]

    def _report(self) -> None:
        problems = (
            self.status.stream.get("problem"),
            *(s.problem for s in self._spools),
            *(t.failure for t in self._tasks),
        )
        self.status.problem = " ".join(map(str, filter(None, problems))) or None
        self._post()

    def _post(self) -> None:
        if (status := msgspec.json.encode(self.status)) != self._posted:
            (temporary := self.folder / "status.temporary").write_bytes(status)
            temporary.replace(self.folder / "status")
            self._posted = status


def _beat(impressions: EventFile) -> None:
    """Windows must close in quiet hours too."""
    impressions.write(encode_lines([{REQUEST: uuid.uuid4().hex[:8], HEARTBEAT: time.time()}]))
