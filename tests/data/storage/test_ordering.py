"""The order in which rows are learned."""

import pytest
from helpers import make_log, timed
from reading import assert_same, read

from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.storage.ordering import in_learning_order


@pytest.mark.parametrize("budget", [10**9, 200_000])
def test_rows_are_ordered_by_time_in_memory_or_on_disk(budget):
    frame = timed(make_log(20_000))
    (schema, ordered), shuffled = read(frame, time="time"), frame.sample(frac=1, random_state=0)
    with in_learning_order(Log(shuffled, schema.config), lambda log: log.batches(schema), budget) as spool:
        result = Batch.concatenate(list(spool))
    assert_same(result, ordered)
    assert result.serial.tolist() == list(range(20_000))
