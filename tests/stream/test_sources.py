"""Events that are late, wrong, rotated or out of order."""

import json
import os
import threading

import numpy as np
import pandas as pd
import pytest
import traffic
from services import wait_for
from traffic import DAY, HOUR, run_stream, write_lines

from clickleaf import Stream
from clickleaf.join.reader import Reader
from clickleaf.join.transports import files
from clickleaf.stream import engine
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import StateFolder


def test_disorder_and_the_size_of_polls_change_nothing(world, tmp_path, monkeypatch):
    frame = world[1][:6000]
    expected = Stream(world[0], *write_lines(tmp_path / "a", frame), tmp_path / "a/state").run(True)
    jitter = pd.to_timedelta(np.random.default_rng(0).uniform(0, 50, len(frame)), "s")
    monkeypatch.setattr(files, "BLOCK_BYTES", 30_000)
    shuffled = frame.iloc[np.argsort(frame["time"] + jitter)]
    assert Stream(world[0], *write_lines(tmp_path / "b", shuffled), tmp_path / "b/state").run(True) == expected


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
    expected = run_stream(world, tmp_path / "clean", world[1][:12_000])
    wrong = events[side][200:240].assign(time=lambda rows: rows["time"] + ahead, request_id=list(map(str, range(40))))
    events[side] = pd.concat([events[side][:200], wrong, events[side][200:]])
    for name, rows in zip("ab", events, strict=True):
        rows.to_parquet(tmp_path / f"{name}.parquet")
    status = Stream(world[0], tmp_path / "a.parquet", tmp_path / "b.parquet", tmp_path / "state").run(True)
    assert (status["positives"], status["late_impressions"]) == (expected["positives"], 0)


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
    status = Stream(world[0], pattern, clicks, tmp_path / "state").run(True)
    assert ("lost events" in status["problem"], status["impressions"]) == (True, 6000)


def test_a_replaced_table_is_read_anew_and_told_of(world, tmp_path):
    run_stream(world, tmp_path, world[1][:500])
    status = run_stream(world, tmp_path, world[1][400:2000])
    assert (status["impressions"] + status["waiting"], status["duplicate_impressions"]) == (2000, 100)
    assert "lost events" in status["incidents"][0]["what"]


def append(path, events):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as out:
        out.writelines(line + b"\n" for line in traffic.messages(events) if line)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("error", [HOUR, -HOUR, 30 * DAY, 3000 * DAY])
def test_one_servers_wrong_clock_loses_no_row_of_another(error, shared, world, tmp_path):
    """The clock is mended after the second of four runs."""
    impressions, clicks = traffic.events_of(world[1][:8000])
    for run, start in enumerate(range(0, 8000, 2000)):
        good = impressions[start : start + 2000]
        bad = good[::4].assign(request_id=lambda rows: "bad" + rows["request_id"], order=lambda rows: rows["time"])
        bad["time"] += error * int(run < 2)
        both = pd.concat([good.assign(order=good["time"]), bad]).sort_values("order", kind="stable")
        for name, rows in {"both": both}.items() if shared else {"good": good, f"bad{run // 2}": bad}.items():
            append(tmp_path / f"shown/{name}.jsonl", rows)
        append(tmp_path / "clicks.jsonl", clicks[clicks["request_id"].isin(good["request_id"])])
        status = Stream(world[0], tmp_path / "shown", tmp_path / "clicks.jsonl", tmp_path / "state").run(True)
    folder = StateFolder(tmp_path / "state")
    logged = np.concatenate([rows.time for rows in folder.read_checkpoint(Loop).trainer.logged_after(0, folder)])
    closed = impressions[:7000]
    assert status["impressions"] + status["waiting"] >= 9000
    assert status["positives"] > 0.9 * clicks["request_id"].isin(closed["request_id"]).sum()
    assert logged[-1] == pytest.approx(impressions["time"].iloc[-1].timestamp(), abs=3 * 3600 + 900)


def test_an_impression_that_comes_hours_late_still_finds_its_click(world, tmp_path):
    impressions, clicks = traffic.events_of(world[1][:8000])
    expected = Stream(world[0], *write_lines(tmp_path / "a", world[1][:8000]), tmp_path / "a/state").run(True, True)
    delayed = impressions[:2000:2]
    append(tmp_path / "i.jsonl", pd.concat([impressions[:7000].drop(delayed.index), delayed, impressions[7000:]]))
    append(tmp_path / "c.jsonl", clicks)
    status = Stream(world[0], tmp_path / "i.jsonl", tmp_path / "c.jsonl", tmp_path / "state").run(True, True)
    for name in ("impressions", "positives", "orphan_clicks", "late_impressions"):
        assert status[name] == expected[name]


def test_stray_and_damaged_files_cost_only_themselves(world, tmp_path):
    frame, folders = world[1][:3000], (tmp_path / "shown", tmp_path / "clicked")
    for folder, events in zip(folders, traffic.events_of(frame), strict=True):
        append(folder / "m.jsonl", events)
        (folder / "a.parquet").write_bytes(b"PAR1 torn")
        (folder / "b.csv").write_text("name,size\n" + "x,1\n" * 50)
        (folder / "z.jsonl").write_text("not json\n")
    status = Stream(world[0], *folders, tmp_path / "state").run(True, True)
    assert (status["impressions"], status["dead_letters"]) == (3000, 6)
    assert Stream(world[0], *folders, tmp_path / "state").run(True, True)["dead_letters"] == 6


def test_the_key_waits_for_the_first_click(world, tmp_path):
    impressions, clicks = traffic.events_of(world[1][:3000])
    append(tmp_path / "i.jsonl", impressions.assign(item_id=7))
    (tmp_path / "c.jsonl").touch()
    stream = Stream(world[0], tmp_path / "i.jsonl", tmp_path / "c.jsonl", tmp_path / "state")
    assert "first click" in stream.run(True)["problem"]
    append(tmp_path / "c.jsonl", clicks)
    status = stream.run(True, True)
    assert (status["impressions"], status["orphan_clicks"], status["problem"]) == (3000, 0, None)


def test_lag_is_the_backlog_in_the_source(world, tmp_path, monkeypatch):
    frame, lags = world[1][:6000], []
    monkeypatch.setattr(files, "BLOCK_BYTES", 30_000)
    monkeypatch.setattr(engine, "_BUSY_CHECKPOINT_SECONDS", 0)
    stream = Stream(world[0], *write_lines(tmp_path, frame), tmp_path / "state")
    stream.after_checkpoint = lambda _: lags.append((stream.status["event_time"], stream.status["lag_seconds"]))
    stream.run(True)
    assert lags[0][1] > 3600
    assert sum(lags[0]) == pytest.approx(frame["time"].iloc[-1].timestamp(), abs=60)


def test_a_file_of_impressions_waits_for_that_of_its_clicks(world, tmp_path, monkeypatch):
    expected, folders = (
        run_stream(world, tmp_path / "whole", world[1][:6000]),
        (tmp_path / "shown", tmp_path / "clicked"),
    )
    for folder in folders:
        folder.mkdir()
    stream, idle, next_step = Stream(world[0], *folders, tmp_path / "state"), [], Reader.next_step

    def note_idle_steps(reader):
        if (now := next_step(reader)) is None and reader.joiner.impressions.has_delivered:
            idle.append(now)
        return now

    monkeypatch.setattr(Reader, "next_step", note_idle_steps)
    thread = threading.Thread(target=stream.run)
    thread.start()
    try:
        wait_for(lambda: stream.status)
        (tmp_path / "whole/impressions.parquet").rename(folders[0] / "1.parquet")
        wait_for(lambda: len(idle) > 1)
        (tmp_path / "whole/clicks.parquet").rename(folders[1] / "1.parquet")
        wait_for(lambda: stream.status["impressions"] > 4000)
    finally:
        stream.stopping.set()
        thread.join()
    assert Stream(world[0], *folders, tmp_path / "state").run(True)["model"] == expected["model"]


def test_files_that_end_at_different_times_are_all_read(world, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 30_000)
    impressions, clicks = traffic.events_of(world[1][:4000])
    append(tmp_path / "shown/a.jsonl", impressions[:1000:2])
    append(tmp_path / "shown/b.jsonl", impressions.drop(impressions.index[:1000:2]))
    append(tmp_path / "clicks.jsonl", clicks[:20])
    status = Stream(world[0], tmp_path / "shown", tmp_path / "clicks.jsonl", tmp_path / "state").run(True, True)
    assert status["impressions"] == 4000
