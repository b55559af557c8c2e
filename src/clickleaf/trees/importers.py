"""LightGBM's text and XGBoost's JSON as `Trees`."""

import json
import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from clickleaf.metrics import logit
from clickleaf.runtime import stores
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.trees.tree import CATEGORICAL, MEMBERS_GO_RIGHT, MISSING_GOES_RIGHT, ZERO_IS_MISSING, Tree, Trees

LIGHTGBM_ZERO = float(np.float32(1e-35))
_LIGHTGBM_UNLINKED = ("regression", "regression_l1", "huber", "fair", "quantile", "lambdarank", "rank_xendcg", "custom")
_XGBOOST_UNLINKED = ("binary:logitraw", "reg:squarederror", "reg:absoluteerror", "rank:pairwise", "rank:ndcg")


def import_lightgbm(source: Any) -> Trees:
    """From a Booster, a scikit-learn wrapper or a saved text file."""
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source), lambda data: _parse_lightgbm(data.decode()), "LightGBM's text format")
    return _parse_lightgbm(getattr(source, "booster_", source).model_to_string())


def import_xgboost(source: Any) -> Trees:
    """From a Booster, a scikit-learn wrapper or a saved file."""
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source), _parse_saved_xgboost, "XGBoost's JSON or UBJSON format")
    booster = source.get_booster() if hasattr(source, "get_booster") else source
    if not np.isnan(getattr(source, "missing", np.nan)):
        raise InputError("Only XGBoost models whose missing value is NaN can be imported.")
    return _parse_xgboost(json.loads(booster.save_raw("json"))["learner"], wrapped=booster is not source)


def import_file(path: str) -> Trees:
    is_xgboost = Path(path).is_file() and stores.first_bytes(path, 1) == b"{"
    return import_xgboost(path) if is_xgboost else import_lightgbm(path)


def _from_file(path: Path, parse: Callable[[bytes], Trees], expected: str) -> Trees:
    try:
        return parse(path.read_bytes())
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a forest in {expected}: {error!r}") from None


def _parse_lightgbm(text: str) -> Trees:
    text = text.replace("\r\n", "\n")
    head, *sections = text[: text.index("end of trees")].split("\nTree=")
    header = dict(re.findall(r"^(\w+)=?(.*)$", head, re.MULTILINE))
    objective, *settings = header.get("objective", "custom").split()
    if header["num_tree_per_iteration"] != "1" or "is_linear=1" in text or "average_output" in header:
        raise InputError("Multi-class, linear-tree and random-forest LightGBM models cannot be imported.")
    if objective not in ("binary", "cross_entropy", *_LIGHTGBM_UNLINKED) or "sqrt" in settings:
        raise InputError(f"LightGBM's {objective} objective cannot be imported.")
    sets: list[Array] = []
    trees = [_lightgbm_tree(dict(re.findall(r"(\w+)=(.*)", section)), sets) for section in sections]
    forest = Trees.of(trees, sets, int(header["max_feature_idx"]) + 1)
    names = header["feature_names"].split()
    forest.names = [] if names[0] == "Column_0" else names
    forest.sigmoid = float(dict(s.split(":") for s in settings if ":" in s).get("sigmoid", 1))
    if objective in _LIGHTGBM_UNLINKED:
        forest.sigmoid = None
    if found := re.search(r"^pandas_categorical:(\[\[.*)", text, re.MULTILINE):
        forest.recodes_categories, forest.categories = True, json.loads(found[1])
        stated = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
        features = sorted(map(int, stated[1].split(","))) if stated else []
        forest.category_features = features if len(features) == len(forest.categories) else []
    return forest


def _lightgbm_tree(fields: dict[str, str], sets: list[Array]) -> Tree:
    def array(name: str, dtype: type = np.int64) -> Array:
        return np.array(fields.get(name, "").split(), dtype)

    decision, threshold = array("decision_type"), array("threshold", np.float64)
    categorical, missing = decision & 1 > 0, decision >> 2 & 3
    # Where training saw no missing value, LightGBM reads one as 0.
    missing_right = np.where(missing == 0, threshold < 0, decision & 2 == 0)
    flags = np.where(categorical, CATEGORICAL | MISSING_GOES_RIGHT, missing_right + ZERO_IS_MISSING * (missing == 1))
    # It also reads every tiny value as 0, which is the same as moving the thresholds among them aside.
    moved = np.where(threshold < 0, np.nextafter(-LIGHTGBM_ZERO, -1), LIGHTGBM_ZERO)
    numeric = np.where(np.abs(threshold) <= LIGHTGBM_ZERO, moved, threshold)
    threshold = np.where(categorical, threshold + len(sets), numeric)
    bounds, words = array("cat_boundaries"), array("cat_threshold", np.uint32)
    for start, stop in pairwise(bounds):
        sets.append(np.flatnonzero(np.unpackbits(words[start:stop].view(np.uint8), bitorder="little")))
    value = array("leaf_value", np.float64)
    left, right, gain = array("left_child"), array("right_child"), array("split_gain", np.float64)
    return Tree(array("split_feature"), threshold, flags, left, right, gain, value, np.arange(len(value)))


def _parse_saved_xgboost(data: bytes) -> Trees:
    if data[1:2] == b"L":  # the binary form, which is XGBoost's default
        try:
            import xgboost
        except ImportError:
            raise InputError("Reading a .ubj model needs XGBoost. Install it, or save the model as .json.") from None
        data = bytes(xgboost.Booster(model_file=bytearray(data)).save_raw("json"))
    learner = json.loads(data)["learner"]
    return _parse_xgboost(learner, wrapped="scikit_learn" in learner.get("attributes", {}))


def _parse_xgboost(learner: dict[str, Any], wrapped: bool) -> Trees:
    """A scikit-learn wrapper predicts up to its best iteration, and a Booster with every tree."""
    booster, parameters = learner["gradient_booster"], learner["learner_model_param"]
    objective = learner["objective"]["name"]
    logistic = objective in ("binary:logistic", "reg:logistic")
    single_output = int(parameters["num_class"]) <= 1 and int(parameters.get("num_target", 1)) == 1
    if booster["name"] == "gblinear" or not single_output or not (logistic or objective in _XGBOOST_UNLINKED):
        raise InputError(f"XGBoost's {booster['name']} with the {objective} objective cannot be imported.")
    model = booster.get("gbtree", booster)["model"]
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * len(model["trees"])
    sets: list[Array] = []
    trees = [_xgboost_tree(tree, weight, sets) for tree, weight in zip(model["trees"], weights, strict=True)]
    if wrapped and (best := learner.get("attributes", {}).get("best_iteration")) is not None:
        trees = trees[: (int(best) + 1) * int(model["gbtree_model_param"].get("num_parallel_tree", 1))]
    forest = Trees.of(trees, sets, int(parameters["num_feature"]))
    base = float(parameters["base_score"].strip("[]"))
    forest.names, forest.float32_categories = learner.get("feature_names", []), True
    forest.bias, forest.sigmoid = (float(logit(base)), 1.0) if logistic else (base, None)
    kept = {feature: coded for feature, coded in enumerate(model.get("cats", {}).get("enc", [])) if coded["values"]}
    forest.recodes_categories, forest.category_features = bool(kept), list(kept)
    forest.categories = list(map(_xgboost_categories, kept.values()))
    return forest


def _xgboost_categories(coded: dict[str, Any]) -> list[Any]:
    if not coded.get("offsets"):
        return list(coded["values"])
    data = np.array(coded["values"]).astype(np.uint8).tobytes()
    try:
        return [data[start:stop].decode() for start, stop in pairwise(coded["offsets"])]
    except UnicodeDecodeError:
        raise InputError("This XGBoost cut its categories beyond ASCII short. Train with 3.4 or later.") from None


def _xgboost_tree(tree: dict[str, Any], weight: float, sets: list[Array]) -> Tree:
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    reached: list[Array] = []  # pruning leaves nodes that no path reaches
    level = np.zeros(1, np.int64)
    while len(level) and len(reached) <= len(left):
        reached.append(level)
        inner = level[left[level] >= 0]
        level = np.concatenate([left[inner], right[inner]])
    nodes = np.concatenate(reached)
    splits, leaves = nodes[left[nodes] >= 0], nodes[left[nodes] < 0]
    number = np.zeros(len(left), np.int64)
    number[splits], number[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
    conditions = np.array(tree["split_conditions"], np.float32)
    threshold = _largest_double_under(conditions)
    flags = MISSING_GOES_RIGHT * (1 - np.array(tree["default_left"], np.int64))
    segments = (tree.get(f"categories_{part}", []) for part in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*segments, strict=True):
        threshold[node], flags[node] = len(sets), flags[node] | CATEGORICAL | MEMBERS_GO_RIGHT
        sets.append(np.array(tree["categories"][start : start + size]))
    feature, gain = np.array(tree["split_indices"])[splits], np.array(tree["loss_changes"])[splits]
    value = conditions[leaves].astype(np.float64) * weight
    return Tree(
        feature, threshold[splits], flags[splits], number[left[splits]], number[right[splits]], gain, value, leaves
    )


def _largest_double_under(limits: Array) -> F64:
    """XGBoost goes left if float32(x) < limit. That is x <= the result, in double precision."""
    middle = (limits.astype(np.float64) + np.nextafter(limits, np.float32(-np.inf))) / 2
    return np.where(middle.astype(np.float32) < limits, middle, np.nextafter(middle, -np.inf))
