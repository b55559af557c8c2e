"""The options of a server."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated

import msgspec

from clickleaf.config.options import option
from clickleaf.config.streaming import WINDOW

SHORTLIST = 1500


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    host: Annotated[str, option("H", "Any address but loopback needs a token in CLICKLEAF_TOKEN.")] = "127.0.0.1"
    port: Annotated[int, option("N", "The port to listen on.", ge=1, le=65535)] = 8000
    workers: Annotated[int, option("N", "Processes. They share one copy of the model.", ge=1)] = 1
    catalog: Annotated[str, option("FILE", "Items by item_id, with their features and perhaps a bid.")] | None = None
    shortlist: Annotated[int, option("N", "How many items the full model scores.", ge=1)] = SHORTLIST
    explore: Annotated[bool, option("", "Order by Thompson sampling.")] = False
    learn: Annotated[bool, option("", "Learn from the clicks posted here.")] = False
    state: Annotated[str, option("DIR", "Where --learn keeps events and its model.")] | None = None
    window: Annotated[str, WINDOW] | None = None
    impressions: Annotated[str, option("SINK", "A folder or broker address for ranked items.")] | None = None
    clicks: Annotated[str, option("SINK", "A folder or broker address for clicks and confirmations.")] | None = None
    follow: Annotated[str, option("URL", "Serve what `stream --publish` puts here.")] | None = None
    pin: Annotated[str, option("VERSION", "Serve this version, and no newer one.")] | None = None
    shadow: Annotated[str, option("MODEL", "Also score with this model, for comparison only.")] | None = None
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
