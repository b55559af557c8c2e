"""One value is one feature, however it arrives."""

import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read

import clickleaf
from clickleaf import InputError


def typed_table(seed, rows=600):
    """With the same rows as a request would spell them."""
    random = np.random.default_rng(seed)
    ids = [uuid.UUID(bytes=random.bytes(16)) for _ in range(4)]
    choices = {
        "tier_id": ([0, 1, 20, 2.5], pa.decimal128(38, 9), lambda value: Decimal(str(value))),
        "price": (random.uniform(0, 9, 50).round(2).tolist(), pa.decimal128(9, 2), lambda value: Decimal(str(value))),
        "score": (random.random(50).round(3).tolist(), pa.float32(), float),
        "device": (list(map(str, ids)), pa.uuid(), lambda value: uuid.UUID(value).bytes),
        "region": (["NA", "EU", "APAC"], pa.string(), str),
        "city": (["Århus", "Köln", "Οδός"], pa.string(), str),
        "os": (["17.1", "17.10", "16.4"], pa.string(), str),
        "visits": ([0, 3, 70_000], pa.int32(), int),
        "new": ([True, False], pa.bool_(), bool),
    }
    drawn = {name: random.integers(0, len(values) + 1, rows) for name, (values, *_) in choices.items()}
    plain = {name: [[*choices[name][0], None][n] for n in places] for name, places in drawn.items()}
    typed = {
        name: pa.array([value if value is None else convert(value) for value in plain[name]], kind)
        for name, (_, kind, convert) in choices.items()
    }
    plain["click"] = typed["click"] = (random.random(rows) < 0.1 + 0.08 * sum(n % 2 for n in drawn.values())).tolist()
    return pa.table(typed), [dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True)]


@pytest.mark.parametrize("seed", range(6))
def test_a_typed_table_predicts_alike_in_every_form(seed, tmp_path):
    table, records = typed_table(seed)
    pq.write_table(table, tmp_path / "a.parquet", store_schema=bool(seed % 2))
    pd.DataFrame(records, dtype=object).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    frames = [pd.read_parquet(tmp_path / "a.parquet"), polars.read_parquet(tmp_path / "a.parquet")]
    forms = [*(tmp_path / f"a.{kind}" for kind in ("parquet", "csv", "jsonl")), *frames, records]
    model = clickleaf.train(forms[seed], "click", recipe=("auto", "online")[seed % 2])
    for form in (*forms, table.to_pylist()):
        np.testing.assert_allclose(model.predict(form), model.predict(table), atol=1e-6)
    shouted = [record | {"city": record["city"] and record["city"].upper()} for record in records]
    np.testing.assert_allclose(model.predict(shouted), model.predict(table), atol=1e-6)
    for name, values in (("region", ["NA", None]), ("os", ["17.1", "17.10"])):
        assert np.ptp(model.predict([records[0] | {name: value} for value in values])) > 0
    assert model.predict([records[0] | {"os": "17.4.1"}])[0] > 0


def test_a_maps_keys_are_columns(tmp_path):
    rows = [{"on": {"a": "x", "b": "y"}, "click": 1}, {"on": {"b": "z"}, "click": 0}, {"on": None, "click": 0}]
    table = pa.Table.from_pylist(rows, pa.schema({"on": pa.map_(pa.string(), pa.string()), "click": pa.int8()}))
    pq.write_table(table, tmp_path / "a.parquet")
    for form in (
        tmp_path / "a.parquet",
        table,
        table.to_pandas(),
        table.to_pylist(),
        polars.read_parquet(tmp_path / "a.parquet"),
    ):
        assert np.array_equal(read(form)[1].keys, read(rows)[1].keys)


def test_a_word_that_keeps_coming_among_codes_is_a_value():
    schema = read({"tag": ["39", "7"] * 500 + ["unknown"] * 9, "click": [1] * 1009})[0]
    assert schema.columns[0].kind == "category"


def test_na_among_other_words_is_missing_where_nothing_else_is():
    schema = read({"device": ["phone", "NA", "desk"], "click": [1, 0, 1]})[0]
    assert not schema.columns[0].na_is_value


@pytest.mark.parametrize("ids", [["1.23457E+17", "5"], pa.array([2.0**30, 5], pa.float32())])
def test_ids_that_have_lost_digits(ids):
    with pytest.raises(InputError, match="lost digits"):
        read({"ad_id": ids, "click": [1, 0]})


@pytest.mark.parametrize("kind", [pa.decimal128(9, 2), pa.float32()])
def test_a_category_of_fractions(kind, tmp_path):
    texts = ["1.10", "2.50", "17.30"] * 50
    table = pa.table({"x": pa.array(texts).cast(kind), "click": [1, 0, 0] * 49 + [0, 1, 1]})
    model = clickleaf.train(table, "click", recipe="online", categorical="x", allow="x")
    for form in ({"x": texts}, table.to_pylist(), {"x": list(map(float, texts))}):
        assert np.array_equal(model.predict(form), model.predict(table))


@pytest.mark.parametrize("lists", [[["a b", "c"], []], [[1, 20], [3]]])
def test_lists_as_pandas_writes_them(lists, tmp_path):
    table = pa.table({"x": lists * 50, "click": [1, 0] * 49 + [0, 1]})
    table.to_pandas().to_csv(tmp_path / "a.csv", index=False)
    model = clickleaf.train(table, "click", recipe="online")
    assert np.array_equal(model.predict(tmp_path / "a.csv"), model.predict(table))
