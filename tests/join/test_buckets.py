"""A join past the memory budget."""

import numpy as np
import pandas as pd
import traffic

import clickleaf


def test_a_join_on_disk_equals_one_in_memory(tmp_path):
    frame = traffic.simulate(120_000, days=1, click_rate=0.2)
    sources = traffic.write_events(tmp_path, pd.concat([frame, frame[:500]]).sample(frac=1, random_state=0))
    reports = [clickleaf.join(*sources, "5m", tmp_path / f"{gb}.parquet", memory=gb) for gb in (2, 0.01)]
    assert reports[0] == reports[1]
    assert reports[0].duplicate_impressions == 500
    rows = pd.read_parquet(tmp_path / "0.01.parquet")
    pd.testing.assert_frame_equal(rows, pd.read_parquet(tmp_path / "2.parquet"))
    assert np.array_equal(rows["click"], frame.set_index("request_id")["click_delay"][rows["request_id"]] <= 300)
