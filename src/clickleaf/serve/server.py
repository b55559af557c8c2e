"""Starting and stopping a server."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from clickleaf.config.serving import CONVERSIONS, ServerSettings, token
from clickleaf.runtime.errors import InputError, needs_extra
from clickleaf.serve.status import FOLDER_VARIABLE
lazy from clickleaf.config.streaming import StreamSettings
lazy from clickleaf.config.training import Config
lazy from clickleaf.serve.catalog import Catalog
lazy from clickleaf.stream.commands import learning_model
lazy from clickleaf.stream.state.folder import StateFolder

_MOST_CONNECTIONS = 4096
log = logging.getLogger("clickleaf")


def serve(settings: ServerSettings, alongside: Callable[[Path, threading.Event], None] | None = None) -> None:
    """Until a signal stops it. Once it answers, `alongside` runs on a thread, with its folder and stop flag."""
    _check(settings)
    with tempfile.TemporaryDirectory(prefix="clickleaf-") as name, _unix_socket(settings.socket) as descriptor:
        folder, stopping = Path(name), threading.Event()
        by_folder = {folder: settings} | ({folder / CONVERSIONS: then} if (then := settings.of_conversions()) else {})
        for home, own in by_folder.items():
            home.mkdir(exist_ok=True)
            (home / "settings").write_bytes(msgspec.json.encode(own))
        (folder / "metrics").mkdir()
        os.environ |= {FOLDER_VARIABLE: name, "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics")}
        with needs_extra("serve"):  # after the environment is set: prometheus-client reads it on import
            import uvicorn

            from clickleaf.serve import app, connections, instruments, supervisor

        instruments.log_as_json()
        supervisors = [supervisor.Supervisor(own, home) for home, own in by_folder.items()]

        def once_up() -> None:
            while not _answers(settings):
                if stopping.wait(0.05):
                    return
            log.info(
                "serving", extra={"fields": {"url": settings.socket or f"http://{settings.host}:{settings.port}/"}}
            )
            if alongside:
                alongside(folder, stopping)

        threads = [threading.Thread(target=one.run, args=(stopping,)) for one in supervisors]
        threads.append(threading.Thread(target=once_up))
        # One worker is made here, so that bad input is an error message. Uvicorn makes several by name.
        application = app.create() if settings.workers == 1 else "clickleaf.serve.app:create"
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on once it has drained
        for thread in threads:
            thread.start()
        try:
            uvicorn.run(
                application,
                factory=settings.workers > 1,
                host=settings.host,
                port=settings.port,
                fd=descriptor,
                workers=settings.workers,
                http=connections.Connection,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                loop="asyncio",  # uvloop accepts one connection a turn, which hides a queue in the kernel
                limit_concurrency=_MOST_CONNECTIONS,
                timeout_worker_healthcheck=120,  # a first start compiles
            )
        finally:
            stopping.set()
            for thread in threads:
                thread.join()


@contextmanager
def _unix_socket(path: str | None) -> Iterator[int | None]:
    """For its owner and group. One that a dead server left is replaced."""
    if not path:
        yield None
        return
    if Path(path).is_socket() and not _answers(ServerSettings(model="", socket=path)):
        Path(path).unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(path)
        except OSError as error:
            raise InputError(f"Cannot listen at {path}: {error.strerror or error}.") from None
        try:
            Path(path).chmod(0o660)
            yield listener.fileno()
        finally:
            Path(path).unlink(missing_ok=True)


def _answers(settings: ServerSettings) -> bool:
    try:
        if settings.socket:
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(settings.socket)
            return True
        socket.create_connection((settings.host, settings.port), timeout=1).close()
    except OSError:
        return False
    return True


def _check(settings: ServerSettings) -> None:
    if not settings.private and not token():
        raise InputError(
            f"Listening on {settings.host} needs a token in CLICKLEAF_TOKEN: whoever posts clicks steers the model."
        )
    if settings.learn != bool(settings.state):
        raise InputError("--learn and --state go together.")
    if not settings.learn and (settings.publish or settings.learning.keys() - {"window"}):
        raise InputError(f"--{next(iter(settings.learning.keys() - {'window'}), 'publish')} needs --learn.")
    if bool(settings.impressions) != bool(settings.clicks):
        raise InputError("Give both --impressions and --clicks.")
    if settings.state and (settings.impressions or settings.follow):
        raise InputError("--learn keeps its own events and model, so it cannot go with --impressions or --follow.")
    if settings.catalog and settings.workers > 1:
        Catalog(settings.catalog)
    if settings.state:
        with StateFolder(settings.state) as folder:
            config = Config() if folder.checkpoint.exists() else learning_model(settings.model).config
        StreamSettings.of(config, **settings.learning)
    if then := settings.of_conversions():
        _check(then if settings.learn else msgspec.structs.replace(then, learning={}))
