"""Scoring a forest on one thread, beside LightGBM, ONNX Runtime, YDF and lleaves."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
from harness import HERE, fastest, main, ratio, run, scratch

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


def onnx_runtime(booster: lightgbm.Booster) -> Callable[[Any], Any]:
    import onnxmltools
    import onnxruntime
    from onnxmltools.convert.common.data_types import FloatTensorType

    inputs = [("x", FloatTensorType([None, booster.num_feature()]))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = onnxmltools.convert_lightgbm(booster, initial_types=inputs, zipmap=False)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(["probabilities"], {"x": x})


def ydf_forest(x: Any, y: Any) -> Any:
    """YDF cannot import LightGBM's trees, so it grows its own, of the same number and size."""
    import ydf

    ydf.verbose(0)
    learner = ydf.GradientBoostedTreesLearner(
        label="y",
        num_trees=500,
        growing_strategy="BEST_FIRST_GLOBAL",
        max_num_nodes=12,
        max_depth=12,
        early_stopping="NONE",
    )
    return learner.train({"x": x[:10_000], "y": y[:10_000]})


def paper_shape() -> None:
    x, y = rows_and_labels()
    booster = grown(x, y, 500, 12)
    forest, session, ydf_model = Forest.from_lightgbm(booster), onnx_runtime(booster), ydf_forest(x, y)
    assert np.allclose(forest.predict(x[:5000]), booster.predict(x[:5000]), rtol=0, atol=1e-12)
    single = x.astype(np.float32)
    calls = {
        "clickleaf": lambda n: forest.predict(x[:n]),
        "LightGBM": lambda n: booster.predict(x[:n], num_threads=1),
        "ONNX Runtime": lambda n: session(single[:n]),
        "YDF": lambda n: ydf_model.predict({"x": single[:n]}, num_threads=1),
    }
    times = {name: [fastest(partial(call, n)) for n in COUNTS] for name, call in calls.items()}
    booster.save_model(scratch() / "forest.txt")
    np.save(scratch() / "rows.npy", x)
    arguments = HERE / "peers" / "compiled_trees.py", scratch() / "forest.txt", scratch() / "rows.npy", *COUNTS
    times["lleaves"] = list(map(float, run(os.environ["OTHER_PEERS_PYTHON"], *arguments).output.split()))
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
