"""Requests for a model with a match, vectors and a side table."""

import numpy as np
import pandas as pd
import pytest
import shop
from servers import running
from services import wait_for

import clickleaf
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Rank
from clickleaf.serve.ranking import Ranker

CONTEXT = {"page": "home", "recent": ["i7", "i250", "i7"], "taste": [0.5, -1, 0.2, 0, 1.5, -0.3]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop.items().to_parquet(folder / "items.parquet")
    shop.items()[["item_id"]].to_csv(folder / "ids.csv", index=False)
    clickleaf.train(shop.visits(5000), "click", lookup=f"{folder}/items.parquet:item_id").save(folder / "model")
    return folder


def expected(model, **reading):
    ids = shop.items()["item_id"]
    return pd.Series(model.predict(pd.DataFrame([CONTEXT | {"item_id": item} for item in ids]), **reading), ids)


@pytest.mark.parametrize("catalog", [None, "ids.csv", "items.parquet"])
def test_ranking_gives_the_p_of_whole_rows(catalog, folder):
    model = clickleaf.load(folder / "model")
    ranker, p = Ranker(model, "v", catalog and Catalog(str(folder / catalog))), expected(model)
    items = ranker.rank(Rank(context=CONTEXT, candidates=[{"item_id": item} for item in p.index]), False).items
    np.testing.assert_allclose([item.p for item in items], p[[item.item_id for item in items]], rtol=1e-6)
    assert p[["i7", "i250"]].min() > p.median()


def test_the_shortlist_keeps_listed_and_similar_items(folder):
    model = clickleaf.load(folder / "model")
    ranker = Ranker(model, "v", Catalog(str(folder / "ids.csv")), shortlist=30)
    ranked = ranker.rank(Rank(context=CONTEXT, top=5), False)
    assert sum(item.p for item in ranked.items) > 0.97 * expected(model).nlargest(5).sum()
    assert np.nansum(ranked.batch.numbers[model.schema.record_places["recent~item_id.has"][0]]) == 2


def test_a_server_follows_its_table_and_learns_through_it(folder, tmp_path):
    model, table = clickleaf.load(folder / "model"), tmp_path / "own.parquet"
    shop.items().assign(brand="core").to_parquet(table)
    request = {"context": CONTEXT, "candidates": [{"item_id": "i7"}], "shown": True}
    learning = "--learn", "--state", tmp_path / "state", "--window", "1s", "--no-guard"
    with running("serve", folder / "model", "--lookup", f"{table}:item_id", *learning) as client:

        def agrees():
            served = client.post("/v1/rank", json=request | {"shown": False}).json()["items"][0]["p"]
            return served == pytest.approx(expected(model, lookup=f"{table}:item_id")["i7"], rel=1e-5)

        assert agrees() and sorted(client.get("/v1/model").json()["required"]) == ["item_id", "page", "recent", "taste"]
        shop.items().assign(brand="bolt").to_parquet(table)
        wait_for(agrees, 30)
        table.write_text("broken")
        assert client.post("/v1/rank", json=request).is_success
        shop.items().to_parquet(table)

        def learned():
            assert client.post("/v1/rank", json=request).is_success
            state = tmp_path / "state" / "model.clickleaf"
            return state.exists() and clickleaf.load(state).rows > model.rows

        wait_for(learned, 90)
