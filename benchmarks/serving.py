"""The server beside FastAPI, the cascade, exploration, and a soak test. All load goes to loopback."""

import http.client
import json
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from default_model import peer_file, train_peer
from harness import CLICKLEAF, data_folder, fastest, main, peer, ratio, report, run, scratch
from logs import CRITEO_COLUMNS, PUBLIC
from tritonclient.http import InferenceServerClient, InferInput

import clickleaf
from clickleaf.data.batch import Batch
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Rank
from clickleaf.serve.ranking import Ranker, draw_logits
from clickleaf.simulation.simulator import DAY, START

PORT, MODEL = 8741, scratch() / "served.model"
JSON, SHARED = {"Content-Type": "application/json"}, "100 candidates, with a shared context"


def call(
    connection: http.client.HTTPConnection, route: str, body: bytes | None = None, headers: dict[str, str] = JSON
) -> tuple[int, bytes]:
    connection.request("POST" if body else "GET", route, body, headers)
    reply = connection.getresponse()
    return reply.status, reply.read()


@contextmanager
def serving(command: Sequence[object]) -> Iterator[tuple[http.client.HTTPConnection, int]]:
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    connection = http.client.HTTPConnection("127.0.0.1", PORT)
                    call(connection, "/health/ready")
                    break
                time.sleep(0.2)
            yield connection, server.pid
        finally:
            server.terminate()


def latencies(command: Sequence[object], requests: dict[str, list[tuple[Any, ...]]]) -> dict[str, Any]:
    """One connection, with the next request sent as soon as the last is answered, for five seconds a kind."""
    found = {}
    with serving(command) as (connection, _):
        for kind, calls in requests.items():
            times, deadline = [], time.perf_counter() + 5
            while (start := time.perf_counter()) < deadline:
                assert call(connection, *calls[len(times) % len(calls)])[0] == 200
                times.append(time.perf_counter() - start)
            found[kind] = 1000 * np.array(times[2:])
    return found


def as_json(candidates: list[dict[str, Any]]) -> tuple[Any, ...]:
    return "/v1/rank", json.dumps({"candidates": candidates, "top": 3}).encode()


def as_tensors(candidates: list[dict[str, Any]], context: dict[str, Any]) -> tuple[Any, ...]:
    inputs = []
    for name in CRITEO_COLUMNS[1:]:
        values = [row[name] for row in ([context] if name in context else candidates)]
        array = np.array(values, float) if name.startswith("I") else np.array([v or "" for v in values], object)
        inputs.append(InferInput(name, [len(array)], "FP64" if name.startswith("I") else "BYTES"))
        inputs[-1].set_data_from_numpy(array)
    body, length = InferenceServerClient.generate_request_body(inputs)
    return "/v2/models/served/infer", body, {"Inference-Header-Content-Length": str(length)}


def beside_fastapi() -> None:
    criteo = PUBLIC["criteo"]
    clickleaf.train(criteo.path("train"), **criteo.options).save(MODEL)
    rows = json.loads(
        criteo.for_peers("test")[0].convert_dtypes().reset_index(names="item_id").to_json(orient="records")
    )
    pages = {size: [rows[n * size : (n + 1) * size] for n in range(25)] for size in (1, 100, 1000)}
    requests = {f"{size:,} candidates": list(map(as_json, own)) for size, own in pages.items()}
    contexts = [(page, {name: page[0][name] for name in CRITEO_COLUMNS[2::2]}) for page in pages[100]]
    ours = latencies(
        (*CLICKLEAF, "serve", MODEL, "--port", PORT), requests | {SHARED: [as_tensors(*each) for each in contexts]}
    )
    requests[SHARED] = [as_json([row | context for row in page]) for page, context in contexts]
    for name, targets in (("LightGbm", (">= 10", ">= 40", ">= 10", ">= 80")), ("CatBoost", ("", ">= 3", ">= 6", ""))):
        if not peer_file(name, "criteo").exists():
            train_peer(name, "criteo")
        theirs = latencies(peer("fast_api", peer_file(name, "criteo"), PORT), requests)
        for kind, target in zip(requests, targets, strict=True):
            ratio(f"{kind}: FastAPI with {name}", theirs[kind].mean(), ours[kind].mean(), target, "ms")
        p99s = (np.quantile(times["100 candidates"], 0.99) for times in (theirs, ours))
        ratio(f"p99 at 100 candidates: FastAPI with {name}", *p99s, ">= 10" if name == "LightGbm" else "", "ms")


ITEM_COLUMNS = ["ad", "advertiser", "topic", "price"]


def cascade() -> None:
    world, ids = clickleaf.Simulator(ads=100_000, ad_days=10_000), np.arange(100_000)
    log = pa.concat_tables(world.log(1_000_000))
    model = clickleaf.train(log, "click", time="time", position="position")
    items = pa.table(world.features(ids, ids, ids, 0 * ids)).select(ITEM_COLUMNS).to_pandas().assign(item_id=ids)
    items.to_parquet(scratch() / "catalog.parquet")
    catalog = Catalog(str(scratch() / "catalog.parquet"))
    rankers = Ranker(model, "", catalog), Ranker(model, "", catalog, shortlist=len(ids))
    contexts = log[-40:].drop_columns([*ITEM_COLUMNS, "position", "time"]).to_pylist()
    requests = [Rank(context=context | {"time": START + 14 * DAY}, top=10) for context in contexts]
    kept, full = (sum(item.p for r in requests for item in ranker.rank(r, False).items) for ranker in rankers)
    report("Catalog of 100,000: expected clicks of the top 10 kept, %", 100 * kept / full, ">= 98")
    ours, theirs = (1000 * fastest(lambda ranker=ranker: ranker.rank(requests[0], False)) for ranker in rankers)
    ratio("Catalog of 100,000: full scoring", theirs, ours, ">= 20", "ms")


def expected_clicks(seed: int, explore: bool, visits: int) -> float:
    """Sixty rounds of visits, each offered 20 of 50 ads. An ad is replaced after about a third of the run."""
    world = clickleaf.Simulator(seed, seed, ads=50, ad_days=5, click_rate=0.1, users=2000)
    first = pa.concat_tables(replace(world, days=0.5).log(5000))
    options = {"recipe": "online", "learner": "bopr", "position": "position", "ignore": "time,noise,noise_code"}
    model, random, earned = clickleaf.train(first, "click", **options), np.random.default_rng(seed), 0.0
    for now in START + np.linspace(0.5, 14, 60) * DAY:
        user, site, device = (random.integers(0, count, visits).repeat(20) for count in (2000, 300, 3))
        offered = random.permuted(np.tile(np.arange(50), (visits, 1)), axis=1)[:, :20].ravel()
        ad = world.running_ads(offered, np.full(len(offered), now))
        rows = pa.table(world.features(user, ad, site, device))
        batch = Batch.concatenate(list(model.open(rows).map(model.schema, lambda batch, *_: batch, labelled=False)))
        logits, spreads = (figure.reshape(visits, 20) for figure in (model.score(batch), model.spread(batch)))
        shown = 20 * np.arange(visits) + draw_logits(logits, spreads * explore, random, 1)[0].argmax(axis=1)
        p = world.true_p(user[shown], ad[shown], now, site[shown], device[shown])
        earned += p.sum()
        model.update(rows.take(shown).append_column("click", pa.array(random.random(visits) < p)))
    return earned


def exploration() -> None:
    """With little traffic an ad is gone before exploring it can pay."""
    for visits, target in ((2000, "> 0"), (250, "")):
        gains = [100 * (expected_clicks(n, True, visits) / expected_clicks(n, False, visits) - 1) for n in range(10)]
        detail = f"± {1.96 * np.std(gains, ddof=1) / 10**0.5:.1f}; ahead in {sum(g > 0 for g in gains)} of 10 seeds"
        report(f"Thompson sampling, {60 * visits:,} visits: more clicks than greedy, %", np.mean(gains), target, detail)


def open_bandit() -> None:
    thompson, uniform = (
        pd.read_csv(data_folder() / "open_bandit" / f"{name}_men.csv.gz") for name in ("bts", "random")
    )
    features = ["click", "item_id", "position", *thompson.filter(like="user_feature")]
    value = clickleaf.policy_value(
        clickleaf.train(thompson[features], "click", position="position"), uniform, propensity="propensity_score"
    )
    detail = f"{value.click_rate.low:.2%} to {value.click_rate.high:.2%}; logged: {value.logged_click_rate:.2%}"
    report("Open Bandit: estimated click rate, %", 100 * value.click_rate.estimate, "", detail)


def soak() -> None:
    log, state, random = clickleaf.simulate(100_000), scratch() / "soak", np.random.default_rng(0)
    clickleaf.train(log, "click", time="time", position="position", label_delay="4s").save(MODEL)
    shutil.rmtree(state, ignore_errors=True)
    rows = log[:20_000].drop_columns(["time", "position"]).append_column("item_id", pa.array(range(20_000))).to_pylist()
    failed, requests, versions, memory = 0, 0, set(), []
    with serving((*CLICKLEAF, "serve", MODEL, "--port", PORT, "--learn", "--state", state)) as (connection, pid):
        for _ in range(10):
            deadline = time.monotonic() + 60
            memory.append(np.inf)  # the minute's least: a swap briefly holds a second model
            while time.monotonic() < deadline:
                time.sleep(0.005)
                offered = rows[(at := requests * 20 % len(rows)) : at + 20]
                status, reply = call(
                    connection, "/v1/rank", json.dumps({"candidates": offered, "top": 1, "shown": True}).encode()
                )
                failed, requests, ranking = failed + (status != 200), requests + 1, json.loads(reply)
                versions.add(ranking.get("model"))
                for item in (item for item in ranking.get("items", ()) if random.random() < item["p"]):
                    click = {"request_id": ranking["request_id"], "item_id": item["item_id"]}
                    failed += call(connection, "/v1/click", json.dumps(click).encode())[0] != 202
                memory[-1] = min(memory[-1], psutil.Process(pid).memory_info().rss / 2**20)
    report(
        "Ten minutes with learning on: failed requests",
        failed,
        "<= 0",
        f"of {requests:,}, over {len(versions)} versions",
    )
    report("The server's memory at minute 10 over minute 3", memory[-1] / memory[2], "<= 1.1", f"{memory[-1]:.0f} MB")


def fuzzing() -> None:
    clickleaf.train(clickleaf.simulate(5000).select(["click", "age"]), "click", optional="age").save(MODEL)
    shutil.rmtree(state := scratch() / "fuzzed", ignore_errors=True)
    with serving((*CLICKLEAF, "serve", MODEL, "--port", PORT, "--learn", "--state", state, "--window", "2s")):
        tool = CLICKLEAF[0].rpartition("/")[0] + "/schemathesis"
        run(
            tool,
            "run",
            f"http://127.0.0.1:{PORT}/openapi.json",
            "--checks",
            "not_a_server_error",
            "--seed",
            0,
            "-n",
            150,
        )
    print("Schemathesis found no server error.")


if __name__ == "__main__":
    main(beside_fastapi, cascade, exploration, open_bandit, fuzzing, soak)
