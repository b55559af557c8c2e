"""Logs past the memory budget, and training that is stopped partway."""

import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import traffic
from conftest import make_log, state_of, timed

import clickleaf
from clickleaf import InputError
from clickleaf.data import partition
from clickleaf.evaluation import scorecard, tally
from clickleaf.model import checkpoints, streaming, training


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "log.parquet"
    timed(make_log(60_000), step="10s").sample(frac=1, random_state=0).to_parquet(path, row_group_size=5000)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"label": "click", "time": "time", "label_delay": "10m", "trees": 10, "tree_rows": 5000},
        {"label": "click", "recipe": "online"},
        {"label": "site", "learner": "hierarchical-softmax", "passes": 2, "rate": 0.1},
    ],
    ids=["fresh", "streamed", "classes"],
)
def test_training_resumes_to_the_same_model(options, long_log, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(partition, "PARTITION_ROWS", 20_000)
    monkeypatch.setattr(streaming, "OPENING_ROWS", 10_000)
    monkeypatch.setattr(streaming, "_HELD_OUT_ROWS", 40_000)
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    expected, keep, stops = clickleaf.train(long_log, bits=14, **options), checkpoints.Checkpoints.keep, 0

    def keep_and_stop(*arguments):
        keep(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoints, "keep", keep_and_stop)
    while True:
        try:
            model = clickleaf.train(long_log, bits=14, checkpoint=tmp_path / "progress", **options)
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops > 1
    assert "Resuming" in caplog.text
    assert not (tmp_path / "progress").exists()
    assert state_of(model, tmp_path) == state_of(expected, tmp_path)


def test_another_commands_checkpoint_is_not_taken(long_log, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(training, "remove_checkpoints", lambda folder: None)
    for seed in (1, 2):
        clickleaf.train(long_log, "click", recipe="trees", trees=3, seed=seed, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
    assert "Resuming" not in caplog.text


def test_ctrl_c_leaves_no_file(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    command = [
        sys.executable,
        "-m",
        "clickleaf",
        "train",
        "-",
        "--label",
        "click",
        "--memory",
        "0.01",
        "--out",
        "model",
    ]
    environment, rows = os.environ | {"TMPDIR": str(temporary)}, make_log(100_000)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, cwd=tmp_path, env=environment
    ) as child:
        for header in (True, *[False] * 8):
            child.stdin.write(rows.to_csv(index=False, header=header).encode())
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate(timeout=60)[1]
    assert child.returncode == 130
    assert list(tmp_path.rglob("*")) == [temporary]


def test_more_tree_rows_than_fit_are_refused(long_log):
    with pytest.raises(InputError, match=r"60,000 rows need --memory 0\.0\d"):
        clickleaf.train(long_log, "click", tree_rows=10**6, memory=0.01)


def test_scores_in_bounded_memory(model, long_log, tmp_path, monkeypatch):
    exact = clickleaf.evaluate(model, long_log, by="site", baseline="true_p")
    monkeypatch.setattr(tally, "MOST_CELLS", 4000)
    monkeypatch.setattr(scorecard, "MOST_CHARTED_ROWS", 3000)
    pooled = clickleaf.evaluate(model, long_log, by="site", baseline="true_p", html=tmp_path / "page.html")
    assert list(pooled.groups) == list(exact.groups)
    pairs = (
        (pooled, exact),
        (pooled.baseline.scores, exact.baseline.scores),
        (pooled.groups["102"], exact.groups["102"]),
    )
    for ours, wanted in pairs:
        assert (ours.rows, ours.log_loss) == (wanted.rows, pytest.approx(wanted.log_loss, rel=1e-12))
        assert ours.auc == pytest.approx(wanted.auc, abs=2e-4)
    assert "a random 3,000 rows" in (tmp_path / "page.html").read_text()


def test_a_join_on_disk_equals_one_in_memory(tmp_path):
    frame = traffic.simulate(120_000, days=1, click_rate=0.2)
    sources = traffic.write_events(tmp_path, pd.concat([frame, frame[:500]]).sample(frac=1, random_state=0))
    reports = [clickleaf.join(*sources, "5m", tmp_path / f"{gb}.parquet", memory=gb) for gb in (2, 0.01)]
    assert reports[0] == reports[1]
    assert reports[0].duplicate_impressions == 500
    rows = pd.read_parquet(tmp_path / "0.01.parquet")
    pd.testing.assert_frame_equal(rows, pd.read_parquet(tmp_path / "2.parquet"))
    assert np.array_equal(rows["click"], frame.set_index("request_id")["click_delay"][rows["request_id"]] <= 300)
