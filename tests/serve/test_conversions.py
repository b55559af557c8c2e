"""A model of clicks, and then one of conversions, on a real server."""

import campaigns
import numpy as np
import pandas as pd
import pytest
from servers import CANDIDATES, CONTEXT, rank, running
from services import wait_for

import clickleaf
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Rank
from clickleaf.serve.ranking import Ranker

VISITOR = CONTEXT | {"device": "phone", "age": 30.0, "time": "2026-03-20T10:00:00Z"}
OFFERS = [
    offer | {"campaign": name, "advertiser": name.split("-")[0], "bid": 0.1 * (1 + offer["item_id"] % 3)}
    for offer, name in zip(CANDIDATES, campaigns.CAMPAIGNS, strict=True)
]


@pytest.fixture(scope="module")
def models(log):
    rows = campaigns.cut(campaigns.clicks(30_000, 14), 14).drop(columns="site")
    return clickleaf.train(log, "click", recipe="online"), clickleaf.train(rows, **campaigns.OPTIONS, recipe="online")


def expected(models, offers):
    rows = pd.DataFrame(offers).assign(**VISITOR)
    figures = {"p": models[0].predict(rows), "p_conversion": models[1].predict(rows)}
    found = pd.DataFrame(figures | {"value": models[1].predict_value(rows)}, rows["item_id"])
    return found.assign(score=found.prod(axis=1) * rows["bid"].to_numpy()).sort_values("score", ascending=False)


def test_both_models_score_and_learn(models, tmp_path):
    for name, model in zip(("clicks", "conversions"), models, strict=True):
        model.save(tmp_path / name)
    arguments = "serve", tmp_path / "clicks", "--then", tmp_path / "conversions"
    with running(*arguments, "--learn", "--state", tmp_path / "state", "--window", "2s", "--no-guard") as client:

        def post(route, item, **fields):
            return client.post(f"/v1/{route}", json={"request_id": "r", "item_id": item} | fields).status_code

        def counts(*names):
            status = client.get("/v1/model").json()
            return [status["stream"].get("positives"), *map(status["then"]["stream"].get, names)]

        rows = [VISITOR | offer for offer in OFFERS]
        predicted, wanted = client.post("/v1/predict", json={"rows": rows}).json(), expected(models, OFFERS)
        items = pd.DataFrame(rank(client, context=VISITOR, candidates=OFFERS, shown=True).json()["items"])
        assert [post("click", item) for item in range(4)] + [post("conversion", 0, value=30)] == [202] * 5
        pd.testing.assert_frame_equal(items.set_index("item_id"), wanted, check_like=True)
        assert items["item_id"].tolist() == wanted.index.tolist()
        for name in ("p", "p_conversion", "value"):
            np.testing.assert_allclose(predicted[name], wanted[name].sort_index())
        wait_for(lambda: counts("impressions", "positives") == [4, 4, 1], 120)
        statuses = [post("conversion", 1, value=5000), post("conversion", 1), post("conversion", 7)]
        assert (statuses, post("conversion", 2, value=-1)) == ([202] * 3, 422)
        wait_for(lambda: counts("late_clicks", "duplicate_clicks", "unshown_clicks") == [4, 1, 1, 1], 60)
        wait_for(
            lambda: client.post("/v1/predict", json={"rows": rows}).json()["value"][1] > 1.2 * predicted["value"][1]
        )
        assert "campaign" in client.get("/v1/model").json()["required"]


def test_a_shortlist_goes_by_the_whole_score(models, tmp_path):
    offers = [OFFERS[n % 8] | {"item_id": n, "ad": f"ad{n % 30}", "price": 2.0 + n % 7} for n in range(600)]
    pd.DataFrame(offers).to_csv(tmp_path / "catalog.csv", index=False)
    catalog = Catalog(str(tmp_path / "catalog.csv"))
    first, then = (Ranker(model, "v", catalog, 60, follows_clicks=model is models[1]) for model in models)
    items = first.rank(Rank(context=VISITOR, top=5), False, then).items
    np.testing.assert_allclose([item.score for item in items], expected(models, offers)["score"][:5])
