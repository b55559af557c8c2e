"""One suite for every learner, through the interface that users call."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, process, state_of

import clickleaf
from clickleaf import InputError
from clickleaf.learners import LEARNERS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


SETUPS = [(name, "online") for name in LEARNERS] + [(name, "auto") for name in LEARNERS if "softmax" not in name]


def clicks(model, data):
    p = model.predict(data)
    return p if p.ndim == 1 else p[:, 1]


@pytest.fixture(scope="module", params=SETUPS, ids=" ".join)
def options(request):
    learner, recipe = request.param
    return {"label": "click", "learner": learner, "recipe": recipe, "bits": 14}


@pytest.fixture(scope="module")
def trained(options, log):
    return clickleaf.train(log, **options)


def test_it_learns_the_truth(trained, later):
    p = clicks(trained, later)
    assert np.corrcoef(p, later["true_p"])[0, 1] > 0.88
    assert p.mean() == pytest.approx(later["true_p"].mean(), rel=0.07)


def test_a_saved_model_and_its_snapshot_predict_the_same(trained, later, tmp_path):
    for name, model in (("model", trained), ("snapshot", trained.snapshot())):
        model.save(tmp_path / name)
        assert np.array_equal(clickleaf.load(tmp_path / name).predict(later), trained.predict(later))
    with pytest.raises(InputError, match="snapshot"):
        clickleaf.load(tmp_path / "snapshot").update(later)


def test_resuming_equals_continuing_however_rows_are_split(trained, later, tmp_path):
    at_once, in_pieces = copy.deepcopy(trained).update(later), copy.deepcopy(trained)
    for start, stop in ((0, 1), (1, 130), (130, 137), (137, 1500), (1500, 3000)):
        in_pieces.update(later[start:stop]).save(tmp_path / "piece")
        in_pieces = clickleaf.load(tmp_path / "piece")
    assert state_of(in_pieces, tmp_path) == state_of(at_once, tmp_path) != state_of(trained, tmp_path)


def test_predicting_changes_nothing(trained, later, tmp_path):
    before = state_of(trained, tmp_path)
    trained.predict(later.assign(ad="unseen"))
    clickleaf.evaluate(trained, later)
    assert state_of(trained, tmp_path) == before


def test_seeds_repeat_on_any_number_of_threads(trained, options, log, later):
    assert np.array_equal(clickleaf.train(log, **options, threads=1).predict(later), trained.predict(later))


def test_weights_stay_calibrated(options, later):
    frame = make_log(12_000, seed=2)
    thinned = frame[(frame["click"] == 1) | (frame.index % 4 == 0)]
    model = clickleaf.train(thinned.assign(w=np.where(thinned["click"] == 1, 1, 4)), **options, weight="w")
    assert clicks(model, later).mean() == pytest.approx(later["true_p"].mean(), rel=0.1)


def test_sampling_is_corrected_once_also_after_updates(options):
    first, second, third = (make_log(60_000, seed, rate=0.01) for seed in range(3))
    sampling = {"keep_rows": 0.7} if "softmax" in options["learner"] else {"keep_negatives": 0.1}
    model = clickleaf.train(first, **options, **sampling)
    assert clicks(model, third).mean() == pytest.approx(third["true_p"].mean(), rel=0.15)
    assert clicks(model.update(second), third).mean() == pytest.approx(third["true_p"].mean(), rel=0.2)


def test_extreme_values_leave_it_finite(options, later):
    frame = make_log(2000).assign(w=1.0)
    frame.loc[::97, "price"] = [5e19, -1e300, np.inf] * 7
    frame.loc[[3, 700, 1200], "w"] = [1e12, 0, 1e-30]
    model = clickleaf.train(frame, **options, weight="w").update(frame)
    p = clicks(model, pd.concat([frame, later]))
    assert ((p > 0) & (p < 1)).all()


def test_a_model_too_large_for_memory_is_refused_with_its_size(options, log, monkeypatch):
    import psutil

    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**30}))
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB of memory"):
        clickleaf.train(log[:500], **options | {"bits": 32})


def test_resuming_in_a_new_process(log, later, tmp_path):
    model = clickleaf.train(log, "click", recipe="online")
    model.save(tmp_path / "model")
    later.to_parquet(tmp_path / "later.parquet")
    assert (
        process("update", tmp_path / "model", tmp_path / "later.parquet", "--out", tmp_path / "model").returncode == 0
    )
    assert state_of(clickleaf.load(tmp_path / "model"), tmp_path) == state_of(
        model.update(tmp_path / "later.parquet"), tmp_path
    )


@pytest.mark.parametrize("learner", ["fm", "ffm", "wide-deep", "dcn"])
def test_signal_that_lies_only_in_pairs(learner):
    random = np.random.default_rng(0)
    user, item = random.integers(0, 40, (2, 50_000))
    p = 1 / (1 + np.exp(-1.5 * (-1.0) ** (user + item)))
    frame = pd.DataFrame({"user_id": user, "item_id": item, "click": random.random(50_000) < p, "true_p": p})
    linear, paired = (
        clickleaf.evaluate(
            clickleaf.train(frame[:40_000], "click", recipe="online", learner=name), frame[40_000:], baseline="true_p"
        )
        for name in ("logistic", learner)
    )
    assert (linear.log_loss - paired.log_loss) / (linear.log_loss - linear.baseline.scores.log_loss) > 0.9


def test_l1_makes_a_smaller_snapshot(tmp_path):
    frame = make_log(100_000).assign(user_id=np.random.default_rng(0).integers(0, 50_000, 100_000))
    for l1 in (0, 2):
        clickleaf.train(frame, "click", recipe="online", learner="ftrl", l1=l1, bits=18).snapshot().save(
            tmp_path / str(l1)
        )
    assert (tmp_path / "2").stat().st_size < 0.7 * (tmp_path / "0").stat().st_size


def test_uncertainty_is_larger_for_what_was_never_seen(log, later, model):
    bayesian = clickleaf.train(log, "click", recipe="online", learner="bopr")
    assert bayesian.uncertainty(later.assign(ad="new")).mean() > 1.1 * bayesian.uncertainty(later).mean() > 0
    with pytest.raises(InputError, match="bopr"):
        clickleaf.train(log, "click", recipe="trees").uncertainty(later)


@pytest.mark.parametrize("learner", ["softmax", "hierarchical-softmax"])
def test_many_classes(learner):
    random = np.random.default_rng(0)
    hint = random.integers(0, 50, 8000)
    label = np.where(random.random(8000) < 0.7, hint, random.integers(0, 50, 8000))
    frame = pd.DataFrame({"hint_id": hint, "label": [f"class {n}" for n in label]})
    model = clickleaf.train(frame[:7000], "label", learner=learner)
    test = frame[7000:]
    p, (names, top) = model.predict(test), model.top(test, 4)
    np.testing.assert_allclose(p.sum(axis=1), 1, rtol=1e-9)
    np.testing.assert_allclose(top, -np.sort(-p)[:, :4], rtol=1e-9)
    assert (names[:, 0] == np.array(model.classes)[p.argmax(axis=1)]).all()
    scores = clickleaf.evaluate(model, test, top=4)
    own = p[np.arange(1000), [model.classes.index(name) for name in test["label"]]]
    assert scores.log_loss == pytest.approx(-np.log(own).mean())
    assert scores.ne < 0.55
    assert 0.65 < scores.top_k_accuracy[1] < scores.top_k_accuracy[4]
    with pytest.raises(InputError, match="cannot add classes"):
        model.update(test.assign(label="another"))
