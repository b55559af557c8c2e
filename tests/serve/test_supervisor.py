"""New models, and learning from what was served."""

import threading
import uuid

import pytest
from helpers import timed
from servers import rank, running
from services import wait_for

import clickleaf
from clickleaf.stream.state.registry import ModelRegistry


def test_swaps_fail_no_request_and_bad_models_are_refused(model, log, tmp_path):
    path, replies, stop = tmp_path / "model", [], threading.Event()
    model.save(path)
    with running("serve", path, "--workers", 2) as client:

        def call():
            while not stop.wait(0.002):
                replies.append(rank(client))

        caller = threading.Thread(target=call)
        caller.start()
        try:
            version = clickleaf.train(log, "click", recipe="online").save(path)
            wait_for(lambda: replies and replies[-1].json()["model"] == version)
            path.write_bytes(path.read_bytes()[:-9])
            wait_for(lambda: "damaged" in (client.get("/v1/model").json()["refused"] or ""))
            clickleaf.train(log.assign(more=log["visits"]), "click", recipe="online").save(path)
            wait_for(lambda: "'more'" in (client.get("/v1/model").json()["refused"] or ""))
        finally:
            stop.set()
            caller.join()
        assert {reply.status_code for reply in replies} == {200}
        assert rank(client).json()["model"] == version


def test_following_and_pinning(model, log, tmp_path):
    model.save(tmp_path / "model")
    registry = ModelRegistry(str(tmp_path / "registry"))
    versions = []
    for moment, seed in enumerate((1, 2)):
        registry.publish(clickleaf.train(log, "click", recipe="online", seed=seed), moment)
        versions.append(registry.get("latest").decode().removesuffix(".clickleaf").rpartition("-")[2])
    for options, expected in (((), versions[1]), (("--pin", versions[0]), versions[0])):
        with running("serve", tmp_path / "model", "--follow", tmp_path / "registry", *options) as client:
            assert rank(client).json()["model"] == expected


def test_only_what_was_shown_is_learned_even_across_a_kill(log, tmp_path):
    clickleaf.train(timed(log), "click", time="time", label_delay="2s", trees=5).save(tmp_path / "model")
    arguments = "serve", tmp_path / "model", "--learn", "--state", tmp_path / "state"

    def status(client):
        return client.get("/v1/model").json()["stream"]

    with running(*arguments) as client:
        rank(client, request_id="forgotten", top=2)
        client.post(
            "/v1/click",
            json={
                "request_id": "forgotten",
                "item_id": rank(client, request_id="forgotten", top=2).json()["items"][0]["item_id"],
            },
        )
        wait_for(lambda: "/v1/impression" in (status(client).get("problem") or ""), 120)
        for n in range(10):
            first, second, _ = (item["item_id"] for item in rank(client, request_id=f"r{n}", top=3).json()["items"])
            assert (
                client.post("/v1/impression", json={"request_id": f"r{n}", "items": [second, first]}).status_code == 202
            )
            assert client.post("/v1/click", json={"request_id": f"r{n}", "item_id": str(first)}).status_code == 202
        rank(client, request_id="all", top=4, shown=True)
        client.child.kill()
    with running(*arguments) as client:
        wait_for(lambda: status(client).get("impressions") == 24, 120)
        found = status(client)
        assert (found["positives"], found["unshown"], found["problem"], found["dead_letters"]) == (10, 12, None, 0)
        wait_for(lambda: client.get("/v1/model").json()["rows"] == len(log) + 24)
    events = tmp_path / "state/events"
    report = clickleaf.join(events / "impressions", events / "clicks", "2s", tmp_path / "joined.jsonl", complete=True)
    assert (report.impressions, report.positives) == (24, 10)


@pytest.mark.parametrize("broker", ["kafka", "redis"])
def test_a_fleet_writes_to_a_broker_and_one_stream_learns(broker, model, request, tmp_path):
    model.save(tmp_path / "model")
    if broker == "kafka":
        home = request.getfixturevalue("kafka")[1]
    else:
        home = f"redis://:s3cret@127.0.0.1:{request.getfixturevalue('redis_server').port}"
    shown, clicked = (f"{home}/{name}-{uuid.uuid4().hex[:8]}" for name in ("shown", "clicked"))
    with running("serve", tmp_path / "model", "--impressions", shown, "--clicks", clicked) as client:
        for n in range(10):
            best = rank(client, request_id=n, top=2, shown=True).json()["items"][0]["item_id"]
            assert client.post("/v1/click", json={"request_id": n, "item_id": best}).status_code == 202
    stream = clickleaf.Stream(tmp_path / "model", shown, clicked, tmp_path / "state", key=("request_id", "item_id"))
    status = stream.run(until_end=True, complete=True)
    assert (status["impressions"], status["positives"], status["dead_letters"]) == (20, 10, 0)
