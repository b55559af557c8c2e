"""Trees that grow across workers."""

import contextlib
import subprocess
import sys

import psutil
import pytest
from helpers import make_log
from services import wait_for

import clickleaf


@pytest.fixture(scope="module")
def later(later):
    return later.assign(note="", time="")


def tree_growers_under(pid):
    growers = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # helpers come and go while we look
            if "cluster.gang" in str(process.cmdline()):
                growers.append(process)
    return growers


@pytest.mark.parametrize("disturbed", [False, True])
def test_trees_grow_across_workers(disturbed, later, tmp_path):
    for part in range(4):
        make_log(8000, seed=10 + part).to_parquet(tmp_path / f"{part}.parquet")
    options = "--label", "click", "--recipe", "trees", "--memory", "0.02", "--tree-rows", "32000"
    options += "--cluster", "local:2", "--out", "model", *(("--trees", "500") if disturbed else ())
    with subprocess.Popen(
        [sys.executable, "-m", "clickleaf", "train", "*.parquet", *options],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        if disturbed:
            growers = wait_for(lambda: len(found := tree_growers_under(child.pid)) == 2 and found, 180)
            growers[0].kill()
        errors = child.communicate(timeout=120)[1]
    if disturbed:
        assert (child.returncode, (tmp_path / "model").exists()) == (1, False)
        assert "across the cluster failed" in errors
    else:
        assert child.returncode == 0, errors
        whole = clickleaf.train(tmp_path / "*.parquet", "click", recipe="trees")
        scores = [clickleaf.evaluate(model, later).log_loss for model in (clickleaf.load(tmp_path / "model"), whole)]
        assert scores[0] == pytest.approx(scores[1], rel=0.005)
