"""Reports as ad platforms export them."""

import numpy as np
import pytest
from reading import read, written

from clickleaf import InputError

HEADER = "Search term,Group,Share,Impr.,Clicks"
ROWS = [f"term {n},g{n % 3},{20 + n}.5%,{100 + n},{n % 4}" for n in range(40)]
SHOWN, CLICKED = sum(range(100, 140)), 60


def report(tmp_path, lines, encoding="utf-8"):
    return read(written(tmp_path, "\n".join([*lines, ""]).encode(encoding)), label="Clicks", out_of="Impr.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([], ['Total: Account,, --,"99,000",700', "Total: Search,,,5,1"]),
        ([], [f"Total,-,-,{SHOWN},{CLICKED}", "", '"©2026 Some Corporation. All rights reserved. "']),
        ([], [f"Grand total,,,{SHOWN},{CLICKED}"]),
        ([f",,,{SHOWN},{CLICKED}"], []),
    ],
)
def test_totals_and_notices_are_no_rows(above, below, encoding, tmp_path):
    batch = report(tmp_path, ["Search terms report", HEADER, *above, *ROWS, *below], encoding)[1]
    assert (len(batch), batch.trials.sum(), batch.clicks.sum()) == (40, SHOWN, CLICKED)


def test_a_real_row_may_be_named_total_or_nothing(tmp_path):
    assert len(report(tmp_path, [HEADER, ",,,900,3", *ROWS, "total gym,g1,5%,900,3", "total,g1,5%,900,3"])[1]) == 43


def test_a_cut_off_row_is_no_footer(tmp_path):
    with pytest.raises(InputError, match="'term 4' has 1 values"):
        report(tmp_path, [HEADER, *ROWS, "term 4"])


def test_dashes_bounds_and_blank_counts(tmp_path):
    schema, batch = report(tmp_path, [HEADER, *ROWS, "a,g1, --,7,", "b,g1,< 10%,8, --", "c,g1,> 90%,,"])
    assert schema.number_columns[0].name == "Share"
    np.testing.assert_equal(batch.numbers[0, -3:], [np.nan, 0.1, 0.9])
    assert (batch.clicks[-3:].tolist(), batch.trials[-3:].tolist()) == ([0, 0, 0], [7, 8, 0])


def test_a_few_rows_clicks_are_capped(tmp_path, caplog):
    assert report(tmp_path, [HEADER, *ROWS, "a,g1,5%,1,2", "b,g1,5%,0,1"])[1].clicks.sum() == CLICKED + 1
    assert "2 rows have more clicks than impressions" in caplog.text
