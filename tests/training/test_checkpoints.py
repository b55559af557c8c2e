"""Training that is stopped partway, or does not fit."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import make_log, state_of

import clickleaf
from clickleaf import InputError
from clickleaf.data.readers import parquet
from clickleaf.data.storage import partition
from clickleaf.training import checkpoints, single_pass, train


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
    monkeypatch.setattr(parquet, "rows_per_chunk", lambda columns: 5000)
    monkeypatch.setattr(single_pass, "OPENING_ROWS", 10_000)
    monkeypatch.setattr(single_pass, "_HELD_OUT_ROWS", 40_000)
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
    monkeypatch.setattr(train, "remove_checkpoints", lambda folder: None)
    for seed in (1, 2):
        clickleaf.train(long_log, "click", recipe="trees", trees=3, seed=seed, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 6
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
