"""Scoring a forest on one thread, beside LightGBM, ONNX Runtime, YDF and lleaves."""

from functools import partial
from typing import Any

import lightgbm
import numpy as np
from harness import HERE, OLDER_PYTHON, fastest, main, peer, ratio, run, scratch

from clickleaf import Forest

COUNTS = (100_000, 100, 1)


def rows_and_labels(features: int = 39, categorical: int = 0) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x = random.normal(size=(COUNTS[0], features))
    signal = x[:, ::2] @ random.normal(size=(features + 1) // 2) + x[:, 3] * x[:, -2] + np.sin(3 * x[:, 1])
    x[:, :categorical] = np.floor(np.abs(x[:, :categorical]) * 30)
    x[random.random(x.shape) < 0.1] = np.nan
    return x, (signal + 2 * random.logistic(size=len(x)) > 0).astype(int)


def grown(x: Any, y: Any, trees: int, leaves: int, categorical: int = 0) -> lightgbm.Booster:
    data = lightgbm.Dataset(x[:40_000], y[:40_000], categorical_feature=list(range(categorical)))
    return lightgbm.train({"objective": "binary", "num_leaves": leaves, "verbosity": -1}, data, trees)


def paper_shape() -> None:
    x, y = rows_and_labels()
    booster = grown(x, y, 500, 12)
    forest = Forest.from_lightgbm(booster)
    assert np.allclose(forest.predict(x[:5000]), booster.predict(x[:5000]), rtol=0, atol=1e-12)
    calls = {"clickleaf": forest.predict, "LightGBM": partial(booster.predict, num_threads=1)}
    times = {name: [fastest(partial(call, x[:n])) for n in COUNTS] for name, call in calls.items()}
    model, rows, labels = (scratch() / name for name in ("forest.txt", "rows.npy", "labels.npy"))
    booster.save_model(model)
    np.save(rows, x)
    np.save(labels, y)
    lines = run(*peer("tree_runtimes", model, rows, labels, *COUNTS)).output.splitlines()[-2:]
    lines.append(run(OLDER_PYTHON, HERE / "peers" / "compiled_trees.py", model, rows, *COUNTS).output)
    for name, line in zip(("ONNX Runtime", "YDF", "lleaves"), lines, strict=True):
        times[name] = list(map(float, line.split()))
    ours = times.pop("clickleaf")
    for index, count in enumerate(COUNTS):
        for name, theirs in times.items():
            target = ">= 1" if index else ">= 25" if name == "LightGBM" else ">= 2"
            per_row = 1e6 / count
            ratio(
                f"500 trees of 12 leaves, {count:,} rows: {name}",
                theirs[index] * per_row,
                ours[index] * per_row,
                target,
                "µs",
            )


def other_shapes() -> None:
    shapes = (
        (200, 63, 39, 0),
        (100, 255, 39, 0),
        (30, 1024, 39, 0),
        (2000, 4, 39, 0),
        (300, 31, 300, 0),
        (200, 63, 39, 26),
    )
    for trees, leaves, features, categorical in shapes:
        x, y = rows_and_labels(features, categorical)
        booster = grown(x, y, trees, leaves, categorical)
        ours = fastest(partial(Forest.from_lightgbm(booster).predict, x))
        theirs = fastest(partial(booster.predict, x, num_threads=1), 0)
        what = f"{trees} trees of {leaves} leaves, {features} features, {categorical} categorical: LightGBM"
        ratio(what, theirs * 10, ours * 10, ">= 12", "µs")


if __name__ == "__main__":
    main(paper_shape, other_shapes)
