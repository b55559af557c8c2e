"""The routes and limits of a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pandas as pd
import pytest
from servers import CANDIDATES, CONTEXT, rank, records, running
from services import wait_for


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


def test_rank_orders_by_bid_times_p(server, model):
    bids = [1, 9, None, 2, 0, 1, 1, 3]
    items = rank(
        server, candidates=[row | {"bid": bid} for row, bid in zip(CANDIDATES, bids, strict=True)], top=3
    ).json()["items"]
    p = model.predict([CONTEXT | row for row in CANDIDATES])
    scores = p * [bid or 0 for bid in bids]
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


def test_overload_gets_503_and_passes(server):
    spelled = [{"AD": "ad1", "SITE": "102", "PRICE": "1.5", "VISITS": "2"}] * 10_000  # the slowest rows to read
    body, as_json = json.dumps({"rows": spelled}), {"content-type": "application/json"}
    statuses = set()
    for count in (25, 100, 400):  # a faster machine needs more callers
        with ThreadPoolExecutor(count) as callers, httpx.Client(limits=httpx.Limits(), trust_env=False) as client:
            post = partial(client.post, content=body, headers=as_json, timeout=120)
            statuses |= {reply.status_code for reply in callers.map(post, [f"{server.base_url}/v1/predict"] * count)}
        if 503 in statuses:
            break
    assert statuses - {200} == {503}
    wait_for(lambda: rank(server).is_success)


def test_an_item_without_a_bid_never_beats_one_with(server):
    candidates = [CANDIDATES[0] | {"bid": None}, CANDIDATES[1], CANDIDATES[2] | {"bid": 0.001}]
    items = rank(server, candidates=candidates).json()["items"]
    assert [(item["item_id"] == 2, item["score"] > 0) for item in items] == [
        (True, True),
        (False, False),
        (False, False),
    ]
    assert all(item["score"] == item["p"] for item in rank(server, candidates=candidates[:2]).json()["items"])


def test_metrics_show_what_requests_look_like(model, tmp_path):
    model.save(tmp_path / "feed.clickleaf")
    with running("serve", tmp_path / "feed.clickleaf") as client:
        rank(client, candidates=[*CANDIDATES[:3], {"item_id": 9, "ad": "brand new", "price": None}])
        text = client.get("/metrics").text
        assert client.get("/v1/model").json()["name"] == "feed"
    for line in ('unseen_share{column="ad"} 0.25', 'missing_share{column="price"} 0.25', "p_count 4.0"):
        assert f"clickleaf_{line}" in text
