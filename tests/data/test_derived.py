"""Matches and vectors: what is derived, from which pairs, and alike through every way in."""

import json

import numpy as np
import pandas as pd
import pytest
import shop
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.config.training import configure
from clickleaf.data.inference import infer_schema
from clickleaf.data.log import Log

FRAME, LATER = shop.joined(shop.visits(5000)), shop.joined(shop.visits(2000, 1))


def schema_of(data, **options):
    return infer_schema(Log(data, configure(label="click", **options)))


def numbers(schema, data):
    (batch,) = Log(data, schema.config).map(schema, lambda batch, *_: batch, labelled=False)
    return dict(zip((column.number_name for column in schema.number_columns), batch.numbers, strict=True)), batch


@pytest.fixture(scope="module")
def trained():
    return clickleaf.train(FRAME, "click")


SCHEMA = schema_of({"click": [0, 1], "a": ["x", "y"], "b": [["x"], []]}, matches=[["a", "b"]])
values = st.sampled_from(["x", " x", "y", "7", "7.0", None])


@given(st.lists(st.tuples(values, st.none() | st.lists(values, max_size=40)), min_size=1, max_size=9))
def test_a_match_beside_plain_python(rows):
    found, batch = numbers(SCHEMA, {"a": [row[0] for row in rows], "b": [row[1] for row in rows]})
    same = {" x": "x", "7.0": "7"}
    for row, (value, entries) in enumerate(rows):
        value, entries = same.get(value, value), [same.get(entry, entry) for entry in entries or () if entry]
        places = [entries[::-1].index(value) + 1, entries.index(value) + 1] if value in entries else [np.nan] * 2
        derived = [found[f"b~a.{how}"][row] for how in ("has", "count", "from_end", "from_start")]
        np.testing.assert_array_equal(derived, [value in entries, entries.count(value), *places])
        assert np.diff(batch.bags.offsets)[row] == len(set(entries))


def test_pairs_are_found_or_named():
    tagged = FRAME.assign(tags=[["red", "new"]] * len(FRAME))
    assert schema_of(tagged).matches == [("recent", "item_id")]
    assert schema_of(tagged, matches=[["Brand", "tags"]]).matches == [("tags", "brand")]
    assert schema_of(tagged, matches=[]).matches == []
    with pytest.raises(InputError, match="--sets"):
        schema_of(tagged, matches=[["brand", "page"]])
    with pytest.raises(InputError, match="Did you mean 'recent'"):
        schema_of(tagged, matches=[["recnt", "page"]])


def test_similarity():
    frame = FRAME[:50].copy()
    frame.at[3, "taste"], frame.at[4, "taste"] = None, [0.0] * shop.LENGTH
    found, _ = numbers(schema_of(frame), frame)
    taste, looks = np.stack(FRAME["taste"][:50]), np.stack(FRAME["looks"][:50])
    dot = (taste * looks).sum(axis=1)
    cosine = dot / np.linalg.norm(taste, axis=1) / np.linalg.norm(looks, axis=1)
    dot[3:5], cosine[3:5] = [np.nan, 0], np.nan
    np.testing.assert_allclose([found["taste~looks.dot"], found["taste~looks.cosine"]], [dot, cosine])


def test_it_nears_the_truth(trained):
    scores = clickleaf.evaluate(trained, LATER, baseline="true_p")
    assert scores.log_loss < 1.03 * scores.baseline.scores.log_loss


@pytest.mark.parametrize("spell", ["|".join, " ".join, "; ".join, json.dumps])
def test_lists_as_text(spell, tmp_path):
    as_text = FRAME[:800].assign(recent=FRAME["recent"][:800].map(spell))
    as_text.to_csv(tmp_path / "log.csv", index=False)
    schema = schema_of(tmp_path / "log.csv", sets="recent")
    (read, batch), (expected, typed) = numbers(schema, tmp_path / "log.csv"), numbers(schema_of(FRAME), FRAME[:800])
    assert read.keys() == expected.keys() and np.array_equal(batch.bags.keys, typed.bags.keys)
    np.testing.assert_allclose(batch.numbers, typed.numbers, rtol=1e-12)


def test_every_way_in_gives_one_p(trained, tmp_path):
    rows = LATER[:200]
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    trained.snapshot().save(tmp_path / "model")
    dicts = json.loads(rows.to_json(orient="records"))
    shouted = [{name.upper(): value for name, value in row.items()} for row in dicts]
    for data in (tmp_path / "rows.parquet", tmp_path / "rows.jsonl", dicts, shouted):
        np.testing.assert_allclose(clickleaf.load(tmp_path / "model").predict(data), trained.predict(rows), rtol=1e-6)


@pytest.mark.parametrize(("value", "problem"), [([1.5, 2.5], "list of 6 numbers"), (["a"] * 6, "list of numbers")])
def test_a_bad_vector_is_named(value, problem, trained):
    rows = LATER[:3].to_dict("records")
    rows[1]["taste"] = value
    with pytest.raises(InputError, match=f"Row 1.*'taste'.*{problem}"):
        trained.predict(rows)


def test_float_lists_that_are_no_vectors():
    ragged = pd.DataFrame({"click": [0, 1] * 20, "scores": [[0.5], [0.1, 0.2]] * 20, "ids": [[7.0, 9.0]] * 40})
    schema = schema_of(ragged)
    assert [(column.name, column.kind) for column in schema.columns] == [("ids", "set")]
    assert "differ in length" in schema.unused["scores"]


def test_the_model_keeps_no_real_vector(trained):
    kept = trained.probe.numbers[trained.schema.vector_rows["taste"]].T
    assert not set(map(tuple, kept)) & set(map(tuple, FRAME["taste"]))


def test_the_other_commands_take_them(cli, tmp_path):
    log, model = tmp_path / "log.parquet", tmp_path / "model"
    FRAME.assign(time=pd.date_range("2026-03-02", periods=len(FRAME), freq="1min")).to_parquet(log)
    assert cli("train", log, "--label", "click", "--time", "time", "--dry-run")[0] == 0
    _, out, _ = cli(
        "train", log, "--label", "click", "--time", "time", "--top-features", 3, "--trees", 20, "--out", model
    )
    assert "whether item_id is in recent" in out and "vector of 6 numbers" in out
    for command in (
        ["inspect"],
        ["explain", log],
        ["transform", log, "--out", tmp_path / "t.csv"],
        ["drift", log, "--at", "2026-03-04"],
    ):
        status, _, error = cli(command[0], model, *command[1:])
        assert status == 0, error
