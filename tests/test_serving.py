"""A real server in its own process, and a real browser."""

import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pandas as pd
import pytest
from conftest import make_log, timed
from services import free_port, wait_for

import clickleaf
from clickleaf.evaluation.off_policy import policy_value
from clickleaf.learners import LEARNERS
from clickleaf.model import file
from clickleaf.model.click_model import ClickModel
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Range, Rank
from clickleaf.serve.ranking import Ranker
from clickleaf.stream.publishing import Shelf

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


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model"
    model.save(path)
    with running("serve", path, "--shadow", path) as client:
        yield client


def test_http_agrees_with_python(server, model, later):
    rows = records(later[:200])
    np.testing.assert_allclose(
        server.post("/v1/predict", json={"rows": rows}).json()["p"], model.predict(later[:200]), atol=1e-9
    )
    spelled = [{name.upper(): str(value) for name, value in row.items()} for row in rows]
    np.testing.assert_allclose(
        server.post("/v1/predict", json={"rows": spelled}).json()["p"], model.predict(later[:200]), atol=1e-9
    )
    assert "clickleaf_shadow_difference_count 2.0" in server.get("/metrics").text


@pytest.mark.parametrize("learner", [name for name in LEARNERS if "softmax" not in name])
def test_a_mapped_snapshot_agrees_for_every_learner(learner, log, later, tmp_path):
    model = clickleaf.train(log, "click", learner=learner, bits=14)
    file.write(tmp_path / "snapshot", model.snapshot(), pack=False)
    assert np.array_equal(
        Ranker(*file.map_in(tmp_path / "snapshot", ClickModel)).predict(records(later[:50])), model.predict(later[:50])
    )


def test_rank_orders_by_bid_times_p(server, model):
    bids = [1, 9, None, 2, 0, 1, 1, 3]
    items = rank(
        server, candidates=[row | {"bid": bid} for row, bid in zip(CANDIDATES, bids, strict=True)], top=3
    ).json()["items"]
    p = model.predict([CONTEXT | row for row in CANDIDATES])
    scores = p * [1 if bid is None else bid for bid in bids]
    assert [(item["item_id"], item["p"], item["score"]) for item in items] == [
        (n, p[n], scores[n]) for n in np.argsort(-scores)[:3]
    ]


def test_exploring_changes_the_order_and_never_p(server):
    candidates = [*CANDIDATES, *({"item_id": f"new{n}", "ad": f"new{n}", "price": 2.0} for n in range(5))]
    replies = [rank(server, candidates=candidates, explore=True).json()["items"] for _ in range(10)]
    greedy = {item["item_id"]: item["p"] for item in rank(server, candidates=candidates).json()["items"]}
    assert len({tuple(item["item_id"] for item in items) for items in replies}) > 1
    assert all({item["item_id"]: item["p"] for item in items} == greedy for items in replies)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"context": {"site": 1, "vists": 3}}, "lacks 'visits'.*'vists'"),
        ({"candidates": [CANDIDATES[0], {"item_id": 1, "ad": "x"}]}, r"candidates\[1\] lacks 'price'"),
        ({"candidates": [CANDIDATES[0] | {"price": "cheap"}]}, r"candidates\[0\], column 'price'"),
        ({"candidates": [CANDIDATES[0] | {"ad": {"a": 1}}]}, "'ad' is nested"),
        ({"candidates": [CANDIDATES[0] | {"bid": -1}]}, "'bid'"),
        ({"candidates": CANDIDATES[:1] * 2}, "same 'item_id'"),
        ({"candidates": [1, 2]}, "--catalog"),
        ({"candidates": [{}] * 10_001}, "candidates"),
        ({"top": 0}, "top"),
        ({"tpo": 3}, "tpo"),
    ],
)
def test_bad_requests_name_the_field(server, fields, named):
    reply = rank(server, **fields)
    assert reply.status_code == 422
    assert pd.Series([reply.json()["error"]]).str.contains(named).all()


def test_nested_features_may_be_null_or_split_between_context_and_candidate(log):
    model = clickleaf.train(
        [{"click": c, "u": {"ad": a, "geo": {"site": s}}} for c, a, s in log.to_numpy()[:, :3]], "click"
    )
    context, rows = {"u": {"geo": {"site": 102}}}, [{"item_id": 1, "u": {"ad": "ad1"}}, {"item_id": 2, "u": None}]
    p = {item.item_id: item.p for item in Ranker(model, "v").rank(Rank(context=context, candidates=rows), False).items}
    assert [p[1], p[2]] == model.predict(
        [{"u.ad": "ad1", "u.geo.site": 102}, {"u.ad": None, "u.geo.site": None}]
    ).tolist()


def test_limits_and_callers(server):
    as_json = {"content-type": "application/json"}
    assert server.post("/v1/predict", content=b" " * (17 << 20), headers=as_json).status_code == 413
    assert server.post("/v1/predict", content=b'{"rows": [{"a":' + b"[" * 100_000, headers=as_json).status_code == 422
    assert server.post("/v1/predict", content=b'{"rows": []}').status_code == 415
    assert server.post("/v1/predict", json={"rows": []}, headers={"origin": "http://example.org"}).status_code == 403
    assert server.get("/v1/model", headers={"host": "example.org"}).status_code == 403
    assert server.post("/v1/click", json={"request_id": "r", "item_id": 1}).status_code == 409
    assert "/v1/rank" in server.get("/openapi.json").json()["paths"]


def test_another_address_needs_a_token(model, cli, tmp_path):
    model.save(tmp_path / "model")
    status, _, error = cli("serve", tmp_path / "model", "--host", "0.0.0.0")
    assert (status, "CLICKLEAF_TOKEN" in error) == (2, True)
    with running("serve", tmp_path / "model", CLICKLEAF_TOKEN="secret") as client:
        assert (
            rank(client).status_code
            == client.get("/metrics", headers={"authorization": "Bearer other"}).status_code
            == 401
        )
        assert client.get("/", auth=("", "secret")).is_success
        client.headers["authorization"] = "Bearer secret"
        assert rank(client).is_success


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
    shelf = Shelf(str(tmp_path / "shelf"))
    versions = []
    for moment, seed in enumerate((1, 2)):
        shelf.publish(clickleaf.train(log, "click", recipe="online", seed=seed), moment)
        versions.append(shelf.get("latest").decode().removesuffix(".clickleaf").rpartition("-")[2])
    for options, expected in (((), versions[1]), (("--pin", versions[0]), versions[0])):
        with running("serve", tmp_path / "model", "--follow", tmp_path / "shelf", *options) as client:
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


def test_overload_gets_503_and_passes(server):
    spelled = [{"AD": "ad1", "SITE": "102", "PRICE": "1.5", "VISITS": "2"}] * 10_000  # the slowest rows to read
    body, as_json = json.dumps({"rows": spelled}), {"content-type": "application/json"}
    with ThreadPoolExecutor(60) as callers:
        replies = list(callers.map(lambda _: server.post("/v1/predict", content=body, headers=as_json), range(60)))
    assert {reply.status_code for reply in replies} == {200, 503}
    wait_for(lambda: rank(server).is_success, 5)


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


def test_a_field_counts_in_any_letter_case(log, later):
    model = clickleaf.train(timed(log, step="3min"), "click", time="time", label_delay="10m", trees=5)
    ranker, rows = Ranker(model, "v"), records(timed(later[:5], "2026-02-01").astype({"time": str}))
    shouted = [{name.upper() if name == "time" else name: value for name, value in row.items()} for row in rows]
    np.testing.assert_allclose(ranker.predict(shouted), model.predict(rows), rtol=1e-6)
    context = CONTEXT | {"price": 1, "time": rows[0]["time"]}
    plain, spelled = (
        ranker.rank(Rank(context=context, candidates=[{"item_id": 1, "ad": "ad1", price: 30, bid: 2}]), False).items
        for price, bid in (("price", "bid"), ("Price", "Bid"))
    )
    assert plain == spelled


def test_the_cascade_and_its_filter(model, tmp_path):
    random = np.random.default_rng(0)
    items = pd.DataFrame(
        {"item_id": np.arange(5000), "ad": [f"ad{n % 30}" for n in range(5000)], "bid": random.uniform(1, 2, 5000)}
    )
    items = items.assign(price=np.round(random.lognormal(1, 0.7, 5000), 2), region=random.choice(list("abc"), 5000))
    items.to_parquet(tmp_path / "catalog.parquet")
    ranker = Ranker(model, "v", Catalog(str(tmp_path / "catalog.parquet")), shortlist=200)
    items["score"] = items["bid"] * model.predict(items.assign(**CONTEXT))

    def best(**fields):
        return [item.item_id for item in ranker.rank(Rank(context=CONTEXT, top=3, **fields), False).items]

    assert best() == items.nlargest(3, "score")["item_id"].tolist()
    eligible = items[(items["region"] != "a") & (items["price"] >= 3)]
    assert (
        best(filter={"region": ["b", "c"], "price": Range(min=3)}) == eligible.nlargest(3, "score")["item_id"].tolist()
    )
    assert best(candidates=[5, "6", {"item_id": 7, "bid": 1000}])[0] == 7
    with pytest.raises(clickleaf.InputError, match="no item '99999'"):
        best(candidates=[99_999])


def test_inverse_propensity_finds_the_best_ads_rate():
    frame = make_log(60_000).drop(columns=["price", "visits"]).assign(propensity=1 / 30)
    value = policy_value(clickleaf.train(frame[:30_000], "click"), frame[30_000:], item="ad")
    assert value.click_rate.low < frame.groupby("ad")["true_p"].mean().max() < value.click_rate.high
    assert value.click_rate.low > value.logged_click_rate


def test_the_live_demo_in_a_browser(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with running("demo", "--live") as client, sync_playwright() as playwright:
        page, requested = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(str(client.base_url))
        wait_for(lambda: client.get("/v1/model").json()["stream"].get("positives", 0) > 150, 120)
        expect(page.locator("#summary")).to_contain_text("Guard: watching")
        page.get_by_text("Break the click stream").click()
        expect(page.get_by_role("alert")).to_contain_text("clicks arrive", timeout=60_000)
        expect(page.locator("rect").first).to_be_attached()
        page.screenshot(path=tmp_path / "page.png")
        assert all(url.startswith(str(client.base_url)) for url in requested)
