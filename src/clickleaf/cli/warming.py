"""Compiling ahead of time, by running each feature on a few simulated rows."""

import logging
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import clickleaf
from clickleaf.data import json_rows
from clickleaf.data.writers import write_tables
from clickleaf.learners import LEARNERS
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.jit import cache_home
from clickleaf.serve import tensors
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.messages import Rank
from clickleaf.serve.ranking import Ranker

_ROWS = 4000
_TIMED: dict[str, Any] = {"time": "time", "position": "position", "label_delay": "10m", "trees": 5}


def warm_up() -> Path:
    """Returns the cache's folder."""
    cache_home().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache_home()).close()  # or all would be compiled for nothing
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory(prefix="clickleaf-") as folder:
            simulator = clickleaf.Simulator(click_rate=0.3, days=0.5, users=300, ads=30)
            log = _with_every_kind(pa.concat_tables(simulator.log(_ROWS)))
            simulator.write_events(_ROWS, Path(folder))
            for exercise in (_files, _learners, _live, _serving):
                exercise(log, Path(folder))
    finally:
        logging.disable(logging.NOTSET)
    return cache_home()


def _with_every_kind(log: pa.Table) -> pa.Table:
    random, rows = np.random.default_rng(0), len(log)
    late = log["time"].to_numpy() + (random.exponential(3600, rows) * 1e6).astype("m8[us]")
    added = {
        "recent": [list(random.choice(log["ad"][:50].to_pylist(), 3)) for _ in range(rows)],
        "taste": random.normal(size=(rows, 2)).tolist(),
        "looks": random.normal(size=(rows, 2)).tolist(),
        "came": pa.array(late, mask=log["click"].to_numpy() == 0),
        "worth": random.lognormal(size=rows),
    }
    return pa.table(dict(zip(log.column_names, log.columns, strict=True)) | added)


def _plain(log: pa.Table) -> pa.Table:
    return log.drop_columns(["recent", "taste", "looks", "came", "worth"])


def _files(log: pa.Table, folder: Path) -> None:
    for name in ("log.csv", "log.jsonl", "log.parquet"):
        write_tables([_plain(log)], folder / name)
        model = clickleaf.train(folder / name, "click", **_TIMED)
        model.predict(folder / name)
    clickleaf.evaluate(model, folder / name, replay=True, by="device")
    clickleaf.explain(model, folder / name, rows=1)
    model.save(folder / "model")
    clickleaf.train(log, "click", time="time", label_time="came", value="worth", trees=5, leaves=300).update(log[:99])
    clickleaf.pagerank({"source": ["a", "b"], "target": ["b", "c"]})
    for name, line in (("log.vw", "{} |a x{} y:0.5\n"), ("log.libffm", "{} 0:{}:1 1:9:0.5\n")):
        (folder / name).write_text("".join(line.format(row % 2, row % 7) for row in range(500)))
        clickleaf.train(folder / name, recipe="online")


def _learners(log: pa.Table, folder: Path) -> None:
    for name in LEARNERS:
        label, ignored = ("topic", "ad") if "softmax" in name else ("click", None)
        model: Any = clickleaf.train(_plain(log), label, recipe="online", learner=name, ignore=ignored, passes=2)
        model.snapshot().predict(log)
        if ignored:
            model.top(log, 2)
            clickleaf.evaluate(model, log)


def _live(log: pa.Table, folder: Path) -> None:
    events = folder / "impressions.parquet", folder / "clicks.parquet"
    clickleaf.join(*events, "1m", folder / "joined.csv")
    clickleaf.Stream(folder / "model", *events, folder / "state", regrow="never", interval="2h").run(until_end=True)


def _serving(log: pa.Table, folder: Path) -> None:
    model, rows = clickleaf.load(folder / "model"), _plain(log).drop_columns("time")[:40].to_pylist()
    assert isinstance(model, ClickModel)
    assert model.steady.forest is not None
    for count, precision in product((1, 2), (np.float32, np.float64)):
        model.steady.forest.predict(np.zeros((count, model.steady.forest.trees.features), precision))
    write_tables([pa.table({"item_id": range(40), "price": log["price"][:40]})], folder / "catalog.csv")
    ranker = Ranker(model.snapshot(), "", Catalog(str(folder / "catalog.csv")), shortlist=10)
    ranker.rank(Rank(context=rows[0]), explore=False)
    for count in (1, len(rows)):
        ranker.predict(rows[:count])
    json_rows.warm_up()
    tensors.warm_up()
