"""One value, however it is typed or stored, is one feature."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_log
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.data.categories import hash_array
from clickleaf.data.chunk import Cells
from clickleaf.data.hashing import any_case, seed_of
from clickleaf.data.numbers import read_numbers
from clickleaf.data.records import plain_batch
from clickleaf.data.times import find_format, read_times


def keys(values, kind=None, column="c"):
    return hash_array(pa.array(values, kind), seed_of(column)).tolist()


def cells(values, decimal=None):
    return Cells("c", pa.array(values), lambda row: f"line {row}", decimal)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_an_integer_has_the_key_of_its_text(values):
    assert keys(values) == keys(list(map(str, values))) == keys([f" {value}.0 " for value in values])


@given(st.lists(st.text(max_size=20), min_size=1))
def test_a_key_does_not_depend_on_its_neighbours(values):
    assert keys(values) == [keys([value])[0] for value in values]
    assert hash_array(pa.array(values).dictionary_encode(), seed_of("c")).tolist() == keys(values)


def test_keys_are_stable():
    assert keys(["7", "a longer value than a word", ""]) == [
        8830704920570054901,
        11925409972092396909,
        1507086493066123897,
    ]


def test_spellings_of_one_value():
    assert keys([7]) == keys(["7"]) == keys([7.0]) == keys([7], pa.uint64()) == keys([7], pa.float32())
    assert keys(["Zu\u0308rich", None]) == keys(["Z\u00fcrich", None])
    assert keys([True, False]) == keys(["TRUE", "false"]) == keys([1, 0])
    assert len(set(keys(["007", "7", "7.5", "70", "12e45678", "1.2e45679", "a", "A"]))) == 8


@given(st.lists(st.text("@AZ[`az{ 1\u00c1\u00e1", max_size=20), min_size=1))
def test_a_caseless_seed_merges_the_two_cases_of_a_to_z_and_nothing_else(values):
    lowered = [value.encode().lower().decode() for value in values]
    found = hash_array(pa.array(values), any_case(seed_of("c"))).tolist()
    assert len({*zip(found, keys(lowered), strict=True)}) == len(set(found)) == len(set(keys(lowered)))


def test_a_value_matches_in_any_case_unless_training_told_cases_apart(model, log, later, tmp_path):
    shouted = later.assign(ad=later["ad"].str.upper())
    shouted.to_csv(tmp_path / "shouted.csv", index=False)
    for rows in (shouted, shouted.to_dict("records"), tmp_path / "shouted.csv"):
        np.testing.assert_allclose(model.predict(rows), model.predict(later), rtol=1e-6)
    coded = pd.DataFrame({"unit": ["m", "M"] * 1000, "click": np.arange(2000) % 4 == 1})
    small, large = clickleaf.train(coded, "click").predict(coded[:2])
    assert small < 0.1 < 0.4 < large


def test_one_missing_value():
    texts = [None, "", " ", "NA", "n/a", "NaN", "null", "None", "#N/A", "\\N"]
    assert len({*keys(texts), *keys([None, np.nan], pa.float64()), *keys([None], pa.int64()), *keys([None])}) == 1
    assert np.isnan(read_numbers(cells(texts))).all()


def test_no_more_collisions_than_chance():
    ids = np.concatenate([np.arange(50_000), np.arange(50_000) + 262_144])
    both = np.array(keys(ids, column="user") + keys(ids, column="ad"), np.uint64)
    assert len(np.unique(both)) == len(both)
    slots = len(np.unique(both >> np.uint64(32) & np.uint64(2**18 - 1)))
    assert slots == pytest.approx(2**18 * (1 - np.exp(-len(both) / 2**18)), rel=0.005)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**9), 10**9), min_size=1))
def test_numbers_are_read_exactly(values):
    for spell in (repr, "{:.3f}".format, "{:e}".format):
        texts = [spell(value) for value in values]
        assert read_numbers(cells(texts)).tolist() == [float(text) for text in texts]


def test_numbers_as_people_write_them():
    assert read_numbers(cells(["1,234.5", "$3", "50%", "(2)", " +1 ", "\u22124"])).tolist() == [
        1234.5,
        3,
        0.5,
        -2,
        1,
        -4,
    ]
    assert read_numbers(cells(["1.234,5", "0,25", "1 000"], ",")).tolist() == [1234.5, 0.25, 1000]
    with pytest.raises(InputError, match="line 1, column 'c': '1,5' is not a number"):
        read_numbers(cells(["1", "1,5"]))


@pytest.mark.parametrize(
    "spelled",
    [
        "2026-03-14T15:09:00Z",
        "2026-03-14 15:09",
        "2026-03-14T16:09:00+01:00",
        "2026-03-14 15:09:00 UTC",
        "2026/03/14 15:09:00",
        "14.03.2026 15:09",
        "14/03/2026 15:09:00",
        "3/14/2026 3:09 PM",
        "14 Mar 2026 15:09",
        "March 14, 2026 15:09",
        "Sat, 14 Mar 2026 15:09:00 GMT",
        "14/Mar/2026:15:09:00 +0000",
        "20260314150900",
        "1773500940",
        1773500940,
        1773500940000,
        1773500940.0,
        pd.Timestamp("2026-03-14 16:09", tz="Europe/Berlin"),
    ],
)
def test_spellings_of_one_time(spelled):
    column = cells([spelled])
    assert read_times(column, find_format(column), "UTC").tolist() == [1773500940]


def test_times_without_an_offset_are_local():
    summer_and_winter = cells(["2026-07-01 12:00", "2026-01-01 12:00"])
    shift = read_times(summer_and_winter, None, "America/New_York") - read_times(summer_and_winter, None, "UTC")
    assert shift.tolist() == [4 * 3600, 5 * 3600]


def test_ambiguous_and_bad_times_are_named():
    with pytest.raises(InputError, match="day or the month first"):
        find_format(cells(["01/02/2026 10:00", "03/02/2026 10:00"]))
    with pytest.raises(InputError, match="line 1, column 'c': 'soon' is not a time"):
        read_times(cells(["2026-01-01", "soon"]), None, "UTC")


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


def test_a_later_log_may_spell_times_otherwise():
    assert read_times(cells(["14.03.2026 15:09"]), None, "UTC") == read_times(cells([1773500940]), "%m/%d/%Y", "UTC")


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
