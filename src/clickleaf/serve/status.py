"""The private folder through which a server's processes share their settings and their status."""

import msgspec

FOLDER_VARIABLE = "CLICKLEAF_SERVE_FOLDER"
LAST_ERROR, DEMO_FIGURES = "learner-error", "demo-figures"


class ServerStatus(msgspec.Struct):
    """What the supervisor tells the workers."""

    version: str
    loaded_at: float
    started_at: float
    refused: str | None = None
    """Why the newest model was not taken."""
    learned_at: float | None = None
    """When the model last learned a row from a stream."""
    problem: str | None = None
    """What is wrong with the learner, or with storing and sending events."""
    spooled_bytes: int = 0
    stream: dict[str, object] = {}
    history: list[dict[str, float | None]] = []
