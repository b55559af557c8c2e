"""Immutable versions of the model in a folder or at a URL, with a file `latest` that names the newest."""

import re
import tempfile
import uuid
from pathlib import Path
from typing import Any

lazy from pyarrow import fs

from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import stores

LATEST = "latest"
_VERSION = re.compile(r"model-(\d{14})-([0-9a-f]{16})\.clickleaf")
_HOUR, _ALL_KEPT, _HOURLY_KEPT = 3600, 3 * 3600, 7 * 86_400


class ModelRegistry:
    def __init__(self, address: str) -> None:
        self._fs: Any = fs
        self.system, self.root = stores.locate(address)

    def publish(self, model: ClickModel, time: float) -> None:
        self.system.create_dir(self.root)
        with tempfile.TemporaryDirectory() as folder:
            version = model.snapshot().save(Path(folder, "model"))
            name = f"model-{int(time * 1000):014d}-{version}.clickleaf"
            self._put(name, Path(folder, "model").read_bytes())
        self._put(LATEST, name.encode())
        self._prune(time, name)

    def _names(self) -> list[str]:
        return sorted(info.base_name for info in self.system.get_file_info(self._fs.FileSelector(self.root)))

    def _prune(self, now: float, latest: str) -> None:
        """All of the last hours stay, the first of each hour for a week, and any that a server has pinned."""
        names, hours = self._names(), set()
        for found in filter(None, map(_VERSION.fullmatch, names)):
            time = int(found[1]) / 1000
            first_of_hour = time // _HOUR not in hours
            hours.add(time // _HOUR)
            expired = now - time > (_HOURLY_KEPT if first_of_hour else _ALL_KEPT)
            if expired and found[0] != latest and f"pinned-{found[2]}" not in names:
                self.system.delete_file(f"{self.root}/{found[0]}")

    def pin(self, version: str) -> None:
        """It then stays until someone removes this mark."""
        self._put(f"pinned-{version}", b"")

    def _put(self, name: str, content: bytes) -> None:
        temporary = f"{self.root}/.{uuid.uuid4().hex}"
        with self.system.open_output_stream(temporary) as out:
            out.write(content)
        self.system.move(temporary, f"{self.root}/{name}")

    def find(self, version: str) -> str:
        for name in (name for name in self._names() if name.endswith(f"-{version}.clickleaf")):
            return name
        raise FileNotFoundError(version)

    def get(self, name: str) -> bytes:
        with self.system.open_input_stream(f"{self.root}/{name}") as stream:
            return bytes(stream.read())
