"""From served traffic to a better model and back, on a real server."""

import json
import threading

import numpy as np
import pandas as pd
from helpers import timed
from servers import running
from services import wait_for

import clickleaf


class Visitors:
    """Whether they click depends on `mood`, which the first model does not know."""

    def __init__(self, client):
        self.client, self.statuses, self.served, self.stopping = client, set(), {}, threading.Event()
        self.thread = threading.Thread(target=self.visit)
        self.thread.start()

    def post(self, route, **message):
        reply = self.client.post(f"/v1/{route}", json=message)
        self.statuses.add(reply.status_code)
        return reply

    def visit(self):
        random = np.random.default_rng(0)
        while not self.stopping.wait(0.01):
            moods = random.choice(["keen", "cold"], 20).tolist()
            rows = [{"item_id": n, "ad": f"ad{n}", "price": 3.0, "mood": mood} for n, mood in enumerate(moods)]
            ranking = self.post("rank", context={"site": 102, "visits": 3}, candidates=rows).json()
            request, items = ranking["request_id"], ranking["items"]
            self.served |= {(request, item["item_id"]): item["p"] for item in items}
            shown = [{"item_id": item["item_id"], "position": slot} for slot, item in enumerate(items, 1)]
            for part in (shown[:12], shown[8:]):
                self.post("impression", request_id=request, items=part)
            for n in np.flatnonzero(random.random(20) < np.where(np.array(moods) == "keen", 0.6, 0.05)).tolist():
                self.post("click", request_id=request, item_id=n)


def test_the_whole_circle(log, tmp_path, cli):
    path, state, out = tmp_path / "model", tmp_path / "state", tmp_path / "served.parquet"
    clickleaf.train(timed(log), "click", time="time", recipe="online").save(path)
    clickleaf.train(timed(log).assign(click=1 - log["click"]), "click", time="time", recipe="trees").save(
        tmp_path / "bad"
    )
    with running("serve", path, "--learn", "--state", state, "--window", "1s", "--no-guard") as client:

        def model():
            return client.get("/v1/model").json()

        visitors = Visitors(client)
        try:
            wait_for(lambda: model()["stream"].get("impressions", 0) > 3000, 180)
            counts = json.loads(cli("state", "export", state, "--out", out, "--json")[1])
            rows = pd.read_parquet(out)
            assert (len(rows), rows["click"].sum(), counts["expired"]) == (counts["rows"], counts["clicks"], 0)
            assert rows["logged_p"].tolist() == [
                visitors.served[key] for key in zip(rows["request_id"], rows["item_id"], strict=True)
            ]
            assert set(rows["position"]) == set(range(1, 21))

            options = "--label", "click", "--time", "time", "--recipe", "online", "--ignore", "item_id"
            assert cli("train", out, *options, "--out", tmp_path / "new")[0] == 0
            assert set(clickleaf.load(tmp_path / "new").schema.required_features) == {
                "ad",
                "price",
                "site",
                "visits",
                "mood",
            }
            wait_for(lambda: model()["stream"]["impressions"] > counts["rows"] + 3000, 180)
            since = "--since", rows["time"].max().isoformat()
            assert cli("state", "export", state, "--out", tmp_path / "later.csv", *since)[0] == 0
            for name, status in (("bad", 3), ("new", 0)):
                assert (
                    cli("evaluate", tmp_path / name, tmp_path / "later.csv", "--against", path, "--gate")[0] == status
                )
                assert cli("state", "adopt", state, tmp_path / name)[0] == status
            wait_for(lambda: "mood" in model()["columns"])
            assert client.post(
                "/v1/predict", json={"rows": [{"ad": "a", "price": 1, "site": 1, "visits": 1}]}
            ).is_success
            assert "Undid the last adoption" in cli("state", "rollback", state)[1]
            wait_for(lambda: "mood" not in model()["columns"])
            (tmp_path / "bad").replace(path)
            wait_for(lambda: "The gate refuses" in (model()["refused"] or ""))
        finally:
            visitors.stopping.set()
            visitors.thread.join()
        wait_for(lambda: model()["stream"]["impressions"] == len(visitors.served))
    assert visitors.statuses == {200, 202}
    assert json.loads(cli("state", "export", state, "--out", out, "--json")[1])["rows"] == len(visitors.served)
