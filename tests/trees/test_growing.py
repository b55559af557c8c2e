import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickleaf.metrics import log_loss, logit, sigmoid
from clickleaf.trees.bins import MISSING, binned, find_edges
from clickleaf.trees.growing import Grower, TreeParameters, TreeRows


def rows_of(count, seed=0):
    """A missing first feature raises the rate. Returns the rows, and their true p."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(6, count)).astype(np.float32)
    missing = random.random(count) < 0.2
    p = sigmoid(-1.5 + np.where(missing, 1.0, 0.7 * x[0]) + 0.8 * x[1] * (x[2] > 0) + np.sin(2 * x[3]))
    x[0, missing] = np.nan
    return TreeRows(x, (random.random(count) < p).astype(float), np.ones(count), np.full(count, -1.0)), p


def predicted(forest, rows):
    return sigmoid(rows.base + forest.route(rows.matrix, 0)[0])


@given(st.lists(st.floats(width=32) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=400), st.booleans())
def test_bins_keep_the_order_of_values(values, coarse):
    matrix = np.array([values], np.float32).clip(-1e30, 1e30)
    (edges,) = find_edges(matrix, [coarse], 1)
    expected = np.where(np.isnan(matrix[0]), MISSING, np.searchsorted(edges, matrix[0]))
    assert len(edges) < MISSING and (np.diff(edges) > 0).all()
    assert (binned(matrix, [edges], 1)[0] == expected).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_first_split_is_the_best_of_all(seed):
    rows, _ = rows_of(3000, seed)
    grower = Grower(rows, 0, 1)
    p = sigmoid(rows.base)
    slopes, curvatures, l2 = p - rows.clicks, p * (1 - p), 15

    def step_and_gain(side):
        step = -slopes[side].sum() / (curvatures[side].sum() + l2)
        return step, -step * slopes[side].sum()

    sides = [
        (values <= edge) | (np.isnan(values) & missing_left)
        for values, edges in zip(rows.matrix, grower.edges, strict=True)
        for edge in (*edges, np.inf)
        for missing_left in (False, True)
    ]
    left = max(sides, key=lambda side: step_and_gain(side)[1] + step_and_gain(~side)[1])
    scores = grower.grow(TreeParameters(2, rate=1), 1).route(rows.matrix, 0)[0]
    assert scores == pytest.approx(np.where(left, step_and_gain(left)[0], step_and_gain(~left)[0]), rel=1e-3)


@pytest.mark.parametrize("random_thresholds", [False, True])
def test_any_number_of_threads_grows_the_same_forest(random_thresholds):
    rows, _ = rows_of(40_000)
    parameters = TreeParameters(20, 0.2, 1.0, random_thresholds)
    one, three = (predicted(Grower(rows, 0, threads).grow(parameters, 12), rows) for threads in (1, 3))
    assert (one == three).all()


def test_it_learns_as_well_as_lightgbm():
    (rows, _), (held_out, _), (test, truth) = rows_of(20_000), rows_of(5000, 1), rows_of(20_000, 2)
    forest = Grower(rows, 0, 2).grow(TreeParameters(12), None, held_out)
    settings = {"objective": "binary", "num_leaves": 12, "lambda_l2": 20, "min_data_in_leaf": 60, "verbosity": -1}
    theirs = lightgbm.train(settings, lightgbm.Dataset(rows.matrix.T, rows.clicks), len(forest))
    losses = [log_loss(p, truth, test.trials) for p in (predicted(forest, test), theirs.predict(test.matrix.T))]
    assert 20 < len(forest) < 400 and losses[0] < 1.002 * losses[1]


def test_rows_that_are_counted_sampled_or_partly_covered_give_the_true_rate():
    random, count = np.random.default_rng(0), 4000
    group = random.integers(0, 4, count)
    truth, coverage = np.array([0.02, 0.1, 0.3, 0.5])[group], random.uniform(0.3, 1, count)
    trials = random.integers(1, 400, count)
    clicks = random.binomial(trials, truth * coverage)
    kept = clicks + random.binomial(trials - clicks, 0.25)
    rows = TreeRows(
        group[None].astype(np.float32), 1.0 * clicks, 1.0 * kept, logit(np.full(count, 0.2)), 0.25, coverage
    )
    assert predicted(Grower(rows, 0, 1).grow(TreeParameters(4, 0.3), 60), rows) == pytest.approx(truth, rel=0.06)


def test_constant_features_grow_no_tree():
    rows, _ = rows_of(500)
    assert not len(Grower(rows._replace(matrix=np.ones_like(rows.matrix)), 0, 1).grow(TreeParameters(8), 5))
