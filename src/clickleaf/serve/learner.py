"""The child process of `serve --learn`: the stream engine, on the files that the workers write."""

import logging
import os
import sys
from pathlib import Path

import msgspec

from clickleaf.config.serving import ServerSettings
from clickleaf.join.event_format import ITEM, REQUEST
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.parallel import die_with_parent, stop_on_signals
from clickleaf.serve.instruments import log_as_json
from clickleaf.stream.engine import Stream


def main(folder: Path) -> None:
    die_with_parent()
    log_as_json()
    os.nice(5)
    settings = msgspec.json.decode((folder / "settings").read_bytes(), type=ServerSettings)
    impressions, clicks = settings.sinks()
    assert settings.state and impressions and clicks
    stream = Stream(settings.model, impressions, clicks, settings.state, window=settings.window, key=(REQUEST, ITEM))
    stop_on_signals(stream.stopping)
    try:
        stream.run()
    except (InputError, OSError) as error:
        logging.getLogger("clickleaf").error("the learner stopped", extra={"fields": {"error": str(error)}})
        sys.exit(2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
