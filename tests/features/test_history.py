"""Counters that decay, and when a label reaches them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import flipped

from clickleaf.features.history import History


@given(st.integers(0, 250), st.integers(1, 299))
def test_a_label_reaches_history_exactly_when_its_delay_has_passed(small, row, cut):
    schema, batch = small

    def readings(rows, *cuts):
        history = History.empty(schema, [(0,), (0, 1)], 0.25)
        return np.hstack(
            [history.read_and_count(rows.take(slice(*span))) for span in zip((0, *cuts), (*cuts, 300), strict=True)]
        )

    changed = (readings(batch) != readings(flipped(batch, row), cut)).any(axis=0)
    assert np.array_equal(changed, batch.time >= batch.time[row] + 1800)


def test_history_is_a_decayed_count(small):
    schema, batch = small
    history = History.empty(schema, [(0,)], 0.25)
    readings = dict(
        zip((v.name for v in history.variables(schema)), history.read_and_count(batch)[1:, -1], strict=True)
    )
    age = batch.time[-1] - batch.time - 1800
    same_ad = (batch.keys[0] == batch.keys[0, -1]) & (age >= 0)
    assert np.expm1(readings["ad_count_2h"]) == pytest.approx(np.sum(0.5 ** (age[same_ad] / 7200)), rel=1e-5)
