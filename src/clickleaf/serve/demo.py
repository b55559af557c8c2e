"""`clickleaf demo --live`: a learning server, and simulated users who click on what it ranks."""

import http.client
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.config.options import given, parse
from clickleaf.config.serving import ServerSettings
from clickleaf.runtime import progress
from clickleaf.serve.server import serve
from clickleaf.simulation.simulator import DAY, START, Simulator
from clickleaf.training.train import train

_WORLD = Simulator(days=1, click_rate=0.1, users=3000, ads=200, drift=0)
_CANDIDATES, _SHOWN = 8, 3


def live_demo(port: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": f"{folder}/model", "port": port, "state": f"{folder}/state", "learning": {"window": "2s"}}
        settings = parse(ServerSettings, given(options) | {"learn": True, "demo": True})
        progress.note("Training a first model on a little traffic, so that it has much left to learn.")
        log = pa.concat_tables(_WORLD.log(5000))
        train(log, "click", position="position", ignore="time,noise,noise_code", recipe="online").save(settings.model)
        address = f"http://127.0.0.1:{settings.port}/"
        progress.note(f"Open {address} to watch it learn and to break the click stream. Ctrl-C stops it.")
        serve(settings, partial(_visit, settings.port))


def _visit(port: int, folder: Path, stopping: threading.Event) -> None:
    random, connection = np.random.default_rng(), http.client.HTTPConnection("127.0.0.1", port, timeout=5)

    def post(route: str, message: dict[str, Any]) -> Any:
        connection.request("POST", f"/v1/{route}", msgspec.json.encode(message), {"Content-Type": "application/json"})
        return msgspec.json.decode(connection.getresponse().read() or b"{}")

    while not stopping.wait(0.004):
        user, site, device = (np.full(_CANDIDATES, random.integers(count)) for count in (_WORLD.users, 50, 3))
        ads = random.choice(_WORLD.ads, _CANDIDATES, replace=False)
        rows = pa.table(_WORLD.features(user, ads, site, device) | {"item_id": ads}).to_pylist()
        try:
            ranking = post("rank", {"candidates": rows, "top": _SHOWN, "shown": True})
            shown = [item["item_id"] for item in ranking.get("items", ())]
            p = _WORLD.true_p(
                user[0], shown or [0], START + DAY / 2, site[0], device[0], 1 + np.arange(max(len(shown), 1))
            )
            for ad, chance in zip(shown, p, strict=False):
                if random.random() < chance and not (folder / "broken").exists():
                    post("click", {"request_id": ranking["request_id"], "item_id": ad})
        except (OSError, http.client.HTTPException):  # the server is starting or stopping
            connection.close()
            time.sleep(0.2)
