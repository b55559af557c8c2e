"""Side tables."""

import numpy as np
import pandas as pd
import pytest
import shop

import clickleaf
from clickleaf import InputError

FRAME, LATER = shop.visits(3000), shop.visits(300, 1)
QUICK = {"label": "click", "recipe": "online", "learner": "ftrl"}


@pytest.fixture
def table(tmp_path):
    shop.items().to_parquet(tmp_path / "items.parquet")
    return tmp_path / "items.parquet"


def test_it_equals_a_join_and_an_unknown_key_has_missing_values(table):
    model, by_hand = (
        clickleaf.train(FRAME, **QUICK, lookup=f"{table}:item_id"),
        clickleaf.train(shop.joined(FRAME), **QUICK),
    )
    later = LATER.assign(item_id=["new", None, *LATER["item_id"][2:]])
    expected = by_hand.predict(shop.joined(later))
    for data in (later, later.to_dict("records")):
        np.testing.assert_allclose(model.predict(data), expected, rtol=1e-6)
    np.testing.assert_allclose(by_hand.predict(later, lookup=f"{table}:item_id"), expected, rtol=1e-6)
    assert set(clickleaf.evaluate(model, LATER, by="brand").groups) == {"acme", "bolt", "core"}


def test_a_table_as_people_save_it(table, cli, tmp_path, monkeypatch):
    plain = shop.items().drop(columns="looks")
    plain.to_parquet(table)
    plain = plain.assign(item_id=plain["item_id"].str.upper()).rename(columns={"item_id": "Item_ID"})
    (tmp_path / "a,b.csv").write_text("Our items\n\n" + plain.to_csv(sep=";", decimal=",", index=False) + ";;\n")
    FRAME[["click", "item_id", "page"]].to_csv(tmp_path / "log.csv", index=False)
    outputs = []
    for name in ("items.parquet", "a,b.csv"):
        monkeypatch.chdir(tmp_path)
        cli("train", "log.csv", "--label", "click", "--recipe", "online", "--lookup", f"{name}:item_id", "--out", "m")
        monkeypatch.chdir(tmp_path.parent)
        cli("predict", tmp_path / "m", tmp_path / "log.csv", "--columns", "brand", "--out", tmp_path / "p.csv")
        outputs.append(pd.read_csv(tmp_path / "p.csv"))
    pd.testing.assert_frame_equal(*outputs)


def test_tables_chain_and_clashing_names_stay_apart(table, tmp_path):
    pd.DataFrame({"brand": ["acme", "bolt"], "price": [1.5, 2.5], "page": ["x", "y"]}).to_csv(
        tmp_path / "b.csv", index=False
    )
    model = clickleaf.train(FRAME, **QUICK, ignore="item_id", lookup=[f"{table}:item_id", f"{tmp_path}/b.csv:brand"])
    assert {"page", "price", "brand", "brand.price", "brand.page"} <= {column.name for column in model.schema.columns}
    assert model.schema.required_features == ["page", "recent", "taste", "item_id"]
    np.testing.assert_allclose(model.predict(LATER.to_dict("records")), model.predict(LATER), rtol=1e-6)
    with pytest.raises(InputError, match="item_id"):
        model.predict(LATER.drop(columns="item_id"))


def test_a_table_may_change_or_move(table, tmp_path):
    model = clickleaf.train(FRAME, **QUICK, lookup=f"{table}:item_id")
    before = model.predict(LATER)
    table.rename(tmp_path / "moved.parquet")
    with pytest.raises(InputError, match=r"--lookup.*items\.parquet"):
        model.predict(LATER)
    assert np.array_equal(model.predict(LATER, lookup=f"{tmp_path}/moved.parquet:item_id"), before)
    shop.items().assign(brand="bolt").to_parquet(table)
    assert model.predict(LATER).mean() > 1.1 * before.mean()


@pytest.mark.parametrize(
    ("change", "key", "problem"),
    [
        (lambda t: pd.concat([t, t[5:6]]), ":item_id", "row 301, column 'item_id': 'i5' is there twice"),
        (lambda t: t.assign(item_id="x" + t["item_id"]), ":item_id", "spelled alike"),
        (lambda t: t, ":item", "no column 'item'"),
        (lambda t: t, ":price", "is there twice"),
        (lambda t: t, "", "FILE:KEY"),
    ],
)
def test_a_bad_table_is_refused(change, key, problem, table):
    change(shop.items()).to_parquet(table)
    with pytest.raises(InputError, match=problem):
        clickleaf.train(FRAME, **QUICK, lookup=f"{table}{key}")
