"""Scoring and ordering, without HTTP."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import timed
from servers import CONTEXT, records

import clickleaf
from clickleaf.data.json_rows import JsonRows
from clickleaf.learners import LEARNERS
from clickleaf.model import file
from clickleaf.model.click_model import ClickModel
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Range, Rank, decoder_of
from clickleaf.serve.ranking import Ranker


@pytest.mark.parametrize("learner", [name for name in LEARNERS if "softmax" not in name])
def test_a_mapped_snapshot_agrees_for_every_learner(learner, log, later, tmp_path):
    model = clickleaf.train(log, "click", learner=learner, bits=14)
    file.write(tmp_path / "snapshot", model.snapshot(), pack=False)
    assert np.array_equal(
        Ranker(*file.map_in(tmp_path / "snapshot", ClickModel)).predict(records(later[:50])), model.predict(later[:50])
    )


def test_nested_features_may_be_null_or_split_between_context_and_candidate(log):
    model = clickleaf.train(
        [{"click": c, "u": {"ad": a, "geo": {"site": s}}} for c, a, s in log.to_numpy()[:, :3]], "click"
    )
    context, rows = {"u": {"geo": {"site": 102}}}, [{"item_id": 1, "u": {"ad": "ad1"}}, {"item_id": 2, "u": None}]
    p = {item.item_id: item.p for item in Ranker(model, "v").rank(Rank(context=context, candidates=rows), False).items}
    assert [p[1], p[2]] == model.predict(
        [{"u.ad": "ad1", "u.geo.site": 102}, {"u.ad": None, "u.geo.site": None}]
    ).tolist()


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


def test_candidates_that_stay_json_rank_and_log_as_their_dicts(model, later):
    rows = json.loads(later[:200].drop(columns=["click", "true_p"]).to_json(orient="records"))
    context, ranker = [dict([row.popitem()]) for row in rows].pop(), Ranker(model, "")
    candidates = [{"item_id": n, "bid": n % 7 or None} | row for n, row in enumerate(rows)]
    request = decoder_of(Rank)(json.dumps({"context": context, "candidates": candidates, "top": 5}).encode())
    assert isinstance(request.candidates, JsonRows)
    ranked, expected = ranker.rank(request, False), ranker.rank(Rank(None, context, candidates, top=5), False)
    assert ranked.items == expected.items and ranked.features(3) == expected.features(3)
