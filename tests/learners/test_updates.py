"""Each kernel against a slow, plain twin, and each gradient against finite differences."""

import copy
import math
from itertools import combinations, pairwise

import numba
import numpy as np
import pytest
from scipy.special import expit, log_expit
from scipy.stats import norm

from clickleaf.config.training import configure
from clickleaf.learners import LEARNERS, cross_network, network
from clickleaf.learners.base import Examples, LearnerSpec
from clickleaf.learners.embeddings import DECAY, FIRST_SQUARES
from clickleaf.learners.logistic import PAPER_RATES
from clickleaf.runtime import parallel

FIELDS = 5


def examples(rows, classes=2, dense=0):
    """Ragged rows, some with two inputs in a field and some with none. No two inputs of a row share a weight."""
    random = np.random.default_rng(0)
    lengths = random.integers(2, 9, rows)
    inputs = np.concatenate([random.choice(20, length, replace=False) for length in lengths])
    return Examples(
        np.append(0, np.cumsum(lengths)),
        (inputs % FIELDS).astype(np.uint16),
        (inputs * 11).astype(np.uint32),
        random.uniform(-1.5, 1.5, len(inputs)).astype(np.float32),
        random.normal(size=(rows, dense)).astype(np.float32),
        np.zeros(rows),
        random.integers(0, classes, rows).astype(float),
        *np.ones((3, rows)),
        np.zeros(rows),
    )


def create(data, classes=2, **options):
    config = configure(bits=8 if classes == 2 else 16, **options)
    plan = LearnerSpec(
        config,
        np.ones(FIELDS, np.float32),
        np.arange(FIELDS),
        data.dense.shape[1],
        8,
        data,
        np.arange(1.0, classes + 1),
    )
    return LEARNERS[config.learner].create(plan)


def each_row(data):
    for row in range(data.rows):
        span = slice(*data.offsets[row : row + 2])
        yield data.hashes[span], data.values[span].astype(float), data.clicks[row]


@pytest.mark.parametrize("schedule", PAPER_RATES)
def test_logistic(schedule):
    data, alpha = examples(300), PAPER_RATES[schedule]
    w, squares, counts = np.zeros((3, 256))
    for t, (at, x, y) in enumerate(each_row(data), 1):
        g = (expit(w[at] @ x) - y) * x
        squares[at], counts[at] = squares[at] + g**2, counts[at] + 1
        rate = {
            "per-coordinate": alpha / (1 + np.sqrt(squares[at])),
            "per-weight-sqrt": alpha / np.sqrt(counts[at]),
            "per-weight": alpha / counts[at],
            "global": alpha / math.sqrt(t),
            "constant": alpha,
        }[schedule]
        w[at] -= np.maximum(rate, 1e-5) * g
    learner = create(data, schedule=schedule)
    learner.learn(data, 0, 100)
    learner.learn(data, 100, 300)
    np.testing.assert_allclose(learner.table[:, 0], w, rtol=1e-3, atol=1e-7)


def test_ftrl():
    data, alpha = examples(300), 0.1
    z, n = np.zeros((2, 256))

    def weights():
        return np.where(np.abs(z) <= 0.5, 0, -(z - np.sign(z) * 0.5) / ((1 + np.sqrt(n)) / alpha + 2))

    for at, x, y in each_row(data):
        w = weights()[at]
        d = (expit(w @ x) - y) * x
        z[at] += d - w * (np.sqrt(n[at] + d**2) - np.sqrt(n[at])) / alpha
        n[at] += d**2
    learner = create(data, learner="ftrl", rate=alpha, l1=0.5, l2=2)
    learner.learn(data, 0, 300)
    np.testing.assert_allclose(learner.table[:, 0], weights(), rtol=1e-3, atol=1e-6)


def test_bopr():
    data, mean, variance = examples(300), np.zeros(256), np.full(256, 0.3)
    for at, x, y in each_row(data):
        s, total = 2 * y - 1, math.sqrt(1 + variance[at] @ x**2)
        t = s * (mean[at] @ x) / total
        v = norm.pdf(t) / norm.cdf(t)
        mean[at] += s * x * variance[at] / total * v
        variance[at] *= 1 - x**2 * variance[at] / total**2 * v * (v + t)
    learner = create(data, learner="bopr", rate=0.3)
    learner.learn(data, 0, 300)
    np.testing.assert_allclose(learner.table[:, 0], mean, rtol=1e-3, atol=1e-6)
    p = [norm.cdf(mean[at] @ x / math.sqrt(1 + variance[at] @ x**2)) for at, x, _ in each_row(data)]
    np.testing.assert_allclose(expit(learner.logits(data)), p, rtol=1e-4)


@pytest.mark.parametrize("learner", [name for name in LEARNERS if "softmax" not in name])
def test_a_new_learner_returns_its_base(learner):
    data = examples(50)._replace(base=np.linspace(-12, 12, 50))
    np.testing.assert_allclose(create(data, learner=learner).logits(data), data.base, atol=1e-6)


def slopes(function, array, step=1e-5):
    """Central differences, in double precision."""
    result = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        shift = np.zeros_like(array)
        shift[index] = step
        result[index] = (function(array + shift) - function(array - shift)) / (2 * step)
    return result


def loss(logits, y):
    return -np.sum(y * log_expit(logits) + (1 - y) * log_expit(-logits))


def warmed(data, **options):
    """A learner whose every input has a vector, of a size that matters."""
    learner = create(data, **options)
    learner.learn(data, 0, 256)
    vectors = learner.embeddings.vectors
    vectors[:] = np.random.default_rng(1).normal(0, 0.4, vectors.shape) * (learner.embeddings.start > 0)
    return learner


@pytest.mark.parametrize(("name", "factors"), [("fm", 3), ("fm", 16), ("ffm", 4), ("ffm", 7)])
def test_factorization_machines(name, factors):
    data = examples(270)
    learner = warmed(data, learner=name, factors=factors)

    def toward(vector, field):
        return vector if name == "fm" else vector.reshape(learner.planes, -1, 4)[:, field].ravel()

    for row in range(256, 270):
        one = data.take(slice(row, row + 1))
        (at, x, y), before = next(each_row(one)), copy.deepcopy(learner)

        def logit(v, one=one, at=at, x=x, before=before):
            pairs = combinations(range(len(x)), 2)
            crossed = sum(toward(v[i], one.fields[j]) @ toward(v[j], one.fields[i]) * x[i] * x[j] for i, j in pairs)
            return before.table[at, 0] @ x + crossed

        vectors = before.embeddings.vectors[at].astype(float)
        assert learner.logits(one)[0] == pytest.approx(logit(vectors), abs=1e-4)
        learner.learn(one, 0, 1)
        gradient = slopes(lambda v, y=y, logit=logit: loss(logit(v), y), vectors)
        rates = learner.vector_rate / np.sqrt(learner.embeddings.squares[at] + FIRST_SQUARES)[:, None]
        assert (learner.embeddings.squares[at] >= before.embeddings.squares[at]).all()
        np.testing.assert_allclose(
            vectors - learner.embeddings.vectors[at], rates * (gradient + DECAY * vectors), atol=2e-5
        )


def test_wide_and_deep():
    data = examples(384, dense=2)
    learner = warmed(data, learner="wide-deep", hidden=[4, 3], factors=2, l1=1e9)
    learner.parameters[:] = np.random.default_rng(2).normal(0, 0.5, len(learner.parameters))
    batch, before = data.take(slice(256, 384)), copy.deepcopy(learner)
    owners = np.repeat(np.arange(128), np.diff(batch.offsets))
    used, place = np.unique(batch.hashes, return_inverse=True)

    def logits(parameters, vectors):
        embedded = np.zeros((128, FIELDS, 8))
        np.add.at(embedded, (owners, batch.fields), vectors[place] * batch.values[:, None])
        x = np.hstack([embedded.reshape(128, -1), batch.dense])
        for layer in range(3):
            weights, biases = network.layer_of.py_func(parameters, learner.sizes, layer)
            x = np.maximum(x @ weights + biases, 0 if layer < 2 else -np.inf)
        return x[:, 0]

    parameters, vectors = before.parameters.astype(float), before.embeddings.vectors[used].astype(float)
    np.testing.assert_allclose(learner.logits(batch), logits(parameters, vectors), atol=1e-4)
    learner.learn(batch, 0, 128)
    gradient = slopes(lambda p: loss(logits(p, vectors), batch.clicks), parameters)
    expected = learner.network_rate * gradient / np.sqrt(before.squares + gradient**2 + 1)
    np.testing.assert_allclose(parameters - learner.parameters, expected, atol=1e-5)
    of_vectors = slopes(lambda v: loss(logits(parameters, v), batch.clicks), vectors)[:, :2]
    moved = (vectors - learner.embeddings.vectors[used])[:, :2]
    assert np.corrcoef(moved.ravel(), of_vectors.ravel())[0, 1] > 0.85  # each row has its own AdaGrad rate


@numba.njit
def forward_and_back(parameters, transposed, layers, x, logits, of_logits, gradients, of_inputs):
    outputs = cross_network.cross_forward(parameters, layers, x, logits)
    cross_network.cross_backward(transposed, layers, outputs, of_logits, gradients, of_inputs)


@pytest.mark.parametrize(("rows", "inputs", "hidden"), [(1, 3, (4,)), (13, 20, (17, 3))])
def test_cross_network(rows, inputs, hidden):
    random, layers = np.random.default_rng(3), cross_network.plan_layers(inputs, hidden)
    parameters = random.normal(0, 0.2, cross_network.count_parameters(layers)).astype(np.float32)
    x, of_logits = (random.normal(0, 1, shape).astype(np.float32) for shape in ((rows, layers.deep[0]), rows))

    starts = np.cumsum([0, *map(network.parameter_count, layers.crosses)])

    def logits(parameters, x):
        def part(number, x):
            own, sizes = parameters[starts[number] :], [*layers.crosses, layers.deep][number]
            for layer in range(len(sizes) - 1):
                weights, biases = network.layer_of.py_func(own, sizes, layer)
                x = x @ weights + biases
                x = np.maximum(x, 0) if number == cross_network.DEEP and layer < len(hidden) else x
            return x

        return (x * (part(0, x) + part(2, x + x * part(1, x)))).sum(axis=1) + part(3, x)[:, 0]

    found, transposed, gradients, of_inputs = map(np.zeros_like, (of_logits, parameters, parameters, x))
    cross_network.transpose_all(parameters, layers, transposed)
    forward_and_back(parameters, transposed, layers, x, found, of_logits, gradients, of_inputs)
    parameters, x = parameters.astype(float), x.astype(float)
    np.testing.assert_allclose(found, logits(parameters, x), atol=1e-3)
    np.testing.assert_allclose(gradients, slopes(lambda p: logits(p, x) @ of_logits, parameters), atol=2e-3)
    np.testing.assert_allclose(of_inputs, slopes(lambda x: logits(parameters, x) @ of_logits, x), atol=2e-3)


def test_dcn_learns_the_same_on_any_number_of_threads_while_its_minibatches_grow():
    data, learned = examples(3000, dense=2).take(np.arange(140_000) % 3000), []
    for threads, cuts in ((1, [0, data.rows]), (2, [0, 77, 40_000, data.rows])):
        learner = create(data, learner="dcn")
        with parallel.at_most(threads):
            for start, stop in pairwise(cuts):
                learner.learn(data, start, stop)
        learned.append(learner.logits(data))
    assert learner.minibatch == 512
    np.testing.assert_array_equal(*learned)


def test_softmax():
    data, (w, squares) = examples(200, classes=7), np.zeros((2, 256, 7))
    learner = create(data, 7, learner="softmax", rate=0.2)
    for at, x, y in each_row(data):
        scores = np.exp(learner.log_priors + x @ w[at])
        g = np.outer(x, scores / scores.sum() - np.eye(7)[int(y)])
        squares[at] += g**2
        w[at] -= 0.2 * g / (1 + np.sqrt(squares[at]))
    learner.learn(data, 0, 200)
    expected = np.array([np.exp(learner.log_priors + x @ w[at]) for at, x, _ in each_row(data)])
    np.testing.assert_allclose(learner.probabilities(data), expected / expected.sum(1, keepdims=True), rtol=1e-3)


def test_hierarchical_softmax():
    data, (w, squares) = examples(200, classes=7), np.zeros((2, 256, 6))
    learner = create(data, 7, learner="hierarchical-softmax", rate=0.2)
    above = {int(child): (node, side) for node, pair in enumerate(learner.children) for side, child in enumerate(pair)}

    def path(step):
        return [] if step == 0 else [above[step], *path(above[step][0])]

    for at, x, y in each_row(data):
        for node, side in path(~int(y)):
            g = (expit(learner.prior_logits[node] + w[at, node] @ x) - side) * x
            squares[at, node] += g**2
            w[at, node] -= 0.2 * g / (1 + np.sqrt(squares[at, node]))
    learner.learn(data, 0, 200)
    expected = [
        math.prod(
            expit((2 * side - 1) * (learner.prior_logits[node] + w[at, node] @ x)) for node, side in path(~int(y))
        )
        for at, x, y in each_row(data)
    ]
    np.testing.assert_allclose(learner.likelihoods(data), expected, rtol=1e-3)
