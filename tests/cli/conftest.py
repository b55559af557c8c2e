import pytest

import clickleaf


@pytest.fixture(scope="module")
def folder(tmp_path_factory, log, later):
    folder = tmp_path_factory.mktemp("cli")
    log.to_csv(folder / "train.csv", index=False)
    later.to_csv(folder / "test.csv", index=False)
    clickleaf.train(folder / "train.csv", "click").save(folder / "model")
    return folder
