"""A real Dask scheduler and worker processes, on loopback."""

import json
import os
import signal
import threading

import dask.dataframe
import distributed
import numpy as np
import pandas as pd
import pytest
import traffic
from helpers import make_log, timed
from services import wait_for
from workers import pause_before_search, use_small_pieces

import clickleaf
from clickleaf import InputError
from clickleaf.cluster import on_dask
from clickleaf.cluster.executor import ClusterError

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **LOOPBACK) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        connected.register_worker_callbacks(use_small_pieces)
        yield connected


@pytest.fixture(scope="module")
def later(later):
    return later.assign(note="", time="")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One log, out of order, in three formats. Its notes have line breaks that no cut may fall on."""
    folder, frame = tmp_path_factory.mktemp("files"), timed(make_log(40_000), step="10s").sample(frac=1, random_state=0)
    frame = frame.assign(note="two\nlines", time=frame["time"].astype(str))
    frame.to_csv(folder / "log.csv", index=False)
    frame.to_parquet(folder / "log.parquet", row_group_size=5000)
    frame.to_json(folder / "log.jsonl", orient="records", lines=True)
    return folder


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.jsonl"])
def test_predictions_are_identical(name, client, files, model, cli, tmp_path):
    model.save(tmp_path / "model")
    command = "predict", tmp_path / "model", files / name, "--columns", "ad"
    assert cli(*command, "--cluster", client.scheduler.address) == cli(*command)


def test_frames_and_dask_frames(client, model, log):
    frame = dask.dataframe.from_pandas(log, npartitions=3)
    for data, cluster in ((log, client), (frame, client), (frame, None)):
        assert np.array_equal(model.predict(data, cluster=cluster), model.predict(log))
    with client.as_current():
        assert np.array_equal(model.predict(frame), model.predict(log))
    assert np.array_equal(clickleaf.train(frame, "click", cluster=client).predict(log), model.predict(log))


def test_statistics_merge_and_history_stays_point_in_time(client, files, later):
    options = {"time": "time", "label_delay": "10m", "trees": 10}
    here, there = (clickleaf.train(files / "log.csv", "click", cluster=c, **options) for c in (None, client))
    rows = timed(later, "2026-03-06 15:10", "1s")
    np.testing.assert_allclose(there.predict(rows), here.predict(rows), rtol=1e-5)
    assert there.held_out.log_loss == pytest.approx(here.held_out.log_loss, rel=1e-6)


@pytest.mark.parametrize("learner", ["logistic", "ftrl", "bopr", "fm", "ffm", "wide-deep", "dcn"])
def test_mixed_learners_are_as_good(learner, client, files, later):
    options = {"recipe": "online", "learner": learner, "tree_rows": 10_000, "bits": 16}
    models = (clickleaf.train(files / "log.parquet", "click", cluster=c, **options) for c in (None, client))
    here, there = (clickleaf.evaluate(model, later).log_loss for model in models)
    assert there == pytest.approx(here, rel=0.008)  # so few rows leave the copies little to agree on


def test_many_classes(client, files, later):
    models = (clickleaf.train(files / "log.csv", "site", learner="softmax", cluster=c) for c in (None, client))
    here, there = (clickleaf.evaluate(model, later, cluster=client).log_loss for model in models)
    assert there == pytest.approx(here, rel=0.003)


@pytest.mark.parametrize("replay", [False, True])
def test_scores_are_the_same(replay, client, files, model):
    options = {"by": "site", "baseline": "true_p", "replay": replay}
    here, there = (clickleaf.evaluate(model, files / "log.csv", cluster=c, **options) for c in (None, client))
    assert (there.log_loss, there.auc) == pytest.approx((here.log_loss, here.auc), rel=1e-9)
    assert there.groups["102"].rows == here.groups["102"].rows
    assert there.baseline.log_loss_difference.high == pytest.approx(here.baseline.log_loss_difference.high)


def test_joins_and_studies_are_the_same(client, files, tmp_path):
    events = traffic.events_of(traffic.simulate(30_000, days=1, click_rate=0.2).sample(frac=1, random_state=0))
    for name, frame in zip(("shown.csv", "clicked.csv"), events, strict=True):
        frame.to_csv(tmp_path / name, index=False)
    sources = tmp_path / "shown.csv", tmp_path / "clicked.csv"
    here, there = (
        clickleaf.join(*sources, "5m", tmp_path / f"{n}.csv", cluster=c) for n, c in enumerate((None, client))
    )
    assert here == there
    assert (tmp_path / "0.csv").read_bytes() == (tmp_path / "1.csv").read_bytes()
    here, there = (clickleaf.study("importance", files / "log.csv", label="click", cluster=c) for c in (None, client))
    assert here == there


def test_errors_name_the_same_place(client, files, model, tmp_path):
    lines = (files / "log.jsonl").read_text().splitlines()
    lines[30_000] = json.dumps(json.loads(lines[30_000]) | {"price": "cheap"})
    (tmp_path / "bad.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 30001, column 'price'"):
        model.predict(tmp_path / "bad.jsonl", cluster=client)
    pd.read_parquet(files / "log.parquet").drop(columns="ad").to_parquet(tmp_path / "short.parquet")
    with pytest.raises(InputError, match="no column 'ad'"):
        model.predict(tmp_path / "short.parquet", cluster=client)


@pytest.mark.parametrize("leads", [True, False])
def test_a_worker_is_killed_mid_job(leads, client, files, later, tmp_path):
    options = {"time": "time", "trees": 30, "tree_rows": 10_000, "cluster": client}
    expected, killed = clickleaf.train(files / "log.csv", "click", **options).predict(later := timed(later)), []

    def kill():
        wait_for((tmp_path / "paused").exists)
        workers, running = client.run(os.getpid), client.processing()
        killed.extend(w for w in workers if any(key.startswith("job") for key in running[w]) == leads)
        os.kill(workers[killed[0]], signal.SIGKILL)
        (tmp_path / "resume").touch()

    wait_for(lambda: not client.who_has())
    client.run(pause_before_search, tmp_path)
    (killer := threading.Thread(target=kill)).start()
    model = clickleaf.train(files / "log.csv", "click", **options)
    killer.join()
    client.wait_for_workers(2)
    assert len(killed) == 1
    np.testing.assert_allclose(model.predict(later), expected, rtol=0.02)


def test_a_cluster_without_workers_is_an_error(files, monkeypatch):
    monkeypatch.setattr(on_dask, "PATIENCE", 0.5)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as cluster, pytest.raises(ClusterError, match="no worker"):
        clickleaf.train(files / "log.csv", "click", cluster=cluster.scheduler_address)
