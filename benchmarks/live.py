"""The live loop: what it withstands, what it gains, and how fast it runs. It shares the tests' traffic."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import CLICKLEAF, HERE, data_folder, main, peer, ratio, report, run, scratch
from logs import PUBLIC

import clickleaf
from clickleaf.metrics import sigmoid
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import StateFolder

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
import traffic
from traffic import DAY, HOUR, START

FOLDER = scratch() / "live"
MODEL = FOLDER / "model"
SOURCES = FOLDER / "impressions.parquet", FOLDER / "clicks.parquet"


def start_from(frame: pd.DataFrame, days: float, **options: Any) -> pd.DataFrame:
    """Train on the first days, and return the rest."""
    FOLDER.mkdir(exist_ok=True)
    past = frame["time"] < START + days * DAY
    clickleaf.train(frame[past], "click", time="time", label_delay="10m", **options).save(MODEL)
    return frame[~past]


def streamed(frame: pd.DataFrame, until: Any = None, resume: bool = False, **settings: Any) -> dict[str, Any]:
    if not resume:
        shutil.rmtree(FOLDER / "state", ignore_errors=True)
    traffic.write_events(FOLDER, frame, until)
    return clickleaf.Stream(MODEL, *SOURCES, FOLDER / "state", **{"regrow": "never"} | settings).run(until_end=True)


def level(frame: pd.DataFrame, at: pd.Timestamp) -> float:
    """The published model's mean p over the true one, on nearby impressions as if shown now."""
    near = frame[frame["time"].between(at - HOUR, at + HOUR)]
    p = clickleaf.load(FOLDER / "state" / "model.clickleaf").predict(near.assign(time=at))
    return float(p.mean() / near["true_p"].mean())


def real_delays() -> None:
    log = pd.read_csv(data_folder() / "talkingdata" / "clicks.csv.gz", parse_dates=["click_time", "attributed_time"])
    log = log.assign(request_id=log.index, time=log["click_time"])
    clicks = log.dropna(subset="attributed_time")[["request_id"]].assign(time=log["attributed_time"])
    out = scratch() / "joined.parquet"
    clickleaf.join(log[["request_id", "time", "app"]], clicks, "10m", out, complete=True)
    expected = (log["attributed_time"] - log["time"]).dt.total_seconds() <= 600
    report("TalkingData: rows that differ from a batch join", (pd.read_parquet(out)["click"] != expected).sum(), "<= 0")


def late_clicks() -> None:
    """Over every prediction of four days, in three worlds. Chance alone moves each figure by about half a point."""
    levels = []
    for world in range(3):
        frame = start_from(traffic.simulate(3_000_000, days=7, median_delay=177, seed=world, world=world), 3)
        status, folder = streamed(frame), StateFolder(FOLDER / "state")
        loop = folder.read_checkpoint(Loop)
        served = sum(sigmoid(rows.served).sum() for rows in loop.trainer.logged_after(0, folder))
        levels.append(100 * (served / frame["true_p"][: status["impressions"]].sum() - 1))
    detail = ", ".join(f"{level:+.1f}" for level in levels)
    report("A fifth of clicks late: worst error of mean p, %", np.abs(levels).max(), "<= 2", detail)


def faults() -> None:
    frame, begins = start_from(traffic.simulate(1_000_000, days=5), 3), START + 4.3 * DAY
    frame = frame[frame["time"] > begins - DAY / 2]
    for fault in ("cut", "halved", "doubled", "tablet"):
        damaged, errors, ends = traffic.broken(frame, fault, begins), {}, {}
        watched = [frame, frame[frame["device"] == "tablet"]][: 1 + (fault == "tablet")]
        for guard in (True, False):
            levels = []
            for hour in (0.5, 1, 2, 4, 6, 8, 12):
                ends[guard] = streamed(damaged, begins + hour * HOUR, resume=hour > 0.5, guard=guard)
                levels += [level(rows, begins + hour * HOUR) for rows in watched]
            errors[guard] = 100 * np.abs(np.array(levels) - 1).max()
        detail = f"{errors[False]:.0f}% unguarded; {ends[True]['guard_trips']} trip, then {ends[True]['guard']}"
        report(f"Clicks {fault} for six hours: worst error of mean p, %", errors[True], "<= 10", detail)


def healthy_month() -> None:
    status = streamed(start_from(traffic.simulate(3_300_000, days=33), 3))
    report("Guard trips in 30 healthy days", status["guard_trips"], "<= 0")


def storms() -> None:
    flights = PUBLIC["flights"]
    FOLDER.mkdir(exist_ok=True)
    clickleaf.train(flights.path("train"), **flights.options, label_delay="30m").save(MODEL)
    frame = flights.frame("test").rename(columns={"late": "click"})
    frame = frame.assign(time=pd.to_datetime(frame.pop("scheduled")), request_id=frame.index, click_delay=1799.0)
    guarded, unguarded = (streamed(frame, guard=guard) for guard in (True, False))
    detail = f"{guarded['log_loss']:.4f}, {guarded['guard_trips']} trips"
    report("Flights: guarded log loss over unguarded", guarded["log_loss"] / unguarded["log_loss"], "<= 1.02", detail)


def stream_command(state: Path) -> tuple[object, ...]:
    shutil.rmtree(state, ignore_errors=True)
    sources = "--impressions", SOURCES[0], "--clicks", SOURCES[1]
    return *CLICKLEAF, "stream", MODEL, *sources, "--state", state, "--until-end", "--regrow", "never", "--json"


def kills() -> None:
    frame = start_from(traffic.simulate(4_000_000, days=40, seed=1), 1)
    traffic.write_events(FOLDER, traffic.broken(frame, "halved", START + 9 * DAY))
    expected = json.loads(run(*stream_command(FOLDER / "state")).output)
    command, random, killed = list(map(str, stream_command(FOLDER / "state"))), np.random.default_rng(0), 0
    for _ in range(20):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            time.sleep(random.uniform(1, 5.5))
            killed += child.poll() is None
            child.kill()
    differing = sum(value != expected[name] for name, value in json.loads(run(*command).output).items())
    report(
        f"After {killed} kills: figures that differ from an undisturbed run's",
        differing,
        "<= 0",
        "model checksum included",
    )


def freshness() -> None:
    """Delays are cut to the window, so that both sides are scored on the same clicks."""
    whole = traffic.simulate(850_000, days=17)
    whole["click_delay"] = whole["click_delay"].clip(upper=599)
    live = streamed(start_from(whole, 3), regrow="1d")
    losses = []
    for day in range(3, 17):
        age = (START + day * DAY - whole["time"]) / DAY
        model = clickleaf.train(whole[age.between(0, 7, "right")], "click", time="time")
        scores = clickleaf.evaluate(model, whole[age.between(-1, 0, "right")])
        losses.append((scores.log_loss, scores.rows))
    daily = sum(loss * rows for loss, rows in losses) / sum(rows for _, rows in losses)
    report(
        "Two weeks: gain in NE over daily retraining, %",
        100 * (1 - live["log_loss"] / daily),
        ">= 1",
        f"{live['tree_swaps']} swaps",
    )


def speed() -> None:
    frame = traffic.simulate(3_100_000, days=0.5)
    rest = start_from(frame, 0.04, recipe="online")
    traffic.write_events(FOLDER, rest)
    events, out = len(rest) + rest["click"].sum(), FOLDER / "joined.parquet"
    ours = run(*CLICKLEAF, "join", *SOURCES, "--window", "10m", "--out", out, repeats=2).seconds / events
    theirs = 1 / float(run(*peer("quix_join", *SOURCES, 200_000)).output)
    ratio("`join`, whole process, an event: Quix Streams' interval join", 1e6 * theirs, 1e6 * ours, ">= 20", "µs")
    theirs = run(*peer("dict_and_deque", *SOURCES)).seconds
    ratio(
        "Join, predict and learn, --recipe online: dict, deque and VW",
        theirs,
        run(*stream_command(FOLDER / "state")).seconds,
        ">= 5",
    )
    start_from(frame, 0.04)
    ratio("The same with the default model", theirs, run(*stream_command(FOLDER / "state")).seconds, ">= 5")


def memory() -> None:
    peaks = []
    for days in (3, 30):
        traffic.write_events(
            FOLDER, start_from(traffic.simulate(100_000 * (days + 1), days=days + 1), 1, recipe="online")
        )
        peaks.append(run(*stream_command(FOLDER / "state")).gigabytes)
    report(
        "Peak memory of 30 days over that of 3", peaks[1] / peaks[0], "<= 1.25", "{:.2f} and {:.2f} GB".format(*peaks)
    )


if __name__ == "__main__":
    main(real_delays, late_clicks, faults, healthy_month, storms, kills, freshness, speed, memory)
