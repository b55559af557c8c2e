"""The private folder through which a server's processes share their settings and their status."""

import msgspec

FOLDER_VARIABLE = "CLICKLEAF_SERVE_FOLDER"


class ServerStatus(msgspec.Struct):
    """What the supervisor tells the workers."""

    version: str
    loaded_at: float
    refused: str | None = None
    """Why the newest model was not taken."""
    stream: dict[str, object] = {}
    history: list[dict[str, float | None]] = []
