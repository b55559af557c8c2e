"""How far time has come in a partition."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clickleaf.join.watermark import PartitionCursor


@given(st.lists(st.integers(0, 400) | st.just(10**6), min_size=1, max_size=40), st.integers(1, 200))
def test_a_watermark_does_not_depend_on_how_polls_cut_it(offsets, size):
    times, whole, cut = np.arange(300.0) + np.resize(offsets, 300), PartitionCursor(), PartitionCursor()
    due = [cut.arrive(part, np.zeros(len(part), bool), 5) for part in np.split(times, range(size, 300, size))]
    assert np.array_equal(np.concatenate(due), whole.arrive(times, np.zeros(300, bool), 5))
    assert cut == whole
