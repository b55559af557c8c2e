"""New models, and learning from what was served."""

import os
import re
import shutil
import signal
import socket
import threading
import uuid
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import timed
from servers import rank, running
from services import free_port, wait_for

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
    shutil.rmtree(tmp_path / "registry")
    with running("serve", tmp_path / "model", "--follow", tmp_path / "registry", "--pin", versions[0]) as client:
        assert rank(client).json()["model"] == versions[0]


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


def metric(client, name):
    return float(re.search(rf"^clickleaf_{name} (\S+)", client.get("/metrics").text, re.MULTILINE)[1])


def test_ranking_goes_on_and_nothing_is_lost_while_the_broker_is_down(model, redis_server, tmp_path):
    model.save(tmp_path / "model")
    sinks = [f"redis://:s3cret@127.0.0.1:{redis_server.port}/{name}" for name in ("shown", "clicked")]
    arguments = (
        "serve",
        tmp_path / "model",
        "--impressions",
        sinks[0],
        "--clicks",
        sinks[1],
        "--spool",
        tmp_path / "spool",
    )
    redis_server.stop()
    with running(*arguments) as client:
        for n in range(10):
            best = rank(client, request_id=n, top=2, shown=True).json()["items"][0]["item_id"]
            assert client.post("/v1/click", json={"request_id": n, "item_id": best}).status_code == 202
        wait_for(lambda: metric(client, "stream_problem"))
        for route in ("live", "ready"):
            health = client.get(f"/health/{route}")
            assert (health.status_code, "Cannot write to redis" in health.text, "s3cret" in health.text) == (
                200,
                True,
                False,
            )
        client.child.kill()
    with running(*arguments) as client:
        redis_server.start()
        wait_for(lambda: redis_server.client.xlen("clicked") == 10 and not metric(client, "stream_problem"))
    status = clickleaf.Stream(tmp_path / "model", *sinks, tmp_path / "state").run(until_end=True, complete=True)
    assert (status["impressions"], status["positives"]) == (20, 10)
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "spool").rglob("*"))


def test_a_full_spool_costs_impressions_and_no_ranking(model, tmp_path):
    model.save(tmp_path / "model")
    home = f"redis://127.0.0.1:{free_port()}"
    options = "--impressions", f"{home}/i", "--clicks", f"{home}/c", "--spool", tmp_path / "spool", "--spool-size", 5e-5
    with running("serve", tmp_path / "model", *options) as client:
        assert all(rank(client, request_id=n).is_success for n in range(100))
        assert metric(client, "events_dropped_total") > 400
    assert sum(path.stat().st_size for path in (tmp_path / "spool").rglob("*.jsonl")) < 60_000


def test_a_learning_server_on_a_bad_day(log, tmp_path, cli):
    path, state = tmp_path / "model", tmp_path / "state"
    clickleaf.train(log, "click", recipe="online").save(path)
    options = "--learn", "--state", state, "--window", "1s", "--no-guard", "--publish", tmp_path / "published"
    with running("serve", path, *options) as client:

        def status():
            return client.get("/v1/model").json()

        (state / "events/impressions/notes.jsonl").write_text("stray\n")
        for n in range(60):  # each is retried with another feature
            rank(client, request_id=n // 2, context={"site": 102, "visits": n}, top=2, shown=True)
        many = [{"item_id": n, "price": 1} for n in range(3000)]
        assert rank(
            client, context={"site": 1, "visits": 1, "ad": "x" * 30_000}, candidates=many, shown=True
        ).is_success
        assert sum(path.stat().st_size for path in state.glob("events/*/*")) < 1 << 20
        wait_for(lambda: status()["rows"] == len(log) + 3060, 120)
        assert (status()["stream"]["guard"], status()["problem"]) == ("off", None)
        assert metric(client, "model_idle_seconds") < 60
        cli("state", "export", state, "--out", tmp_path / "served.parquet")
        assert pq.read_table(tmp_path / "served.parquet", columns=["ad"])["ad"][-1].as_py() == "x" * 30_000

        path.write_bytes(b"torn")
        wait_for(lambda: "damaged" in (status()["refused"] or ""))
        clickleaf.train(log[:3000], "click", recipe="online").save(path)
        wait_for(lambda: status()["rows"] == 3000 and not status()["refused"])

        (learner,) = (
            child
            for child in children_of(client.child.pid)
            if b"learner" in Path(f"/proc/{child}/cmdline").read_bytes()
        )
        os.kill(learner, signal.SIGSTOP)
        wait_for(lambda: "hung" in client.get("/health/ready").text)
        os.kill(learner, signal.SIGKILL)
        wait_for(lambda: "died" in client.get("/health/ready").text)
        wait_for(lambda: not metric(client, "stream_problem"))

        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
            stalled.send(
                b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\n"
                b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
            )
            status()
            client.child.terminate()
            assert client.child.wait(15) == 0
    assert (tmp_path / "published/latest").exists()
    assert (state / "events/impressions/notes.jsonl").exists()


def children_of(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
