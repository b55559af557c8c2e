"""Clients that stall."""

import socket
import threading

import pytest
import uvicorn
from services import free_port, wait_for
from starlette.responses import Response

from clickleaf.serve import connections


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n"])
def test_a_client_that_stalls_is_dropped(sent, monkeypatch):
    monkeypatch.setattr(connections, "STALLED_SECONDS", 0.3)
    config = uvicorn.Config(Response(), port=free_port(), http=connections.Connection, lifespan="off", log_config=None)
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        with socket.create_connection(("127.0.0.1", config.port), timeout=20) as client:
            client.send(sent)
            assert client.recv(1) == b""
    finally:
        server.should_exit = True
        thread.join()
