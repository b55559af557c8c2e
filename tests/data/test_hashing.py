"""One value has one key."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickleaf.data.hashing import ascii_case, seed_of
from clickleaf.data.parsing.categories import hash_array
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.numbers import read_numbers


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
    found = hash_array(pa.array(values), ascii_case(seed_of("c"))).tolist()
    assert len({*zip(found, keys(lowered), strict=True)}) == len(set(found)) == len(set(keys(lowered)))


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
