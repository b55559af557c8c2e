"""The process that vets new models, hands them to the workers, and keeps the learner running."""

import logging
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from clickleaf.config.serving import ServerSettings
from clickleaf.data.readers.formats import is_sparse
from clickleaf.join.event_format import HEARTBEAT, REQUEST
from clickleaf.model import file
from clickleaf.model.click_model import ClickModel
from clickleaf.model.loading import load_versioned
from clickleaf.runtime.errors import InputError
from clickleaf.serve import instruments
from clickleaf.serve.sinks import FILE_SECONDS, open_sink
from clickleaf.serve.status import ServerStatus
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.state.registry import LATEST, ModelRegistry

log = logging.getLogger("clickleaf")
_HISTORY_POINTS, _HISTORY_SECONDS = 900, 2.0
_HEARTBEAT_SECONDS, _RESTART_SECONDS = 0.5, 5.0


class Supervisor:
    def __init__(self, settings: ServerSettings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self._state = StateFolder(settings.state) if settings.state else None
        self._registry = ModelRegistry(settings.follow) if settings.follow else None
        self._sink = open_sink(where) if (where := settings.sinks()[0]) else None
        self._learner: subprocess.Popen[bytes] | None = None
        self._seen: object = None
        self._needed: set[str] | None = None
        self._due = dict.fromkeys(("history", "heartbeat", "restart"), 0.0)
        self._latency, self._posted = np.zeros(2), b""
        self.status = ServerStatus("", time.time())
        if settings.shadow:
            file.write(folder / "shadow", _servable(settings.shadow)[0].snapshot(), pack=False)
        self._take(self._state.model if self._state and self._state.model.exists() else settings.model, first=True)
        self._look_for_model()
        if settings.pin and self.status.version != settings.pin:
            raise InputError(f"Cannot pin version {settings.pin}: the model is version {self.status.version}.")
        self._post()

    def _take(self, path: Path | str, first: bool = False) -> None:
        model, version = _servable(path)
        if version == self.status.version or (self.settings.pin not in (None, version) and not first):
            return
        needed = set(model.schema.required_features)
        if self._needed is not None and not needed <= self._needed:
            raise InputError(
                f"It needs {sorted(needed - self._needed)[0]!r}, which callers do not send. Restart to serve it."
            )
        assert model.probe is not None
        probe = model.read(model.probe)
        if not np.isfinite(model.score(probe)).all():
            raise InputError(f"{path} predicts values that are not finite.")
        if self.settings.explore:
            model.spread(probe, steady=True)
        file.write(self.folder / version, model.snapshot(), pack=False)
        old, self._needed = self.status.version, self._needed or needed
        self.status.version, self.status.loaded_at = version, time.time()
        self._post()
        if old:
            (self.folder / old).unlink()  # workers keep what they have mapped
        log.info("model loaded", extra={"fields": {"model": version}})

    def _look_for_model(self) -> None:
        try:
            if self._registry:
                name = (
                    self._registry.find(self.settings.pin) if self.settings.pin else self._registry.get(LATEST).decode()
                )
                path, seen = self.folder / "download", name
            else:
                path = self._state.model if self._state else Path(self.settings.model)
                seen = str((path.stat().st_ino, path.stat().st_mtime_ns, path.stat().st_size))
            if seen == self._seen:
                return
            if self._registry:
                path.write_bytes(self._registry.get(name))
        except OSError:  # nothing is published yet, or its home is out of reach for now
            return
        self._seen, self.status.refused = seen, None
        try:
            self._take(path)
        except (InputError, OSError) as error:
            self.status.refused = str(error)
            log.error("model refused", extra={"fields": {"error": str(error), "model": self.status.version}})

    def _is_due(self, what: str, every: float) -> bool:
        due = time.monotonic() >= self._due[what]
        if due:
            self._due[what] = time.monotonic() + every
        return due

    def supervise(self) -> None:
        """One round of everything. Called several times a second."""
        self._look_for_model()
        if self._sink and self._is_due("heartbeat", _HEARTBEAT_SECONDS):  # windows must close in quiet hours too
            self._sink.write([{REQUEST: uuid.uuid4().hex[:8], HEARTBEAT: time.time()}])
        if self._state:
            self._supervise_learner(self._state)
        if self._is_due("history", _HISTORY_SECONDS):
            self._note_figures()
        self._post()

    def _supervise_learner(self, state: StateFolder) -> None:
        with suppress(FileNotFoundError):
            self.status.stream = msgspec.json.decode(state.status.read_bytes())
        if self._learner and self._learner.poll() is not None and not self.status.stream.get("problem"):
            self.status.stream["problem"] = f"The learner stopped with status {self._learner.returncode}. See the log."
        if (not self._learner or self._learner.poll() is not None) and self._is_due("restart", _RESTART_SECONDS):
            self._learner = subprocess.Popen([sys.executable, "-m", "clickleaf.serve.learner", str(self.folder)])
        learned = self.status.stream.get("event_time")
        for path in state.path.glob("events/*/*.jsonl"):
            if isinstance(learned, float) and (int(path.name.partition("-")[0]) + 3) * FILE_SECONDS < learned:
                path.unlink()

    def _note_figures(self) -> None:
        samples = (s for metric in instruments.registry(lambda: self.status).collect() for s in metric.samples)
        totals = np.zeros(2)
        for sample in samples:
            if sample.labels.get("route") in ("/v1/rank", "/v1/predict") and sample.name.endswith(("_sum", "_count")):
                totals[int(sample.name.endswith("_count"))] += sample.value
        (seconds, requests), self._latency = (totals - self._latency).tolist(), totals
        figures = {name: self.status.stream.get(name) for name in ("recent_ne", "recent_calibration", "click_coverage")}
        point = {name: value if isinstance(value, float) else None for name, value in figures.items()} | {
            "time": time.time(),
            "latency_ms": 1000 * seconds / requests if requests else None,
            "model_age": time.time() - self.status.loaded_at,
            "tripped": float(self.status.stream.get("guard") in ("tripped", "paused")),
        }
        self.status.history = [*self.status.history[1 - _HISTORY_POINTS :], point]

    def _post(self) -> None:
        if (status := msgspec.json.encode(self.status)) != self._posted:
            (temporary := self.folder / "status.temporary").write_bytes(status)
            temporary.replace(self.folder / "status")
            self._posted = status

    def stop(self) -> None:
        if self._learner:
            self._learner.terminate()
            self._learner.wait()


def _servable(path: Path | str) -> tuple[ClickModel, str]:
    model, version = load_versioned(path)
    if not isinstance(model, ClickModel) or model.probe is None or is_sparse(model.config.format):
        raise InputError(f"{path} cannot be served: a server takes a click model that was trained on named columns.")
    return model, version
