"""Keeping the learner's process running, and saying when it is not."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from clickleaf.serve.status import LAST_ERROR
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.status import read_status

_RESTART_SECONDS, _PROVEN_SECONDS, _HUNG_SECONDS, _STOPPING_SECONDS = 5.0, 15.0, 60.0, 15.0


class LearnerProcess:
    def __init__(self, state: StateFolder, folder: Path) -> None:
        """`folder` is the server's."""
        self._state, self._folder = state, folder
        self._child: subprocess.Popen[bytes] | None = None
        self._started_at = -_RESTART_SECONDS
        self._deaths, self._cause = 0, ""
        """Since it last ran for long."""

    def tend(self) -> dict[str, Any]:
        """Returns the stream's status."""
        lived = time.monotonic() - self._started_at
        if self._child and self._child.poll() is not None:
            self._note_death(self._child.returncode)
        elif self._child and min(lived, self._state.seconds_since_pulse()) > _HUNG_SECONDS:
            self._child.kill()
        if not self._child and lived > _RESTART_SECONDS:
            self._started_at, lived = time.monotonic(), 0.0
            self._child = subprocess.Popen([sys.executable, "-m", "clickleaf.serve.learner", str(self._folder)])
        status = read_status(self._state)
        running = self._child and status.get("running")
        if running and lived > _PROVEN_SECONDS:
            self._deaths = 0
        if self._deaths > bool(running):
            what = f"has died {self._deaths} times in a row" if self._deaths > 1 else "died"
            return status | {"problem": f"The learner {what}, and is being restarted. {self._cause}"}
        if not running:  # what the last one left is no longer so
            return status | {"problem": "The learner has not started." if lived > _HUNG_SECONDS else None}
        return status

    def _note_death(self, status: int) -> None:
        self._child, self._deaths, self._cause = None, self._deaths + 1, f"Its status was {status}: see the log."
        with suppress(OSError):
            self._cause = (self._folder / LAST_ERROR).read_text()
            (self._folder / LAST_ERROR).unlink()

    def stop(self) -> None:
        """Killing it loses nothing, only the work since its last checkpoint."""
        if self._child:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_STOPPING_SECONDS)
            self._child.kill()
            self._child.wait()
