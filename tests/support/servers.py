"""A real server in its own process, and requests for it."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
from services import free_port, wait_for

CONTEXT = {"site": 102, "visits": 3}
CANDIDATES = [{"item_id": n, "ad": f"ad{n}", "price": 2.0 + n} for n in range(8)]


@contextmanager
def running(*arguments, **environment):
    port = free_port()
    command = [sys.executable, "-m", "clickleaf", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | environment) as child:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:

                def ready():
                    assert child.poll() is None
                    try:
                        return client.get("/health/ready").is_success
                    except httpx.TransportError:
                        return False

                wait_for(ready, 180)
                client.child = child
                yield client
        finally:
            child.terminate()


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def rank(client, **fields):
    return client.post("/v1/rank", json={"request_id": "r", "context": CONTEXT, "candidates": CANDIDATES} | fields)
