import numpy as np
import pytest
from helpers import make_log
from reading import read


@pytest.fixture(scope="module")
def small():
    frame = make_log(300).assign(tags=[["a", f"t{n % 7}"] for n in range(300)])
    minutes = np.sort(np.random.default_rng(0).integers(0, 600, 300))
    return read(
        frame.assign(time=1_700_000_000 + 60 * minutes), time="time", label_delay="30m", crosses=[["ad", "site"]]
    )
