"""Immutable versions of the model in a folder or at a URL, with a file `latest` that names the newest."""

import tempfile
import uuid
from pathlib import Path
from typing import Any

from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import stores

LATEST = "latest"
_KEPT_VERSIONS = 20


class ModelRegistry:
    def __init__(self, address: str) -> None:
        from pyarrow import fs

        self._fs: Any = fs
        self.system, self.root = stores.locate(address)

    def publish(self, model: ClickModel, time: float) -> None:
        self.system.create_dir(self.root)
        with tempfile.TemporaryDirectory() as folder:
            version = model.snapshot().save(Path(folder, "model"))
            name = f"model-{int(time * 1000):014d}-{version}.clickleaf"
            self._put(name, Path(folder, "model").read_bytes())
        self._put(LATEST, name.encode())
        names = sorted(info.base_name for info in self.system.get_file_info(self._fs.FileSelector(self.root)))
        for old in [other for other in names if other.startswith("model-") and other != name][: 1 - _KEPT_VERSIONS]:
            self.system.delete_file(f"{self.root}/{old}")

    def _put(self, name: str, content: bytes) -> None:
        temporary = f"{self.root}/.{uuid.uuid4().hex}"
        with self.system.open_output_stream(temporary) as out:
            out.write(content)
        self.system.move(temporary, f"{self.root}/{name}")

    def find(self, version: str) -> str:
        listed = self.system.get_file_info(self._fs.FileSelector(self.root))
        for name in (info.base_name for info in listed if info.base_name.endswith(f"-{version}.clickleaf")):
            return str(name)
        raise FileNotFoundError(version)

    def get(self, name: str) -> bytes:
        with self.system.open_input_stream(f"{self.root}/{name}") as stream:
            return bytes(stream.read())
