"""An unkind machine: a full disk, two writers, no cache."""

import os
import resource
import signal
import subprocess
import sys

import pandas as pd
import pytest
from helpers import make_log, process


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("rough")
    make_log(60_000).to_csv(path / "log.csv", index=False)
    model.save(path / "model")
    return path


def with_a_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    "job",
    [
        ("predict", "model", "log.csv"),
        ("transform", "model", "log.csv"),
        ("snapshot", "model"),
        ("update", "model", "log.csv", "--threads", "1"),
    ],
    ids=lambda job: job[0],
)
def test_a_full_disk_is_a_message_and_spares_the_old_output(job, folder, tmp_path):
    out = tmp_path / "out.parquet"
    assert process(*job, "--out", out, cwd=folder).returncode == 0
    before = out.read_bytes()
    finished = process(*job, "--out", out, cwd=folder, preexec_fn=with_a_full_disk)
    assert (finished.returncode, finished.stderr.count("\n"), finished.stderr[:6]) == (1, 1, "Error:")
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], before)


def test_two_processes_on_one_output_leave_one_whole_file(folder, tmp_path):
    command = [sys.executable, "-m", "clickleaf", "predict", "model", "log.csv", "--out", tmp_path / "p.csv"]
    children = [subprocess.Popen([*command, "--columns", name], cwd=folder) for name in ("ad", "site")]
    assert [child.wait(120) for child in children] == [0, 0]
    assert pd.read_csv(tmp_path / "p.csv").shape == (60_000, 2)
    assert len(list(tmp_path.iterdir())) == 1


def test_it_runs_where_nothing_can_be_cached(tmp_path):
    (tmp_path / "edges.csv").write_text("1,2\n3,2\n")
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "edges.csv"))
    assert process("pagerank", tmp_path / "edges.csv", env=os.environ | nowhere).stdout.startswith("node,rank\n2,")
