"""The child process of `serve --learn`: the stream engine, on the files that the workers write."""

import logging
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from clickleaf.config.serving import ServerSettings
from clickleaf.join.event_format import ITEM, REQUEST
from clickleaf.runtime.errors import InputError, without_secrets
from clickleaf.runtime.parallel import die_with_parent, stop_on_signals
from clickleaf.serve.event_files import remove_if_read, sizes_in
from clickleaf.serve.instruments import log_as_json
from clickleaf.serve.status import LAST_ERROR
from clickleaf.stream.engine import Stream
from clickleaf.stream.loop import Loop

_KEPT_SECONDS = 3 * 3600


def main(folder: Path) -> None:
    die_with_parent()
    log_as_json()
    os.nice(5)
    settings = msgspec.json.decode((folder / "settings").read_bytes(), type=ServerSettings)
    folders = [sink.folder for sink in settings.sinks()]
    options: dict[str, Any] = {"key": (REQUEST, ITEM), "lookup": settings.lookup} | settings.learning
    if settings.then:  # it is then that of conversions
        options.pop("horizon", None)
    assert settings.state
    stream = Stream(settings.model, folders[0], folders[1], settings.state, publish=settings.publish, **options)
    stream.after_checkpoint = partial(_remove_old_events, folders)
    stop_on_signals(stream.stopping)
    try:
        stream.run()
    except (InputError, OSError) as error:
        logging.getLogger("clickleaf").error("the learner stopped", extra={"fields": {"error": str(error)}})
        with suppress(OSError):
            (folder / LAST_ERROR).write_text(without_secrets(str(error)))
        sys.exit(2)


def _remove_old_events(folders: list[Path], loop: Loop) -> None:
    """Those that the checkpoint has, once they are some hours old or take too much room."""
    for folder, cursors in zip(folders, (loop.joiner.impressions.cursors, loop.joiner.clicks.cursors), strict=True):
        excess = sum((sizes := sizes_in(folder)).values()) - loop.settings.disk_bytes / 8
        for path, size in sizes.items():
            if (excess > 0 or path.stat().st_mtime < time.time() - _KEPT_SECONDS) and path.name in cursors:
                excess -= size * remove_if_read(path, (cursors[path.name].position or [0])[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
