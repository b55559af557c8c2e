"""The `serve` command."""

from typing import Any

from clickleaf.cli.options import ModelFile, flags, taking
from clickleaf.config.options import parse
from clickleaf.config.serving import ServerSettings


@taking(flags(ServerSettings))
def serve(model: ModelFile, **options: Any) -> None:
    """Score and rank over HTTP. A new MODEL file is swapped in by itself."""
    from clickleaf.serve import server

    server.serve(parse(ServerSettings, options | {"model": model}))
