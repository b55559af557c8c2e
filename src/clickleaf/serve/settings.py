"""A server's options, and the private folder through which its processes share them."""

import ipaddress
import os
from pathlib import Path

import msgspec

FOLDER_VARIABLE = "CLICKLEAF_SERVE_FOLDER"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/serving.md describes each."""

    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    catalog: str | None = None
    shortlist: int = 1500
    explore: bool = False
    state: str | None = None
    window: str | None = None
    impressions: str | None = None
    clicks: str | None = None
    follow: str | None = None
    pin: str | None = None
    shadow: str | None = None
    demo: bool = False

    @property
    def private(self) -> bool:
        return is_loopback(self.host)

    def sinks(self) -> tuple[str | None, str | None]:
        """Where impressions and clicks are written."""
        if self.state:
            return str(Path(self.state, "events", "impressions")), str(Path(self.state, "events", "clicks"))
        return self.impressions, self.clicks


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def token() -> str:
    return os.environ.get("CLICKLEAF_TOKEN", "")


class Board(msgspec.Struct):
    """What the supervisor tells the workers."""

    version: str
    loaded_at: float
    refused: str | None = None
    """Why the newest model was not taken."""
    stream: dict[str, object] = {}
    history: list[dict[str, float | None]] = []
