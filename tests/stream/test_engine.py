"""Crashes, signals and an operator's commands."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import traffic
from services import wait_for
from traffic import DAY, HOUR, START, run_stream

import clickleaf
from clickleaf import InputError, Stream
from clickleaf.model import file
from clickleaf.stream import engine


def test_unreadable_times_and_a_model_that_needs_more_are_refused(world, tmp_path, cli):
    frame, state = world[1][:600], tmp_path / "state"
    for name, rows in zip("ab", traffic.events_of(frame), strict=True):
        rows.assign(time=rows["time"].dt.strftime("%d/%m/%Y %H:%M:%S")).to_csv(tmp_path / f"{name}.csv", index=False)
    arguments = (
        "stream",
        world[0],
        "--impressions",
        tmp_path / "a.csv",
        "--clicks",
        tmp_path / "b.csv",
        "--state",
        state,
    )
    status, _, errors = cli(*arguments, "--until-end")
    assert (status, "--time-format" in errors) == (2, True)
    assert cli(*arguments, "--until-end", "--time-format", "%d/%m/%Y %H:%M:%S")[0] == 0
    clickleaf.train(frame.assign(slot_size=frame["age"]), "click", recipe="online", time="time").save(tmp_path / "more")
    assert "no column 'slot_size'" in cli("state", "adopt", state, tmp_path / "more")[2]
    assert "no rows" in cli("state", "rollback", state, "--to", "2031-01-01")[2]


def test_a_source_without_a_column_and_a_window_that_does_not_fit(world, tmp_path):
    with pytest.raises(InputError, match="no column 'price'"):
        run_stream(world, tmp_path, world[1][:500].drop(columns="price"))
    frame = world[1][:20_000]
    cramped = run_stream(world, tmp_path / "cramped", frame, memory=0.0005, guard=False)
    roomy = run_stream(world, tmp_path / "roomy", frame, guard=False)
    assert list((tmp_path / "cramped/state/kept").glob("waiting-*"))
    assert [cramped[name] for name in ("impressions", "positives")] == [roomy["impressions"], roomy["positives"]]
    assert cramped["log_loss"] == pytest.approx(roomy["log_loss"], rel=0.01)  # it moves with the coverage
    assert cramped["click_coverage"] == pytest.approx(roomy["click_coverage"], abs=0.03)


def command(world, folder, *options):
    sources = "--impressions", folder / "impressions.parquet", "--clicks", folder / "clicks.parquet"
    arguments = "stream", world[0], *sources, "--state", folder / "state", "--json", *options
    return [sys.executable, "-m", "clickleaf", *map(str, arguments)]


def test_crashes_and_a_full_disk_end_as_an_undisturbed_run(world, tmp_path, monkeypatch):
    frame = traffic.broken(world[1][:70_000], "halved", START + 3.3 * DAY)
    expected = run_stream(world, tmp_path, frame)
    assert expected["guard_trips"] == 1
    shutil.rmtree(tmp_path / "state")
    ticks = itertools.count(0, 0.25)  # so that checkpoints come every few steps, however fast the machine is
    monkeypatch.setattr(engine, "time", SimpleNamespace(**vars(time) | {"monotonic": ticks.__next__}))
    random, write = np.random.default_rng(0), file.write

    def fail_now_and_then(*arguments, **options):
        if random.random() < 0.2:
            raise OSError(28, "No space left on device")
        return write(*arguments, **options)

    monkeypatch.setattr(file, "write", fail_now_and_then)
    failures = 0
    while True:
        try:
            status = run_stream(world, tmp_path, frame)
            break
        except OSError:
            failures += 1
    assert failures > 2
    assert status == expected


def test_signals_and_a_second_process(world, tmp_path):
    expected = run_stream(world, tmp_path, world[1][:30_000])
    shutil.rmtree(tmp_path / "state")
    sources = tmp_path / "impressions.parquet", tmp_path / "clicks.parquet"
    for stop in (signal.SIGKILL, signal.SIGTERM):
        (tmp_path / "state/status.json").unlink(missing_ok=True)
        with subprocess.Popen(command(world, tmp_path, "--regrow", "never"), stdout=subprocess.PIPE) as child:
            wait_for((tmp_path / "state/status.json").exists)
            with pytest.raises(InputError, match="Another process"):
                Stream(world[0], *sources, tmp_path / "state").run(True)
            child.send_signal(stop)
            assert child.wait(30) == (0 if stop == signal.SIGTERM else -9)
    assert json.loads(subprocess.check_output(command(world, tmp_path, "--until-end"))) == expected


def test_operating_a_running_stream_of_growing_files(world, tmp_path, cli):
    frame = world[1][:40_000]
    lines = dict(zip(("impressions", "clicks"), traffic.events_of(frame), strict=True))
    state, first = tmp_path / "state", frame["time"].iloc[0]

    def append(hour, hours=1):
        for name in ("clicks", "impressions"):
            part = lines[name][lines[name]["time"].between(first + hour * HOUR, first + (hour + hours) * HOUR, "left")]
            with (tmp_path / f"{name}.jsonl").open("ab") as out:
                out.write(b"\n".join(traffic.messages(part)) + b"\n")

    def caught_up(hour):
        wait_for(lambda: (stream.status.get("event_time") or 0) >= (first + hour * HOUR).timestamp() - 420)
        return clickleaf.load(state / "model.clickleaf").rows

    append(0)
    stream = Stream(world[0], tmp_path / "impressions.jsonl", tmp_path / "clicks.jsonl", state)
    thread = threading.Thread(target=stream.run)
    thread.start()
    try:
        learned = caught_up(1)
        assert "Paused" in cli("state", "pause", state)[1]
        learned = caught_up(1)
        append(1)
        assert caught_up(2) == learned
        assert json.loads(cli("state", "status", state, "--json")[1])["guard"] == "paused"
        assert "Resumed" in cli("state", "resume", state)[1]
        append(2, 2)
        assert caught_up(4) > learned
        assert cli("state", "rollback", state, "--to", (first + HOUR).isoformat())[0] == 0
        assert caught_up(4) == learned
        clickleaf.train(frame[:3000], "click", time="time", recipe="online", ignore="price").save(tmp_path / "other")
        waiting = stream.status["waiting"]
        assert (
            f"{waiting:,} waiting impressions are kept"
            in cli("state", "adopt", state, tmp_path / "other", "--force")[1]
        )
        append(4)
        assert 3000 + waiting < caught_up(5) < 10_000
    finally:
        stream.stopping.set()
        thread.join()
    period = "--since", (first + 4.5 * HOUR).isoformat(), "--until", (first + 9 * HOUR).isoformat()
    before = clickleaf.load(state / "model.clickleaf").rows
    assert cli("state", "exclude", state, *period)[0] == 0
    assert clickleaf.load(state / "model.clickleaf").rows < before
