"""The default model beside default CatBoost and tuned LightGBM."""

import json
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import CLICKLEAF, Run, fastest, main, peer, ratio, report, run, scratch
from logs import PUBLIC, simulated, with_clock

import clickleaf
from clickleaf.metrics import log_loss


def peer_file(name: str, log: object) -> Path:
    return scratch() / f"{name}-{Path(str(log)).name}.pickle"


def train_peer(name: str, log: object) -> Run:
    return run(*peer("boosters", name, log, peer_file(name, log)))


def scored_by_peer(name: str, log: str) -> dict[str, Any]:
    if not peer_file(name, log).exists():
        train_peer(name, log)
    return json.loads(run(*peer("scoring", peer_file(name, log), log)).output)


def trained_lightgbm(log: Path) -> tuple[Any, Run]:
    finished = train_peer("LightGbm", log)
    return pickle.loads(peer_file("LightGbm", log).read_bytes()), finished


def trained(*arguments: object, repeats: int = 2) -> tuple[Any, Run]:
    saved = scratch() / "default.model"
    finished = run(*CLICKLEAF, "train", *arguments, "--out", saved, repeats=repeats)
    return clickleaf.load(saved), finished


def compare_losses(what: str, ours: Any, theirs: Any, labels: Any) -> None:
    losses = [log_loss(p, np.asarray(labels), np.ones(len(labels))) for p in (ours, theirs)]
    report(what, losses[0] / losses[1], "< 1", "{:.5f} against {:.5f}".format(*losses))


def public_logs() -> None:
    for name, log in PUBLIC.items():
        (model, ours), theirs = trained(log.path("train"), *log.flags), train_peer("CatBoost", name)
        target = ">= 12" if name == "criteo" else ">= 5"
        ratio(f"{name}, training, whole process: CatBoost", theirs.seconds, ours.seconds, target)
        frame, labels, catboost = log.frame("test"), log.for_peers("test")[1], scored_by_peer("CatBoost", name)
        compare_losses(f"{name}, test log loss over CatBoost's", model.predict(frame), np.array(catboost["p"]), labels)
        if name == "criteo":
            peers = {"CatBoost": (catboost, ">= 3"), "LightGBM": (scored_by_peer("LightGbm", name), ">= 5")}
            for threads in (1, 2):
                per_row = 1e6 / len(frame)
                mine = fastest(partial(model.predict, frame, threads=threads), 2) * per_row
                for rival, (scored, target) in peers.items():
                    rivals = scored["seconds"][threads - 1] * per_row
                    ratio(f"criteo, predicting a frame on {threads} thread(s): {rival}", rivals, mine, target, "µs")


def rare_clicks() -> None:
    train, test = simulated("rare.parquet", 5_000_000, 500_000, click_rate=0.005, users=1_000_000)
    model, ours = trained(train, "--label", "click", "--time", "time", repeats=1)
    (lightgbm, theirs), rows = trained_lightgbm(train), pd.read_parquet(test)
    p, true_p = model.predict(rows), rows["true_p"].to_numpy()
    features = with_clock(rows.drop(columns=["click", "true_p"]), "time")
    compare_losses("5M rows at 0.5%: test log loss over LightGBM's", p, lightgbm.predict(features, 2), rows["click"])
    ratio("5M rows at 0.5%, training, whole process: LightGBM", theirs.seconds, ours.seconds)
    new = ~rows["ad"].isin(pd.read_parquet(train, columns=["ad"])["ad"].unique()).to_numpy()
    for what, chosen, target in (("all", p > 0, 5), ("top decile", p > np.quantile(p, 0.9), 5), ("new ads", new, 10)):
        share = p[chosen].mean() / true_p[chosen].mean()
        report(
            f"5M rows at 0.5%, {what}: error of mean p, %",
            100 * abs(share - 1),
            f"<= {target}",
            f"{share:.3f} on {chosen.sum():,} rows",
        )


if __name__ == "__main__":
    main(public_logs, rare_clicks)
