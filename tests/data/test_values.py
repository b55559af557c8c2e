"""One value, however it is typed or stored, is one feature."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.data.records import plain_batch


def test_a_value_matches_in_any_case_unless_training_told_cases_apart(model, log, later, tmp_path):
    shouted = later.assign(ad=later["ad"].str.upper())
    shouted.to_csv(tmp_path / "shouted.csv", index=False)
    for rows in (shouted, shouted.to_dict("records"), tmp_path / "shouted.csv"):
        np.testing.assert_allclose(model.predict(rows), model.predict(later), rtol=1e-6)
    coded = pd.DataFrame({"unit": ["m", "M"] * 1000, "click": np.arange(2000) % 4 == 1})
    small, large = clickleaf.train(coded, "click").predict(coded[:2])
    assert small < 0.1 < 0.4 < large


def test_every_kind_of_data_gives_the_same_predictions(model, later, tmp_path):
    rows = later[:300]
    expected = model.predict(rows)
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    others = (
        *tmp_path.iterdir(),
        pl.from_pandas(rows),
        pa.table(rows),
        rows.to_dict("records"),
        rows.to_dict("list"),
        rows.astype({"site": float, "ad": "category"}),
        rows.astype({"site": str, "visits": object}),
        rows[rows.columns[::-1]].assign(extra=1),
        rows.rename(columns=str.upper),
    )
    for data in others:
        assert np.array_equal(model.predict(data), expected)


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**65), 2**65)
    | st.floats()
    | st.text(max_size=40)
    | st.just("e\u0301" * 200)
)


@given(
    st.lists(
        st.fixed_dictionaries({"ad": SCALARS, "site": st.integers(-300, 70_000) | st.none(), "price": st.floats()}),
        min_size=1,
    )
)
def test_the_direct_path_for_dicts_agrees_with_arrow_or_declines(model, rows):
    direct = plain_batch(model.schema, rows, {"visits": 3})
    assert direct or not all(type(row["ad"]) is str and row["ad"].isascii() for row in rows)
    for at, row in enumerate(rows if direct else ()):
        (alone,) = model.open([row | {"visits": 3}]).map(model.schema, lambda batch, *_: batch, labelled=False)
        assert np.array_equal(direct.keys[:, at], alone.keys[:, 0])
        assert np.array_equal(direct.numbers[:, at], alone.numbers[:, 0], equal_nan=True)


def test_a_row_alone_is_predicted_as_in_a_batch(model, later):
    records = later[:40].to_dict("records")
    np.testing.assert_allclose([model.predict([record])[0] for record in records], model.predict(records), rtol=1e-6)


def test_an_absent_column_is_named(model, later):
    for data in (later.drop(columns="price"), later.rename(columns={"price": "prise"}).to_dict("records")):
        with pytest.raises(InputError, match="no column 'price'"):
            model.predict(data)


def test_a_category_never_seen_gets_the_prior(model, later):
    unseen, other = (model.predict(later.assign(ad=name)) for name in ("new", "newer"))
    np.testing.assert_allclose(unseen, other, atol=0.01)
    assert unseen.mean() == pytest.approx(later["click"].mean(), abs=0.05)


def test_long_ids_keep_every_digit_beside_a_blank(tmp_path):
    random = np.random.default_rng(0)
    which = random.integers(0, 3, 3000)
    ids = ["1234567890123456789", "1234567890123456788", ""]
    lines = (f"{int(random.random() < (0.8, 0.1, 0.4)[n])},{ids[n]},x" for n in which)
    (tmp_path / "a.csv").write_text("click,user,other\n" + "\n".join(lines))
    model = clickleaf.train(tmp_path / "a.csv", "click")
    p = model.predict([{"user": value, "other": "x"} for value in (int(ids[0]), int(ids[1]), None)])
    np.testing.assert_allclose(p, [0.8, 0.1, 0.4], atol=0.06)


def test_an_id_that_a_float_has_rounded_is_refused(model, later):
    rounded = later.assign(ad=1.2345678901234567e18)
    for rows in (rounded, rounded[:1].to_dict("records")):
        with pytest.raises(InputError, match=r"column 'ad'.* lost digits"):
            model.predict(rows)


def test_a_huge_number_does_no_harm(later):
    frame = make_log(3000)
    frame.loc[5, "price"] = 5e19
    assert clickleaf.evaluate(clickleaf.train(frame, "click"), later).ne < 0.97


def test_a_row_does_not_depend_on_how_its_neighbours_are_spelled():
    frame = make_log(2000).assign(tags=[["a", f"t{n % 5}"] for n in range(2000)])[["click", "ad", "price", "tags"]]
    model = clickleaf.train(frame, "click", recipe="online")
    rows = [{"ad": "ad3", "price": 2, "tags": ["a", "t1"]}, {"AD": "ad3", "Price": "2", "tags": "t1|a"}]
    assert model.predict(rows).tolist() == model.predict(rows[:1]).tolist() * 2
    with pytest.raises(InputError, match="one row"):
        model.predict(rows[0])


def test_an_empty_row_that_could_be_real_is_not_dropped(tmp_path):
    model = clickleaf.train(make_log(500)[["click", "ad", "price"]], "click", recipe="online")
    (tmp_path / "rows.csv").write_text("ad,price\na,1\n,\nb,2\n")
    with pytest.raises(InputError, match="write NA"):
        model.predict(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    "recast",
    [
        lambda price: pd.to_timedelta(price, "s"),
        lambda price: pd.cut(price, [0, 1.5, 2.5, 4, 99]),
        lambda price: [b"\xff" + bytes([65 + int(min(value, 9))]) for value in price.fillna(3)],
    ],
)
def test_unusual_column_types_keep_their_signal(recast, log):
    frame = pd.DataFrame({"click": log["click"], "x": recast(log["price"]), "w": 1e-6})
    assert clickleaf.train(frame, "click", weight="w", recipe="trees").held_out.auc > 0.56
