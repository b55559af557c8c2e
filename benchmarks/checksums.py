"""Checksums of what every recipe, learner, replay and stream gives, for a change that must alter no result.

Run it before and after the change, on one machine, and compare the two outputs.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, main

import clickleaf

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
import traffic

LOG = traffic.simulate(60_000, days=6, click_rate=0.1, users=3000, ads=200)
PAST, NEXT, LATER = LOG[:20_000], LOG[20_000:25_000], LOG[25_000:]
FRESH = {"time": "time", "position": "position", "label_delay": "10m"}


def show(what: str, *results: Any) -> None:
    parts = (r.tobytes() if isinstance(r, np.ndarray) else repr(r).encode() for r in results)
    print(f"{what:<60} {hashlib.sha256(b''.join(parts)).hexdigest()[:16]}", flush=True)


def show_model(what: str, log: Any = PAST, label: str = "click", **options: Any) -> None:
    model = clickleaf.train(log, label, **options)
    show(what, model.predict(LATER), model.held_out)
    if options.get("recipe") != "trees":
        show(f"{what}, updated", model.update(NEXT).predict(LATER))


def recipes() -> None:
    for recipe in ("auto", "paper", "trees", "online"):
        show_model(recipe, recipe=recipe)
        show_model(f"{recipe}, fresh", recipe=recipe, **FRESH)
    show_model("sampled", keep_negatives=0.3, keep_rows=0.8, time="time", baseline="true_p")
    show_model("tiny", PAST[:300])
    show_model("top features", top_features=4)
    show_model("larger than its sample", tree_rows=5000, **FRESH)
    show_model("a single pass", traffic.simulate(320_000), recipe="online", ignore="time")


def learners() -> None:
    for learner in ("ftrl", "bopr", "fm", "ffm", "wide-deep", "dcn"):
        for recipe in ("auto", "online"):
            show_model(f"{recipe} with {learner}", recipe=recipe, learner=learner, bits=16)
    for learner in ("softmax", "hierarchical-softmax"):
        show_model(learner, label="topic", learner=learner, ignore="ad")


def replay() -> None:
    for learner in ("logistic", "wide-deep"):
        model = clickleaf.train(PAST, "click", learner=learner, keep_negatives=0.7, **FRESH)
        show(f"replay with {learner}", clickleaf.evaluate(model, LOG[20_000:], replay=True, by="device"))
    show("explanations", clickleaf.explain(model, NEXT, 3))


def studies() -> None:
    from clickleaf.sklearn import LeafEncoder, Treatment

    for name in ("hybrid", "schedules", "importance", "feature-groups", "sampling"):
        show(f"study of {name}", clickleaf.study(name, PAST, label="click", **FRESH).rows)
    x, y = PAST[["user", "ad", "site", "price"]], PAST["click"]
    show("transformers", Treatment().fit_transform(x, y), LeafEncoder(trees=5).fit_transform(x, y).indices)


def stream() -> None:
    damaged = traffic.broken(LOG[20_000:], "cut", traffic.START + 3.5 * traffic.DAY)
    for options in ({"trees": 20}, {"recipe": "online", "keep_negatives": 0.5}):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            clickleaf.train(PAST[-3000:], "click", **FRESH, **options).save(folder / "model")
            events, joined = traffic.write_events(folder, damaged), folder / "joined.parquet"
            show("join", clickleaf.join(*events, "10m", joined), joined.read_bytes())
            for kind, sources in (("events", events), ("joined rows", (joined, None))):
                status = clickleaf.Stream(folder / "model", *sources, folder / kind).run(until_end=True)
                p = clickleaf.load(folder / kind / "model.clickleaf").predict(LATER)
                figures = json.dumps(status | {"model": None})
                show(f"stream of {kind}: {status['guard_trips']} trips, {status['tree_swaps']} swaps", p, figures)


if __name__ == "__main__":
    main(recipes, learners, replay, studies, stream)
