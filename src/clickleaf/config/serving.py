"""The options of a server."""

import hashlib
import ipaddress
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from clickleaf.config.options import DURATION, option
from clickleaf.config.training import Lookups
from clickleaf.runtime.errors import without_secrets

SHORTLIST = 1500
CONVERSIONS = "conversions"


class Sink(NamedTuple):
    folder: Path
    broker: str | None = None
    room: float | None = None
    """The bytes that may wait for the broker."""


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    name: (
        Annotated[str, option("NAME", "What the model is called, whatever its version. Default: its file's.")] | None
    ) = None
    host: Annotated[str, option("H", "Any address but loopback needs a token in CLICKLEAF_TOKEN.")] = "127.0.0.1"
    port: Annotated[int, option("N", "The port to listen on.", ge=1, le=65535)] = 8000
    socket: Annotated[str, option("PATH", "Listen on this Unix socket, and on no port.")] | None = None
    deadline: Annotated[float, option(DURATION, "Drop a request to score that has taken this long.")] | None = None
    workers: Annotated[int, option("N", "Processes. They share one copy of the model.", ge=1)] = 1
    then: Annotated[str, option("MODEL", "A model of conversions after a click. Scores take in both.")] | None = None
    catalog: Annotated[str, option("FILE", "Items by item_id, with their features and perhaps a bid.")] | None = None
    lookup: Lookups = ()
    shortlist: Annotated[int, option("N", "How many items the full model scores.", ge=1)] = SHORTLIST
    explore: Annotated[bool, option("", "Order by Thompson sampling.")] = False
    learn: Annotated[bool, option("", "Learn from the clicks posted here.")] = False
    state: Annotated[str, option("DIR", "Where --learn keeps events and its model.")] | None = None
    learning: dict[str, Any] = {}
    """The options of `stream`, for --learn."""
    publish: Annotated[str, option("URL", "With --learn, a folder or URL for other servers to follow.")] | None = None
    impressions: Annotated[str, option("SINK", "A folder or broker address for ranked items.")] | None = None
    clicks: Annotated[str, option("SINK", "A folder or broker address for clicks and confirmations.")] | None = None
    spool: Annotated[str, option("DIR", "Where events wait for a broker. Default: in ~/.local/state.")] | None = None
    spool_size: Annotated[float, option("GB", "How much may wait there, of impressions and of clicks.", gt=0)] = 4.0
    follow: Annotated[str, option("URL", "Serve what `stream --publish` puts here.")] | None = None
    pin: Annotated[str, option("VERSION", "Serve this version, and no newer one.")] | None = None
    shadow: Annotated[str, option("MODEL", "Also score with this model, for comparison only.")] | None = None
    demo: bool = False
    follows_clicks: bool = False
    """These are the settings of a `then` model."""

    @property
    def private(self) -> bool:
        return bool(self.socket) or is_loopback(self.host)

    def of_conversions(self) -> ServerSettings | None:
        """The `then` model is kept and taught like the first, on its own events. A click confirms its row."""
        if not self.then:
            return None
        homes = {name: _within(getattr(self, name), CONVERSIONS) for name in ("state", "publish", "follow")}
        own = dict.fromkeys(("then", "name", "pin", "shadow", "impressions", "clicks"))
        learning = self.learning | {"late_outcomes": True}
        return msgspec.structs.replace(
            self, model=self.then, explore=False, learning=learning, follows_clicks=True, **own | homes
        )

    def sinks(self) -> list[Sink]:
        """Where impressions and clicks are written, if they are."""
        if self.state:
            return [Sink(Path(self.state, "events", side)) for side in ("impressions", "clicks")]
        return [self._sink(address) for address in (self.impressions, self.clicks) if address]

    def _sink(self, address: str) -> Sink:
        if "://" not in address:
            return Sink(Path(address))
        name = hashlib.sha256(without_secrets(address).encode()).hexdigest()[:16]
        return Sink(Path(self.spool or own_folder() / "spool", name), address, self.spool_size * 2**30)


def _within(address: str | None, name: str) -> str | None:
    path, mark, query = (address or "").partition("?")
    return address and f"{path.rstrip('/')}/{name}{mark}{query}"


def own_folder() -> Path:
    """For what a server keeps between runs. A container may have no home to write in."""
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111
    if home.is_absolute() and os.access(next(path for path in (home, *home.parents) if path.exists()), os.W_OK):
        return home / "clickleaf"
    return Path(tempfile.gettempdir(), f"clickleaf-state-{os.getuid()}")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def token() -> str:
    return os.environ.get("CLICKLEAF_TOKEN", "")
