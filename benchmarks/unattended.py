"""The live loop with nobody watching: a month of faults and changes, real swings, and heavy traffic."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import CLICKLEAF, HERE, main, report, run, scratch
from logs import PUBLIC

import clickleaf
from clickleaf.data.parsing.labels import label_keys
from clickleaf.metrics import sigmoid
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import StateFolder

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
import traffic
from mishaps import CHANGES, FAULTS, Mishap, with_mishaps
from services import RedisServer
from traffic import DAY, HOUR, START

SEEDS = [int(seed) for seed in os.environ.get("SEEDS", "0 1 2 3 4 5 6 7 8 9").split()]
TRAINED, DAYS, DAILY_ROWS = 3, 30, 50_000


def fresh_folder(name: str) -> Path:
    shutil.rmtree(folder := scratch() / f"unattended-{name}", ignore_errors=True)
    folder.mkdir()
    return folder


def draw_mishaps(random: np.random.Generator) -> list[Mishap]:
    """One after another, so that the truth of each is known. A lasting change stays under all that follow."""
    mishaps, start, end = [], START + (TRAINED + random.uniform(0.2, 1)) * DAY, START + (TRAINED + DAYS) * DAY
    while start < end - 3 * DAY:
        kind = str(random.choice(FAULTS if random.random() < 0.6 else CHANGES))
        hours = {"sale": random.uniform(6, 48), "lasting": 27, "new device": 27}.get(kind, random.uniform(1, 12))
        size = random.uniform(1.5, 2.5) if kind == "sale" else random.uniform(1.3, 1.8) ** random.choice([-1, 1])
        mishaps.append(Mishap(kind, start, start + hours * HOUR if kind == "sale" or kind in FAULTS else end, size))
        start += (hours + random.uniform(6, 36)) * HOUR
    return mishaps


def judged_spans(mishaps: list[Mishap]) -> list[tuple[str, pd.Timestamp, pd.Timestamp]]:
    """After a real change, until whatever comes next."""
    spans = [("healthy", START + TRAINED * DAY, mishaps[0].start)]
    for mishap, following in zip(
        mishaps, [*(m.start for m in mishaps[1:]), START + (TRAINED + DAYS) * DAY], strict=True
    ):
        if mishap.kind in FAULTS:
            spans.append(("fault", mishap.start - HOUR / 2, mishap.end + HOUR / 2))
        else:
            sale = mishap.kind == "sale"
            spans.append(
                ("sale" if sale else "lasting", mishap.end + 3 * HOUR if sale else mishap.start + 27 * HOUR, following)
            )
    return spans


def hourly_levels(state: Path, impressions: pd.DataFrame) -> tuple[pd.Series, int]:
    """Mean p as predicted on arrival over the truth, for people's rows; and how many rows were logged."""
    loop = (folder := StateFolder(state)).read_checkpoint(Loop)
    logged = list(loop.trainer.logged_after(0, folder))
    times, served = (np.concatenate([getattr(rows, name) for rows in logged]) for name in ("time", "served"))
    users = np.concatenate([rows.rows.keys[loop.model.schema.key_index("user", "")] for rows in logged])
    bots = impressions["user"][impressions["true_p"].isna()].unique()
    people = ~np.isin(users, label_keys(list(bots), loop.model.schema.seeds["user"]))
    mean_p = pd.Series(sigmoid(served[people])).groupby((times[people] - START.timestamp()) // 3600).mean()
    levels = (mean_p / impressions["true_p"].groupby((impressions["time"] - START) // HOUR).mean()).dropna()
    return levels.set_axis(START + pd.to_timedelta(levels.index, "h")), len(times)


def stream_through_outages(folder: Path, events: list[pd.DataFrame], random: np.random.Generator) -> dict[str, Any]:
    """From a real Redis, which is restarted at random, as the stream is killed."""
    broker = RedisServer(folder)
    try:
        for name, rows in zip(("shown", "clicked"), events, strict=True):
            for start in range(0, len(rows), 100_000):
                (address,) = broker.fill({name: traffic.messages(rows[start : start + 100_000])})
        sources = "--impressions", address.replace("/clicked", "/shown"), "--clicks", address
        options = (
            "--state",
            folder / "state",
            "--until-end",
            "--complete",
            "--regrow",
            "never",
            "--retention",
            "40d",
            "--json",
        )
        command = list(map(str, (*CLICKLEAF, "stream", folder / "model", *sources, *options)))
        for _ in range(3):
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
                time.sleep(random.uniform(2, 8))
                broker.stop()
                broker.start()
                time.sleep(random.uniform(2, 8))
                child.kill()
        return dict(json.loads(run(*command).output))
    finally:
        broker.stop()


def simulated_month(seed: int, folder: Path) -> tuple[list[Mishap], list[pd.DataFrame]]:
    frame = traffic.simulate(DAILY_ROWS * (TRAINED + DAYS), days=TRAINED + DAYS, click_rate=0.05, seed=seed, world=seed)
    past = frame["time"] < START + TRAINED * DAY
    clickleaf.train(frame[past], "click", time="time", position="position", label_delay="10m").save(folder / "model")
    mishaps = draw_mishaps(np.random.default_rng(seed))
    return mishaps, list(with_mishaps(frame[~past], mishaps, seed))


def month() -> None:
    errors: dict[str, list[tuple[float, float]]] = {"fault": [], "sale": [], "lasting": [], "healthy": []}
    stopped = miscounted = 0
    for seed in SEEDS:
        mishaps, events = simulated_month(seed, folder := fresh_folder(str(seed)))
        status = stream_through_outages(folder, events, np.random.default_rng(seed))
        levels, logged = hourly_levels(folder / "state", events[0])
        for kind, start, end in judged_spans(mishaps):
            span = levels[(levels.index >= start) & (levels.index + HOUR <= end)]
            errors[kind] += [(abs(span.mean() - 1), (span - 1).abs().max())] * (len(span) > 0)
        stopped += status["guard"] != "watching" or status["learned_at"] < status["event_time"] - 3600
        miscounted += abs(logged - len(events[0])) + abs(status["impressions"] - len(events[0]))
        shutil.rmtree(folder)
        print(f"Seed {seed}: {len(mishaps)} mishaps, {status['guard_trips']} trips, then {status['guard']}", flush=True)
    report("Months that end with learning stopped", stopped, "<= 0")
    report("Impressions lost or logged twice", miscounted, "<= 0")
    spans = {"fault": "in a fault", "sale": "from 3 h after a sale", "lasting": "from 27 h after a lasting change"}
    for kind, what in (spans | {"healthy": "before the first mishap"}).items():
        for found, how in zip(100 * np.array(errors[kind]).T, ("over the span", "in the worst hour"), strict=True):
            detail = f"{(found > 10).sum()} of {len(found)} over 10; median {np.median(found):.1f}"
            report(f"Error of mean p {what}, {how}, %", found.max(), "<= 10" * (kind in spans), detail)


def real_swings() -> None:
    """Every click comes within the window, so that the stream and the replay learn the same labels."""
    folder, log = fresh_folder("kuairand"), PUBLIC["kuairand click"]
    model = clickleaf.train(log.path("train"), **log.options, label_delay="10m")
    model.save(folder / "model")
    frame = log.frame("test")
    frame = frame.assign(time=pd.to_datetime(frame["time"]), request_id=frame.index, click_delay=30.0)
    sources = traffic.write_events(folder, frame.sort_values("time", kind="stable"))
    status = clickleaf.Stream(folder / "model", *sources, folder / "state").run(until_end=True, complete=True)
    replayed = clickleaf.evaluate(model, log.path("test"), replay=True).log_loss
    detail = f"{status['log_loss']:.4f} against {replayed:.4f}, {status['guard_trips']} trips"
    report("KuaiRand: the stream's log loss over its replay's", status["log_loss"] / replayed, "<= 1.005", detail)


def heavy_traffic() -> None:
    """Time is scaled down 1,000 times, and with it every default duration and size. So 4 days become 346 s."""
    scale, folder = 1000, fresh_folder("heavy")
    frame = traffic.simulate(5000 * 346 + 100_000, days=4.23, click_rate=0.05, median_delay=177)
    frame["time"], frame["click_delay"] = START + (frame["time"] - START) / scale, frame["click_delay"] / scale
    clickleaf.train(frame[:100_000], "click", time="time", label_delay="0.6s").save(folder / "model")
    durations = {"interval": 300, "disorder": 60, "horizon": 86_400, "regrow": 86_400, "retention": 7 * 86_400}
    options = {name: seconds / scale for name, seconds in durations.items()} | {"memory": 2 / scale, "disk": 20 / scale}
    stream = clickleaf.Stream(
        folder / "model", *traffic.write_events(folder, frame[100_000:]), folder / "state", **options
    )
    disk, ids = [], []

    def measure(loop: Loop) -> None:
        logs = [path for path in (folder / "state/kept").iterdir() if "model" not in path.name]
        disk.append(sum(path.stat().st_size for path in logs))
        ids.append(
            sum(array.nbytes for array in loop.joiner.hash_queue.queue) + sum(r.nbytes for r in loop.joiner.waiting)
        )

    stream.after_checkpoint, started = measure, time.perf_counter()
    status = stream.run(until_end=True, complete=True)
    report("Rows a second, regrowth included", status["impressions"] / (time.perf_counter() - started), ">= 5000")
    report("Impressions lost", len(frame) - 100_000 - status["impressions"], "<= 0")
    report("Most memory for ids and waiting rows, GB at full scale", scale * max(ids) / 2**30, "<= 2")
    report("Most disk for joined and waiting rows, GB at full scale", scale * max(disk) / 2**30, "<= 50")
    delays = frame["click_delay"].dropna() * scale
    truth = (delays <= 600).sum() / (delays <= 86_400).sum()
    report("Error of the coverage, from a sample of ids", abs(status["click_coverage"] - truth), "", f"of {truth:.3f}")


if __name__ == "__main__":
    main(month, real_swings, heavy_traffic)
