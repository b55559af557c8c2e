"""Parquet, JSON Lines, frames and folders."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from reading import assert_same, read, written

from clickleaf import InputError


def test_polars_frames_of_any_type_read_as_pandas_does(log):
    import polars as pl

    frame, types = pl.from_pandas(log), {"site": pl.Int128}
    objects = pl.Series("ad", list(log["ad"]), pl.Object)
    for other in (frame, frame.cast(types | {"ad": pl.Categorical}), frame.with_columns(objects), pa.table(frame)):
        assert_same(read(other)[1], read(log)[1])


def test_folders_globs_and_their_order(tmp_path):
    for day in (10, 2, 1):
        written(tmp_path, f"click,day\n1,{day}\n0,{day}\n", f"logs/day_{day}.csv")
    written(tmp_path, "", "logs/_SUCCESS")
    for data in (tmp_path / "logs", str(tmp_path / "logs/day_*.csv"), [tmp_path / "logs", tmp_path / "logs/day_1.csv"]):
        assert read(data)[1].numbers[0].tolist() == [1, 1, 2, 2, 10, 10]
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "absent.csv")


def test_parquet_with_partitions_structs_lists_and_a_new_column(tmp_path):
    for day in range(20):
        columns = {"click": [0, 1], "user": [{"age": 30.5, "city": "x"}, None], "tags": [["a", "b", "a"], None]}
        (tmp_path / f"day={day}").mkdir()
        pd.DataFrame(columns | ({"added": [1.5, 2.5]} if day == 13 else {})).to_parquet(
            tmp_path / f"day={day}/part.parquet"
        )
    schema, batch = read(tmp_path)
    kinds = {column.name: column.kind for column in schema.columns}
    assert kinds == {"day": "integer", "user.age": "number", "user.city": "category", "tags": "set", "added": "number"}
    assert np.isfinite(batch.numbers[-1]).sum() == 2
    assert np.diff(batch.bags.offsets)[:2].tolist() == [2, 0]


def test_json_lines_with_mixed_types_absent_keys_and_a_bad_line(tmp_path):
    rows = [
        {"click": 1, "item": 7, "day": "2026-01-01"},
        {"click": 0, "item": "7"},
        {"click": 0, "item": 2**70, "day": None},
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    keys = read(written(tmp_path, text, "a.jsonl"), categorical="day")[1].keys
    assert keys[0, 0] == keys[0, 1] != keys[0, 2]
    assert keys[1, 1] == keys[1, 2]
    assert read(written(tmp_path, text.split("\n")[0], "a.jsonl"), categorical="day")[1].keys[1, 0] == keys[1, 0]
    with pytest.raises(InputError, match=r"a\.jsonl, line 4: '\{oops'"):
        read(written(tmp_path, text + "{oops\n", "a.jsonl"))
