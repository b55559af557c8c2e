import os
import tempfile

import hypothesis
import pytest
from helpers import make_log, timed
from services import broker_setting, kafka, redis_server  # noqa: F401

import clickleaf

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # or LightGBM would crawl beside any busy process
os.environ["XDG_STATE_HOME"] = (_STATE := tempfile.TemporaryDirectory()).name  # servers keep their spools there
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def log():
    return make_log(6000)


@pytest.fixture(scope="session")
def later():
    return make_log(3000, seed=1)


@pytest.fixture(scope="session")
def model(log):
    """Shared, so tests must not update it."""
    return clickleaf.train(log, "click")


@pytest.fixture
def cli(capsysbinary, monkeypatch):
    """Runs the command in this process. Returns its exit status, stdout and stderr."""
    from clickleaf.cli.main import run

    def call(*arguments):
        status = run(list(map(str, arguments)))
        captured = capsysbinary.readouterr()
        return status, captured.out.decode(), captured.err.decode()

    return call


@pytest.fixture(scope="session")
def long_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "log.parquet"
    timed(make_log(60_000), step="10s").sample(frac=1, random_state=0).to_parquet(path, row_group_size=5000)
    return path
