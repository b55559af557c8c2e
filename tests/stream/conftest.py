"""One model and its traffic, for every test of the live loop."""

import pytest
import traffic
from traffic import DAY, START

import clickleaf


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A model of three days' traffic, and the two days that follow."""
    frame = traffic.simulate(400_000, days=5, click_rate=0.06, users=5000)
    path = tmp_path_factory.mktemp("world") / "model"
    past = frame["time"] < START + 3 * DAY
    clickleaf.train(frame[past], "click", time="time", label_delay="10m", position="position", trees=40).save(path)
    return path, frame[~past]
