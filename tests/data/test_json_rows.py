"""Rows that stay JSON must read as the dicts that a JSON decoder makes of them."""

import json

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickleaf import InputError
from clickleaf.config.training import Config
from clickleaf.data.json_rows import JsonRows
from clickleaf.data.schema import Column, Schema
from clickleaf.serve.rows import batch_of

SCHEMA = Schema(Config(), [Column("x", "number"), Column("n", "integer"), Column("c", "category", case="any")], rules=2)
NUMBERS = st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text("aA7.0 ,:}]{[é\u0301É", max_size=12) | st.sampled_from(["NA", "true", "7.0", 'say "so"'])
STYLES = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}, {"separators": (" , ", " : ")}])
ROWS = st.fixed_dictionaries(
    {"x": NUMBERS, "n": st.integers(-9, 3000) | NUMBERS, "unused": TEXTS, "c": TEXTS | NUMBERS}
)


def rows_of(text, most=100):
    return JsonRows.of(msgspec.Raw(text.encode()), most)


def outcome(rows):
    try:
        batch = batch_of(SCHEMA, rows, {}, "rows")
    except InputError as error:
        return str(error)
    return np.nan_to_num(batch.numbers + 0, nan=-7.5).tolist(), batch.keys.tolist()


@settings(max_examples=300)
@given(st.lists(ROWS, min_size=2, max_size=4), STYLES)
def test_rows_that_are_laid_out_alike_read_as_their_dicts(dicts, style):
    text = json.dumps(dicts, ensure_ascii=False, sort_keys=True, **style)
    rows = rows_of(text)
    assert rows or "\\" in text or "}" in f"{dicts[0]['unused']}{dicts[0]['c']}"
    if rows:
        decoded = msgspec.json.decode(text)
        assert list(rows) == [rows[n] for n in range(len(rows))] == decoded
        assert rows.column("c") == [row["c"] for row in decoded]
        assert outcome(rows) == outcome(decoded)


@pytest.mark.parametrize(
    "text",
    [
        '[{"a":1,"b":2},{"b":2,"a":1}]',
        '[{"a":1,"b":2},{"a":1}]',
        '[{"a":1},{"a":1,"b":2}]',
        '[{"a":1,"a":2},{"a":1,"a":2}]',
        '[{"a":1},{"a": 1}]',
        '[{"a":1},{"a":[1]}]',
        '[{"a":{"b":1}},{"a":{"b":1}}]',
        '[{"a":1},7]',
        '[{"a":1},{}]',
        "[{},{}]",
        "[1,2]",
        "[]",
        "null",
        '[{"a":1},{"a":1},{"a":1},{"a":1}]',
    ],
)
def test_any_other_array_is_left_to_the_decoder(text):
    assert rows_of(text, most=3) is None
