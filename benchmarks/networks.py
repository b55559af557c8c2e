"""Large logs beside DCNv2 in PyTorch, and raw lists, vectors and side tables beside hand-made features."""

import json
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from harness import CLICKLEAF, HERE, data_folder, main, peer, ratio, report, run, scratch

import clickleaf
from clickleaf.metrics import log_loss

ROWS, MODEL = 10_000_000, scratch() / "large.model"


def generated(generator: Path, rows: int, seed: int) -> Path:
    path = scratch() / f"{generator.stem}-{rows}-{seed}.parquet"
    if not path.exists():
        run(sys.executable, generator, rows, seed, path)
    return path


def loss_of(model: clickleaf.Model, test: Path) -> float:
    return clickleaf.evaluate(model, test).log_loss


@cache
def with_peer(generator: Path) -> tuple[Path, Path, dict[str, float]]:
    train, test = generated(generator, ROWS, 1), generated(generator, 1_000_000, 2)
    return train, test, json.loads(run(*peer("torch_dcn", train, test, 2)).output)


def default_model() -> None:
    for generator, lead in ((data_folder() / "large_log.py", ">= 0.3"), (HERE / "marketplace_log.py", "> 0")):
        train, test, theirs = with_peer(generator)
        ours = run(*CLICKLEAF, "train", train, "--label", "click", "--threads", 2, "--out", MODEL)
        loss, what = loss_of(clickleaf.load(MODEL), test), generator.stem
        detail = f"{loss:.5f} against {theirs['log_loss']:.5f}"
        report(f"{what}: log loss under DCNv2's, %", 100 * (1 - loss / theirs["log_loss"]), lead, detail)
        ratio(f"{what}: its loop alone, over our whole process", theirs["seconds"], ours.seconds, ">= 1.5")
        report(f"{what}: peak memory, GB", ours.gigabytes, "< 3")
        ours.report_idle_core(f"{what}, `train`")
        predicted = run(*CLICKLEAF, "predict", MODEL, train, "--threads", 2, "--out", scratch() / "p.parquet")
        predicted.report_idle_core(f"{what}, `predict`")


def dcn_alone() -> None:
    train, test, theirs = with_peer(data_folder() / "large_log.py")
    seconds = {}
    for threads in (1, 2):
        start = time.perf_counter()
        model = clickleaf.train(train, "click", recipe="online", learner="dcn", threads=threads)
        seconds[threads] = time.perf_counter() - start
    report("dcn: log loss over DCNv2's", loss_of(model, test) / theirs["log_loss"], "<= 1")
    ratio("dcn: its loop alone, over our reading and learning", theirs["seconds"], seconds[2], ">= 4")
    ratio("dcn: one thread, over two", seconds[1], seconds[2], ">= 1.7")


def planted() -> None:
    from peers.boosters import LightGbm

    sys.path.insert(0, str(HERE.parent / "tests" / "support"))
    import shop

    def by_hand(visits: pd.DataFrame) -> pd.DataFrame:
        rows = shop.joined(visits)
        seen = [item in recent for item, recent in zip(rows["item_id"], rows["recent"], strict=True)]
        likeness = (np.stack(rows["looks"]) * np.stack(rows["taste"])).sum(axis=1)
        return rows[["item_id", "page", "brand", "price"]].assign(seen=np.array(seen, int), likeness=likeness)

    shop.items().to_parquet(table := scratch() / "items.parquet")
    for rows in (20_000, 200_000):
        train, test = shop.visits(rows), shop.visits(200_000, seed=1)
        ours = clickleaf.train(train, "click", lookup=f"{table}:item_id").predict(test)
        theirs = LightGbm(by_hand(train), train["click"], ["item_id", "page", "brand"]).predict(by_hand(test), 2)
        losses = [log_loss(p, test["click"].to_numpy(float), np.ones(len(p))) for p in (ours, theirs)]
        detail = "{:.4f} against {:.4f}".format(*losses)
        report(f"Planted effects, {rows:,} rows: log loss over LightGBM's", losses[0] / losses[1], "<= 1", detail)


if __name__ == "__main__":
    main(default_model, dcn_alone, planted)
