"""Numbers, however they are spelled."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickleaf import InputError
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.numbers import read_numbers


def cells(values, decimal=None):
    return Cells("c", pa.array(values), lambda row: f"line {row}", decimal)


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
