"""`--recipe online` on 5M rows of 39 fields, from text to saved model, beside Vowpal Wabbit."""

import json
from pathlib import Path

import pandas as pd
from harness import CLICKLEAF, main, ratio, report, run, scratch
from logs import simulated, vw_lines
from peers import vw
from pyarrow import csv
from pyarrow import parquet as pq


def as_vw(log: Path) -> Path:
    out = log.with_suffix(".vw")
    if not out.exists():
        with out.open("w") as file:
            for frame in pd.read_csv(log, chunksize=250_000):
                labels = 2 * frame.pop("click") - 1
                file.write(vw_lines(frame, labels))
    return out


def wide_log() -> tuple[Path, Path]:
    return simulated("wide.csv", 5_000_000, 500_000, drop=("time", "true_p"), extra_columns=26)


def five_million_rows() -> None:
    train, test = wide_log()
    model, labels = scratch() / "online.model", pd.read_csv(test, usecols=["click"])["click"].to_numpy()
    ours = run(*CLICKLEAF, "train", train, "--label", "click", "--recipe", "online", "--out", model, repeats=4)
    our_loss = json.loads(run(*CLICKLEAF, "evaluate", model, test, "--json").output)["log_loss"]
    seconds, losses = [], []
    for rate in (0.05, 0.1, 0.2, 0.5):
        options = "--quiet", "--loss_function", "logistic", "-b", 22, "-l", rate
        seconds.append(run(*vw.VW, *options, "-d", as_vw(train), "-f", model).seconds)
        losses.append(vw.log_loss(model, as_vw(test), labels))
    ratio("Training, whole process: Vowpal Wabbit", min(seconds), ours.seconds, ">= 3.5")
    if not (parquet := train.with_suffix(".parquet")).exists():
        pq.write_table(csv.read_csv(train), parquet)
    columnar = run(*CLICKLEAF, "train", parquet, "--label", "click", "--recipe", "online", "--out", model, repeats=4)
    ratio("The same from Parquet", min(seconds), columnar.seconds, ">= 6")
    report("Test log loss over Vowpal Wabbit's best of four rates", our_loss / min(losses), "<= 1", f"{our_loss:.5f}")
    ours.report_idle_core("From CSV")
    report("Peak memory, GB", ours.gigabytes, "< 1")


if __name__ == "__main__":
    main(five_million_rows)
