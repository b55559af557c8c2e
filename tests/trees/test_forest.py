"""Imported forests, beside the trainers themselves."""

import lightgbm
import msgspec
import numpy as np
import pandas as pd
import pytest
import xgboost

import clickleaf
from clickleaf import Forest, InputError


def rows(seed, count=3000, features=6, missing=0.1, categories=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, features))
    x[:, 1] = np.round(x[:, 1])
    if categories:
        x[:, -2:] = random.integers(0, categories, (count, 2))
    y = x[:, 0] * x[:, 2] + x[:, 1] + np.sin(7 * x[:, -1]) + np.cos(3 * x[:, -2]) + random.logistic(size=count) > 0
    x[random.random(x.shape) < missing] = np.nan
    return x, y.astype(int)


def awkward_rows(x, forest, seed):
    """Values on and beside thresholds, missing, zero, tiny, huge, and categories that cannot exist."""
    random = np.random.default_rng(seed)
    out = x[random.integers(0, len(x), 1500)].copy()
    trees = forest.trees
    for row in out[:1000]:
        for split in random.integers(0, len(trees.feature), 4):
            at = trees.threshold[split]
            row[trees.feature[split]] = random.choice([at, np.nextafter(at, np.inf), np.nextafter(at, -np.inf)])
    odd = [np.nan, 0.0, -0.0, 1e-36, -1e-36, -float(np.float32(1e-35)), -0.5, -1.0, 2.5, 1e6, 1e30, -1e30]
    chosen = random.random(out.shape) < 0.1
    out[chosen] = random.choice(odd, chosen.sum())
    return np.clip(out, -1e38, 1e38)


def lightgbm_forest(x, y, trees=20, categorical=(), **settings):
    settings = {"objective": "binary", "verbosity": -1, "min_data_in_leaf": 2, "min_data_per_group": 5} | settings
    return lightgbm.train(
        settings, lightgbm.Dataset(x, y, categorical_feature=list(categorical), params=settings), trees
    )


LIGHTGBM_CASES = {
    "plain": ({}, {}),
    "stumps": ({}, {"num_leaves": 2}),
    "no missing values in training": ({"missing": 0}, {}),
    "zero as missing": ({}, {"zero_as_missing": True}),
    "256 leaves": ({}, {"num_leaves": 256}),
    "257 leaves": ({}, {"num_leaves": 257, "trees": 6}),
    "900 leaves and thresholds": ({}, {"num_leaves": 900, "max_bin": 2000, "trees": 9}),
    "categories": ({"categories": 90}, {"categorical": (4, 5)}),
    "one-hot categories": ({"categories": 4}, {"categorical": (4, 5)}),
    "large categorical trees": ({"categories": 90}, {"categorical": (4, 5), "num_leaves": 600, "trees": 5}),
    "scaled sigmoid": ({}, {"sigmoid": 0.7}),
    "regression": ({}, {"objective": "regression"}),
}


@pytest.mark.parametrize("case", LIGHTGBM_CASES)
def test_leaves_and_scores_are_lightgbms(case):
    shape, settings = LIGHTGBM_CASES[case]
    x, y = rows(1, **shape)
    booster = lightgbm_forest(x, y, **settings)
    forest = Forest.from_lightgbm(booster)
    probe = awkward_rows(x, forest, 2)
    for part in (probe, probe[:1], probe[:3], probe[:257], probe.astype(np.float32), np.asfortranarray(probe)):
        assert np.array_equal(forest.leaves(part), booster.predict(part, pred_leaf=True))
        assert np.array_equal(forest.predict(part, raw_score=True), booster.predict(part, raw_score=True))
    np.testing.assert_allclose(forest.predict(probe), booster.predict(probe), rtol=1e-13)


XGBOOST_CASES = {
    "plain": {},
    "deep": {"max_depth": 14, "min_child_weight": 0},
    "pruned": {"tree_method": "exact", "gamma": 3},
    "leaf-wise": {"grow_policy": "lossguide", "max_leaves": 40, "max_depth": 0},
    "categories": {"categories": 40},
    "one-hot categories": {"categories": 3},
}


@pytest.mark.parametrize("case", XGBOOST_CASES)
def test_leaves_and_scores_are_xgboosts(case, tmp_path):
    settings = dict(XGBOOST_CASES[case])
    categories = settings.pop("categories", 0)
    x, y = rows(3, categories=categories)
    kinds = {"feature_types": ["q"] * 4 + ["c"] * 2, "enable_categorical": True} if categories else {}
    booster = xgboost.train({"objective": "binary:logistic"} | settings, xgboost.DMatrix(x, y, **kinds), 12)
    booster.save_model(tmp_path / "forest.json")
    for forest in (Forest.from_xgboost(booster), Forest.from_xgboost(tmp_path / "forest.json")):
        probe = awkward_rows(x, forest, 4)
        matrix = xgboost.DMatrix(probe, **kinds)
        assert np.array_equal(forest.leaves(probe), booster.predict(matrix, pred_leaf=True))
        np.testing.assert_allclose(forest.predict(probe), booster.predict(matrix), atol=2e-6)


def test_neighbours_past_float32_are_told_apart():
    x, y = np.repeat([[16777216.0], [16777217.0]], 50, axis=0), np.repeat([0, 1], 50)
    forest = Forest.from_lightgbm(lightgbm_forest(x, y, 1))
    assert forest.leaves(x)[0, 0] != forest.leaves(x)[-1, 0]
    model = clickleaf.train({"x": x[:, 0], "click": y}, "click", numeric="x", allow="x", recipe="trees")
    low, high = model.predict({"x": [16777216, 16777217]})
    assert low < 0.3 < 0.7 < high


def test_a_leaf_that_no_row_reached_has_its_column():
    from clickleaf.sklearn import LeafEncoder

    x, y = rows(5)
    encoder = LeafEncoder(trees=5, leaves=8).fit(x, y)
    assert encoder.transform(x[:1]).shape == (1, 40)


def test_a_forest_of_1600_trees_of_64_leaves():
    text = lightgbm_forest(*rows(6), trees=8, num_leaves=64).model_to_string()
    start, stop = text.index("Tree=0"), text.index("end of trees")

    class Repeated:
        def __init__(self, times):
            self.model_to_string = lambda: text[:start] + text[start:stop] * times + text[stop:]

    x = rows(6)[0][:10]
    small = Forest.from_lightgbm(Repeated(1)).predict(x, raw_score=True)
    large = Forest.from_lightgbm(Repeated(200))
    assert len(large) == 1600
    np.testing.assert_allclose(large.predict(x, raw_score=True), 200 * small)


def test_threads_and_empty_input():
    x, y = rows(7, count=20_000)
    forest = Forest.from_lightgbm(lightgbm_forest(x[:2000], y[:2000]))
    assert np.array_equal(forest.leaves(x, threads=3), forest.leaves(x))
    assert forest.predict(x[:0]).shape == (0,)


def test_a_tree_without_splits():
    x, y = np.ones((50, 2)), np.arange(50) % 3 == 0
    booster = lightgbm_forest(x, y.astype(int))
    np.testing.assert_allclose(Forest.from_lightgbm(booster).predict(x), booster.predict(x))


def test_bad_input_is_refused(tmp_path):
    x, y = rows(8)
    forest = Forest.from_lightgbm(lightgbm_forest(x, y))
    with pytest.raises(InputError, match="takes 6 features"):
        forest.predict(x[:, :5])
    with pytest.raises(InputError, match="Multi-class"):
        Forest.from_lightgbm(lightgbm_forest(x, y, objective="multiclass", num_class=2))
    (tmp_path / "junk.txt").write_text("junk")
    with pytest.raises(InputError, match=r"junk\.txt"):
        Forest.from_lightgbm(tmp_path / "junk.txt")
    with pytest.raises(ValueError, match="inconsistent"):
        msgspec.structs.replace(forest.trees, left=np.zeros_like(forest.trees.left))


def test_an_imported_forest_goes_under_the_learner(tmp_path):
    (x, y), (earlier, earlier_y) = rows(9), rows(10)
    frame = pd.DataFrame(x, columns=list("abcdef"))
    booster = lightgbm_forest(pd.DataFrame(earlier, columns=list("abcdef")), earlier_y, 50, min_data_in_leaf=40)
    booster.save_model(tmp_path / "forest.txt")
    model = clickleaf.train(frame[list("fedcba")].assign(click=y), "click", forest=tmp_path / "forest.txt")
    assert np.corrcoef(model.predict(frame), booster.predict(frame))[0, 1] > 0.98
    with pytest.raises(InputError, match="numeric column 'a'"):
        clickleaf.train(frame.drop(columns="a").assign(click=y), "click", forest=tmp_path / "forest.txt")
