"""The `serve` command."""

from typing import Annotated, Any

import typer

from clickleaf.cli.options import ModelFile
from clickleaf.errors import InputError


def _text(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def serve(
    model: ModelFile,
    host: Annotated[str, _text("H", "Any address but loopback needs a token in CLICKLEAF_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N")] = 8000,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Processes. They share one copy of the model.")] = 1,
    catalog: Annotated[str | None, _text("FILE", "Items by item_id, with their features and perhaps a bid.")] = None,
    shortlist: Annotated[int, typer.Option(min=1, metavar="N", help="How many items the full model scores.")] = 1500,
    explore: Annotated[bool, typer.Option("--explore", help="Order by Thompson sampling.")] = False,
    learn: Annotated[bool, typer.Option("--learn", help="Learn from the clicks posted here.")] = False,
    state: Annotated[str | None, _text("DIR", "Where --learn keeps events and its model.")] = None,
    window: Annotated[
        str | None, _text("DURATION", "How long to wait for a click. Default: the label delay, or 10m.")
    ] = None,
    impressions: Annotated[str | None, _text("SINK", "A folder or broker address for ranked items.")] = None,
    clicks: Annotated[str | None, _text("SINK", "A folder or broker address for clicks and confirmations.")] = None,
    follow: Annotated[str | None, _text("URL", "Serve what `stream --publish` puts here.")] = None,
    pin: Annotated[str | None, _text("VERSION", "Serve this version, and no newer one.")] = None,
    shadow: Annotated[str | None, _text("MODEL", "Also score with this model, for comparison only.")] = None,
) -> None:
    """Score and rank over HTTP. A new MODEL file is swapped in by itself."""
    from clickleaf.serve import server
    from clickleaf.serve.settings import Settings

    if learn != bool(state):
        raise InputError("--learn and --state go together.")
    ranking: dict[str, Any] = {"catalog": catalog, "shortlist": shortlist, "explore": explore}
    events: dict[str, Any] = {"state": state, "window": window, "impressions": impressions, "clicks": clicks}
    versions: dict[str, Any] = {"follow": follow, "pin": pin, "shadow": shadow}
    server.serve(Settings(model=str(model), host=host, port=port, workers=workers, **ranking, **events, **versions))
