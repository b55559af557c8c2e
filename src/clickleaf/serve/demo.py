"""`clickleaf demo --live`: a learning server, and simulated users who click on what it ranks."""

import http.client
import tempfile
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.config.options import given, parse
from clickleaf.config.serving import ServerSettings
from clickleaf.metrics import entropy, log_loss
from clickleaf.model.model import Model
from clickleaf.runtime import progress
from clickleaf.serve.server import serve
from clickleaf.serve.status import DEMO_FIGURES
from clickleaf.simulation.simulator import DAY, START, Simulator
from clickleaf.training.train import train

_WORLD = Simulator(days=1, click_rate=0.1, users=300, ads=200, drift=0, position_bias=0)
_CANDIDATES, _SHOWN = 8, 6
_SCORED_ROWS, _FIGURE_SECONDS = 15_000, 1.0


def live_demo(port: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": f"{folder}/demo", "port": port, "state": f"{folder}/state", "learning": {"window": "2s"}}
        settings = parse(ServerSettings, given(options) | {"learn": True, "demo": True})
        progress.note("Training a first model on a little traffic, so that it has much left to learn.")
        log = pa.concat_tables(_WORLD.log(1000))
        frozen = train(log, "click", ignore="time,position,noise,noise_code", recipe="online", rate=0.15)
        frozen.save(settings.model)
        serve(settings, partial(_visit, settings.port, frozen))


def _visit(port: int, frozen: Model, folder: Path, stopping: threading.Event) -> None:
    """The users know their own clicks, so they can score both models even while the click stream is broken."""
    progress.note(f"Open http://127.0.0.1:{port}/ to watch it learn and to break the click stream. Ctrl-C stops it.")
    random, connection = np.random.default_rng(), http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    outcomes, due = deque[tuple[float, float, float]](maxlen=_SCORED_ROWS), 0.0

    def post(route: str, message: dict[str, Any]) -> Any:
        connection.request("POST", f"/v1/{route}", msgspec.json.encode(message), {"Content-Type": "application/json"})
        return msgspec.json.decode(connection.getresponse().read() or b"{}")

    while not stopping.wait(0.004):
        user, site, device = (np.full(_CANDIDATES, random.integers(count)) for count in (_WORLD.users, 50, 3))
        ads = random.choice(_WORLD.ads, _CANDIDATES, replace=False)
        rows = pa.table(_WORLD.features(user, ads, site, device) | {"item_id": ads}).to_pylist()
        clicked = random.random(_CANDIDATES) < _WORLD.true_p(user, ads, START + DAY / 2, site, device)
        known = dict(zip(ads.tolist(), zip(clicked.tolist(), frozen.predict(rows).tolist(), strict=True), strict=True))
        try:
            ranking = post("rank", {"candidates": rows, "top": _SHOWN, "shown": True})
            for item in ranking.get("items", ()):
                outcomes.append((*known[item["item_id"]], item["p"]))
                if outcomes[-1][0] and not (folder / "broken").exists():
                    post("click", {"request_id": ranking["request_id"], "item_id": item["item_id"]})
        except OSError, http.client.HTTPException:  # the server is stopping
            connection.close()
        if time.monotonic() > due and len(outcomes) > _SCORED_ROWS / 10:
            due, (clicks, *both) = time.monotonic() + _FIGURE_SECONDS, np.array(outcomes).T
            scores = [log_loss(p, clicks, np.ones(len(p))) / entropy(clicks.mean()) for p in both]
            (folder / DEMO_FIGURES).write_bytes(msgspec.json.encode({"frozen_ne": scores[0], "learning_ne": scores[1]}))
