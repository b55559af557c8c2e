"""ONNX Runtime's times, and on a second line YDF's: tree_runtimes.py MODEL ROWS.npy LABELS.npy COUNT..."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import ydf
from onnxmltools.convert.common.data_types import FloatTensorType

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import fastest


def onnx_runtime(booster: lightgbm.Booster) -> Callable[[Any], Any]:
    inputs = [("x", FloatTensorType([None, booster.num_feature()]))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = onnxmltools.convert_lightgbm(booster, initial_types=inputs, zipmap=False)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(["probabilities"], {"x": x})


def ydf_forest(x: Any, y: Any) -> Any:
    """YDF cannot import LightGBM's trees, so it grows its own, of the same number and size."""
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


rows, labels = np.load(sys.argv[2]), np.load(sys.argv[3])
session, forest = onnx_runtime(lightgbm.Booster(model_file=sys.argv[1])), ydf_forest(rows, labels)
for predict in (session, lambda x: forest.predict({"x": x}, num_threads=1)):
    print(*(fastest(partial(predict, rows[: int(count)].astype(np.float32))) for count in sys.argv[4:]))
