"""Ten times the columns, categories, classes, candidates and window. `scale` has ten times the rows."""

import json
import shutil
from collections.abc import Callable

import numpy as np
import pandas as pd
from harness import CLICKLEAF, Run, main, report, run, scratch
from live import FOLDER, start_from, stream_command, traffic
from serving import PORT, latencies
from shapes import make

import clickleaf

LOG, MODEL, OUT = scratch() / "growth.parquet", scratch() / "growth.model", scratch() / "growth-p.parquet"


def compare(what: str, small: Run, large: Run) -> None:
    detail = f"{small.seconds:.1f} and {large.seconds:.1f} s; {small.gigabytes:.2f} and {large.gigabytes:.2f} GB"
    report(f"{what}: time", large.seconds / small.seconds, "<= 11", detail)
    report(f"{what}: memory", large.gigabytes / small.gigabytes, "<= 11")


def grow_log(what: str, size: int, log_of: Callable[[int], pd.DataFrame], *options: object) -> None:
    runs = []
    for count in (size, 10 * size):
        log_of(count).to_parquet(LOG)
        trained = run(*CLICKLEAF, "train", LOG, "--label", "click", "--out", MODEL, *options)
        runs.append((trained, run(*CLICKLEAF, "predict", MODEL, LOG, "--out", OUT)))
    for command, pair in zip(("train", "predict"), zip(*runs, strict=True), strict=True):
        compare(f"{size:,} to {10 * size:,} {what}, `{command}`", *pair)


def columns() -> None:
    grow_log("columns", 500, lambda count: make(10_000, count * 4 // 5, [20, 2000] * (count // 10)))


def categories() -> None:
    grow_log("categories", 300_000, lambda count: make(4_000_000, 2, [100, count]))


def classes() -> None:
    def log_of(count: int) -> pd.DataFrame:
        label = np.random.default_rng(0).permutation(500_000) % count
        return pd.DataFrame({"group": label // 100, "member": label % 100, "click": label})

    grow_log("classes", 10_000, log_of, "--learner", "hierarchical-softmax")


def candidates() -> None:
    log = clickleaf.simulate(100_000).drop_columns("time")
    clickleaf.train(log, "click").save(MODEL)
    rows = [row | {"item_id": number} for number, row in enumerate(log[:10_000].to_pylist())]
    requests = {size: [json.dumps({"candidates": rows[:size], "top": 3}).encode()] for size in (1000, 10_000)}
    small, large = map(np.median, latencies((*CLICKLEAF, "serve", MODEL, "--port", PORT), requests).values())
    report("1,000 to 10,000 candidates: time", large / small, "<= 11", f"{small:.1f} and {large:.1f} ms")


def window() -> None:
    traffic.write_events(FOLDER, start_from(traffic.simulate(3_000_000, days=0.5), 0.02, recipe="online"))
    runs = [run(*stream_command(FOLDER / "state"), "--window", length) for length in ("10m", "100m")]
    compare("A window of 10 to 100 minutes, `stream`", *runs)
    shutil.rmtree(FOLDER / "state")


if __name__ == "__main__":
    main(columns, categories, classes, candidates, window)
