"""Times, however they are spelled."""

import pandas as pd
import pyarrow as pa
import pytest

from clickleaf import InputError
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.times import find_format, read_times


def cells(values, decimal=None):
    return Cells("c", pa.array(values), lambda row: f"line {row}", decimal)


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


def test_a_later_log_may_spell_times_otherwise():
    assert read_times(cells(["14.03.2026 15:09"]), None, "UTC") == read_times(cells([1773500940]), "%m/%d/%Y", "UTC")
