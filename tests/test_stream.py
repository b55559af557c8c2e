import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
import traffic
from hypothesis import given
from hypothesis import strategies as st
from services import wait_for
from traffic import DAY, HOUR, START, write_lines

import clickleaf
from clickleaf import InputError, Stream
from clickleaf.model import file
from clickleaf.stream import engine, trainer
from clickleaf.stream.inlet import Lane
from clickleaf.stream.signals import Signals
from clickleaf.stream.sources import files

FAULT_START = START + 4 * DAY


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A model of three days' traffic, and the two days that follow."""
    frame = traffic.simulate(400_000, days=5, click_rate=0.06, users=5000)
    path = tmp_path_factory.mktemp("world") / "model"
    past = frame["time"] < START + 3 * DAY
    clickleaf.train(frame[past], "click", time="time", label_delay="10m", position="position", trees=40).save(path)
    return path, frame[~past]


def run(world, folder, frame, until=None, **settings):
    sources = traffic.write_events(folder, frame, until)
    return Stream(world[0], *sources, folder / "state", **{"regrow": "never"} | settings).run(until_end=True)


def level(folder, frame, at):
    """The published model's mean prediction over the true one, on nearby impressions as if shown at a given time."""
    soon = frame[frame["time"].between(at - HOUR, at + HOUR)]
    model = clickleaf.load(folder / "state/model.clickleaf")
    return model.predict(soon.assign(time=at)).mean() / soon["true_p"].mean()


def test_a_healthy_stream_is_joined_and_learned(world, tmp_path):
    before = world[0].read_bytes()
    status = run(world, tmp_path, world[1], publish=str(tmp_path / "shelf"))
    report = clickleaf.join(
        tmp_path / "impressions.parquet", tmp_path / "clicks.parquet", "10m", tmp_path / "joined.csv"
    )
    for name in ("impressions", "positives", "late_clicks", "orphan_clicks"):
        assert status[name] == getattr(report, name)
    assert (status["guard_trips"], status["guard"]) == (0, "watching")
    assert status["calibration"] == pytest.approx(1, abs=0.04)
    assert status["ne"] < 0.97
    assert world[0].read_bytes() == before
    published = clickleaf.load(tmp_path / "shelf" / (tmp_path / "shelf/latest").read_text())
    rows = world[1][-100:].assign(time=START + 5 * DAY + HOUR)
    assert np.array_equal(published.predict(rows), clickleaf.load(tmp_path / "state/model.clickleaf").predict(rows))
    assert (
        Stream(world[0], tmp_path / "impressions.parquet", tmp_path / "clicks.parquet", tmp_path / "state").run(True)
        == status
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cut", "No clicks|Too few"),
        ("halved", "Too few"),
        ("doubled", "Too many"),
        ("tablet", "device = tablet"),
        ("feature", "ad "),
    ],
)
def test_the_guard_trips_says_why_and_reconnects(fault, reason, world, tmp_path):
    frame = world[1][world[1]["time"].between(FAULT_START - 12 * HOUR, FAULT_START + 16 * HOUR)]
    damaged, during = traffic.broken(frame, fault, FAULT_START), FAULT_START + 5.9 * HOUR
    watched = frame[frame["device"] == "tablet"] if fault == "tablet" else frame
    status = run(world, tmp_path / "during", damaged, during)
    assert (status["guard"], status["guard_trips"]) == ("tripped", 1)
    assert pd.Series([status["faults"][0]["reason"]]).str.contains(reason).all()
    assert level(tmp_path / "during", watched, during) == pytest.approx(1, abs=0.1)
    status = run(world, tmp_path / "after", damaged)
    assert (status["guard"], status["guard_trips"]) == ("watching", 1)
    if fault != "feature":
        run(world, tmp_path / "unguarded", damaged, during, guard=False)
        harm = level(tmp_path / "unguarded", watched, during) / level(tmp_path / "during", watched, during)
        assert harm > 1.05 if fault == "doubled" else harm < (0.95 if fault == "cut" else 0.99)


def test_segments_come_only_from_columns_with_few_values(log):
    """Within an advertiser, a new campaign would look like a broken feature."""
    tailed = log.assign(advertiser=np.where(log.index % 3, [f"a{n % 500}" for n in log.index], "largest"))
    schema = clickleaf.train(tailed, "click", recipe="online").schema
    segments = Signals(schema, np.zeros(len(schema.number_columns))).segments
    assert schema.columns[-1].levels == ("largest",)
    assert "traffic with site = 100" in segments
    assert not any("advertiser" in name for name in segments)


def test_late_clicks_are_corrected(tmp_path):
    frame = traffic.simulate(400_000, days=4, click_rate=0.1, median_delay=177, drift=0, users=2000)
    clickleaf.train(frame[:20_000], "click", time="time", recipe="online", label_delay="10m").save(tmp_path / "model")
    status = run([tmp_path / "model"], tmp_path, frame[20_000:])
    assert status["click_coverage"] == pytest.approx(0.8, abs=0.01)
    assert status["calibration"] == pytest.approx(1, abs=0.02)


def test_disorder_and_the_size_of_polls_change_nothing(world, tmp_path, monkeypatch):
    frame = world[1][:6000]
    expected = Stream(world[0], *write_lines(tmp_path / "a", frame), tmp_path / "a/state").run(True)
    jitter = pd.to_timedelta(np.random.default_rng(0).uniform(0, 50, len(frame)), "s")
    monkeypatch.setattr(files, "BLOCK_BYTES", 30_000)
    shuffled = frame.iloc[np.argsort(frame["time"] + jitter)]
    assert Stream(world[0], *write_lines(tmp_path / "b", shuffled), tmp_path / "b/state").run(True) == expected


def test_leaves_that_waited_teach_what_fresh_ones_would(world, tmp_path, monkeypatch):
    expected = run(world, tmp_path / "kept", world[1][:6000])
    monkeypatch.setattr(trainer, "lessons", None)
    assert run(world, tmp_path / "again", world[1][:6000])["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-9)


def test_malformed_events_and_a_wrong_clock_do_not_stop_it(world, tmp_path):
    impressions, clicks = write_lines(tmp_path, world[1][:3000])
    expected = Stream(world[0], impressions, clicks, tmp_path / "clean").run(True)
    lines = impressions.read_text().splitlines()
    event = json.loads(lines[0])
    odd = (
        event | {"request_id": "a", "price": "cheap"},
        event | {"request_id": None},
        event | {"request_id": "b", "time": "2031-01-01"},
    )
    lines[1000:1000] = ["{oops", *map(json.dumps, odd)]
    impressions.write_text("\n".join(lines))
    status = Stream(world[0], impressions, clicks, tmp_path / "state").run(True)
    assert (status["dead_letters"], status["model"]) == (3, expected["model"])
    letters = [json.loads(line) for line in (tmp_path / "state/dead-letters.jsonl").read_text().splitlines()]
    assert letters[0]["event"] == "{oops"
    assert "'cheap' is not a number" in letters[1]["reason"]


@pytest.mark.parametrize("ahead", [HOUR, 365 * DAY])
@pytest.mark.parametrize("side", [0, 1])
def test_a_run_of_events_with_a_wrong_clock_costs_no_other_event(side, ahead, world, tmp_path):
    events = list(traffic.events_of(world[1][:12_000]))
    expected = run(world, tmp_path / "clean", world[1][:12_000])
    wrong = events[side][200:240].assign(time=lambda rows: rows["time"] + ahead, request_id=list(map(str, range(40))))
    events[side] = pd.concat([events[side][:200], wrong, events[side][200:]])
    for name, rows in zip("ab", events, strict=True):
        rows.to_parquet(tmp_path / f"{name}.parquet")
    status = Stream(world[0], tmp_path / "a.parquet", tmp_path / "b.parquet", tmp_path / "state").run(True)
    assert (status["positives"], status["late_impressions"]) == (expected["positives"], 0)


@given(st.lists(st.integers(0, 400) | st.just(10**6), min_size=1, max_size=40), st.integers(1, 200))
def test_a_lane_does_not_depend_on_how_polls_cut_it(offsets, size):
    times, whole, cut = np.arange(300.0) + np.resize(offsets, 300), Lane(), Lane()
    due = [cut.arrive(part, np.zeros(len(part), bool), 5) for part in np.split(times, range(size, 300, size))]
    assert np.array_equal(np.concatenate(due), whole.arrive(times, np.zeros(300, bool), 5))
    assert cut == whole


def test_rotated_and_half_written_files_lose_nothing(world, tmp_path):
    impressions, clicks = write_lines(tmp_path / "events", world[1][:6000])
    expected = Stream(world[0], impressions, clicks, tmp_path / "clean").run(True, complete=True)
    lines, pattern = impressions.read_bytes().splitlines(keepends=True), tmp_path / "events/impressions*"
    (tmp_path / "no clicks").mkdir()
    impressions.write_bytes(b"".join(lines[:20]) + lines[20][:50])
    Stream(world[0], pattern, tmp_path / "no clicks", tmp_path / "state").run(True)
    for age, (suffix, part) in enumerate(((".2", lines[:1000]), (".1", lines[1000:2000]), ("", lines[2000:]))):
        (path := impressions.with_name(impressions.name + suffix)).write_bytes(b"".join(part))
        os.utime(path, (age, age))
    status = Stream(world[0], pattern, clicks, tmp_path / "state").run(True, complete=True)
    assert (status["impressions"], status["positives"], status["dead_letters"]) == (6000, expected["positives"], 0)
    impressions.write_bytes(b"".join(lines[1:]))
    with pytest.raises(InputError, match="lost events"):
        Stream(world[0], pattern, clicks, tmp_path / "state").run(True)
    assert "lost events" in json.loads((tmp_path / "state/status.json").read_text())["problem"]


def test_a_replaced_table_is_an_error(world, tmp_path):
    run(world, tmp_path, world[1][:500])
    with pytest.raises(InputError, match="lost events"):
        run(world, tmp_path, world[1][500:2000])


def test_a_file_of_impressions_waits_for_that_of_its_clicks(world, tmp_path):
    expected, folders = run(world, tmp_path / "whole", world[1][:6000]), (tmp_path / "shown", tmp_path / "clicked")
    for folder in folders:
        folder.mkdir()
    stream = Stream(world[0], *folders, tmp_path / "state")
    thread = threading.Thread(target=stream.run)
    thread.start()
    try:
        wait_for(lambda: stream.status)
        (tmp_path / "whole/impressions.parquet").rename(folders[0] / "1.parquet")
        time.sleep(1.5)
        (tmp_path / "whole/clicks.parquet").rename(folders[1] / "1.parquet")
        wait_for(lambda: stream.status["impressions"] > 4000)
    finally:
        stream.stopping.set()
        thread.join()
    assert Stream(world[0], *folders, tmp_path / "state").run(True)["model"] == expected["model"]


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
        run(world, tmp_path, world[1][:500].drop(columns="price"))
    frame = world[1][:20_000]
    with pytest.raises(InputError, match=r"need about [\d.]+ GB"):
        run(world, tmp_path, frame, memory=0.0005)
    assert run(world, tmp_path, frame, memory=1) == run(world, tmp_path / "undisturbed", frame)


def test_regrown_trees_take_over_when_they_are_better(world, tmp_path):
    frame = traffic.simulate(130_000, days=2.5, click_rate=0.06, users=5000)
    clickleaf.train(frame[:3000], "click", time="time", label_delay="10m", trees=30).save(tmp_path / "model")
    regrown, kept = (run([tmp_path / "model"], tmp_path / name, frame[3000:], regrow=name) for name in ("1d", "never"))
    assert regrown["tree_swaps"] >= 1
    assert regrown["recent_ne"] < kept["recent_ne"]


def command(world, folder, *options):
    sources = "--impressions", folder / "impressions.parquet", "--clicks", folder / "clicks.parquet"
    arguments = "stream", world[0], *sources, "--state", folder / "state", "--json", *options
    return [sys.executable, "-m", "clickleaf", *map(str, arguments)]


def test_crashes_and_a_full_disk_end_as_an_undisturbed_run(world, tmp_path, monkeypatch):
    frame = traffic.broken(world[1][:70_000], "halved", START + 3.3 * DAY)
    expected = run(world, tmp_path, frame)
    assert expected["guard_trips"] == 1
    shutil.rmtree(tmp_path / "state")
    monkeypatch.setattr(engine, "_BUSY_CHECKPOINT_SECONDS", 0.02)
    monkeypatch.setattr(engine, "_CHECKPOINT_SHARE", 2)
    random, write = np.random.default_rng(0), file.write

    def fail_now_and_then(*arguments):
        if random.random() < 0.2:
            raise OSError(28, "No space left on device")
        return write(*arguments)

    monkeypatch.setattr(file, "write", fail_now_and_then)
    failures = 0
    while True:
        try:
            status = run(world, tmp_path, frame)
            break
        except OSError:
            failures += 1
    assert failures > 2
    assert status == expected


def test_signals_and_a_second_process(world, tmp_path):
    expected = run(world, tmp_path, world[1][:30_000])
    shutil.rmtree(tmp_path / "state")
    for stop in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen(command(world, tmp_path, "--regrow", "never"), stdout=subprocess.PIPE) as child:
            (tmp_path / "state/status.json").unlink(missing_ok=True)
            wait_for((tmp_path / "state/status.json").exists)
            with pytest.raises(InputError, match="Another process"):
                run(world, tmp_path / ".", world[1][:30_000])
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
        assert f"{waiting:,} waiting impressions are kept" in cli("state", "adopt", state, tmp_path / "other")[1]
        append(4)
        assert 3000 + waiting < caught_up(5) < 10_000
    finally:
        stream.stopping.set()
        thread.join()
    period = "--since", (first + 4.5 * HOUR).isoformat(), "--until", (first + 9 * HOUR).isoformat()
    before = clickleaf.load(state / "model.clickleaf").rows
    assert cli("state", "exclude", state, *period)[0] == 0
    assert clickleaf.load(state / "model.clickleaf").rows < before


def test_accepting_a_real_change(world, tmp_path, cli):
    frame = traffic.broken(world[1][:60_000], "halved", START + 3.2 * DAY, 2 * DAY)
    assert run(world, tmp_path, frame)["guard"] == "tripped"
    before = clickleaf.load(tmp_path / "state/model.clickleaf").rows
    assert cli("state", "accept", tmp_path / "state")[0] == 0
    assert clickleaf.load(tmp_path / "state/model.clickleaf").rows > before + 20_000
    assert "watching" in cli("state", "status", tmp_path / "state")[1]
