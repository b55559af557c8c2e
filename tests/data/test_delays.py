"""Coverage from delays of any shape, seen only as far as each row's age allows."""

import campaigns
import numpy as np
import pytest

from clickleaf.data.outcomes.delays import Delays, Outcomes

DAY = 86_400.0
AGES = [600, 4 * 3600, 2 * DAY, 5 * DAY]


def seen(shapes, rows, seed=0, span=21 * DAY):
    """Codes are of the shape, of three campaigns within each, and of noise."""
    random = np.random.default_rng(seed)
    shape, ages = random.integers(0, len(shapes), rows), random.uniform(0, span, rows)
    delays = np.choose(shape, [draw(random, rows) for draw in shapes])
    codes = np.array([3 * shape + random.integers(0, 3, rows), shape, random.integers(0, 40, rows)], np.uint32)
    return Outcomes(*(array[..., delays <= ages] for array in (codes, delays, ages)))


def truth(draw):
    delays = draw(np.random.default_rng(9), 200_000)
    return [(delays <= age).mean() for age in AGES]


def coverages(fitted, *codes):
    return fitted.coverage(np.array([codes] * len(AGES), np.uint32).T, np.array(AGES))


@pytest.mark.parametrize("seed", range(3))
def test_each_segment_gets_its_own_shape_and_noise_gets_none(seed):
    shapes = list(campaigns.DELAYS.values())
    fitted = Delays.fit(seen(shapes, 20_000, seed))
    for number, draw in enumerate(shapes):
        assert coverages(fitted, 3 * number, number, 0) == pytest.approx(truth(draw), abs=0.03)
    assert 2 not in [stage.column for stage in fitted.stages] and not fitted.open_ended


def test_a_new_campaign_is_like_its_advertiser_and_a_new_advertiser_like_all():
    quick, slow = campaigns.DELAYS["games"], campaigns.DELAYS["travel"]
    codes, delays, ages = seen([quick, slow], 20_000)
    fitted = Delays.fit(Outcomes(codes, delays * np.where(codes[0] == 0, 0.5, 1), ages))
    assert coverages(fitted, 99, 1, 0) == pytest.approx(truth(slow), abs=0.03)
    assert coverages(fitted, 99, 99, 0) == pytest.approx(np.add(truth(slow), truth(quick)) / 2, abs=0.05)


def test_a_young_log_takes_the_later_steps_from_what_was_known():
    slow = campaigns.DELAYS["travel"]
    young, known = seen([slow], 30_000, 1, span=3 * DAY), Delays.fit(seen([slow], 20_000))
    assert Delays.fit(young).open_ended
    assert coverages(Delays.fit(young, 600, 30 * DAY, known), 0, 0, 0) == pytest.approx(truth(slow), abs=0.03)


def test_quantiles_undo_coverage():
    outcomes = seen(list(campaigns.DELAYS.values()), 5000)
    fitted, codes = Delays.fit(outcomes), outcomes.codes[:, :200]
    shares = np.random.default_rng(0).uniform(0.3, 1, 200)
    np.testing.assert_allclose(fitted.coverage(codes, fitted.quantiles(codes, shares)), shares, atol=1e-6)
