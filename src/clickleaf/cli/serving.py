"""The `serve` command."""

from typing import Any

from clickleaf.cli.options import ModelFile, flags, taking
from clickleaf.config.options import parse
from clickleaf.config.serving import ServerSettings
from clickleaf.config.streaming import StreamSettings
lazy from clickleaf.serve import server

_SERVING = {name: option._replace(section=None) for name, option in flags(ServerSettings).items()}
_LEARNING = {name: o._replace(section="With --learn") for name, o in flags(StreamSettings).items() if name != "lookup"}


@taking(_SERVING | _LEARNING)
def serve(model: ModelFile, **options: Any) -> None:
    """Score and rank over HTTP. A new MODEL file is swapped in by itself."""
    learning = {name: options.pop(name) for name in _LEARNING if name in options}
    server.serve(parse(ServerSettings, options | {"model": model, "learning": learning}))
