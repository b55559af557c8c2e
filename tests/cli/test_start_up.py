"""What a command loads and compiles."""

import os

from helpers import process


def imported_by(*arguments):
    lines = process(*arguments, python=("-X", "importtime")).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_commands_import_only_what_they_need(folder):
    assert "typer" in imported_by("--help")
    assert not {"numba", "pyarrow", "lightgbm", "numpy"} & imported_by("--help")
    assert not {"lightgbm", "pandas", "sklearn"} & imported_by("predict", folder / "model", folder / "test.csv")


def test_the_second_run_compiles_nothing(folder, tmp_path):
    arguments = "train", folder / "train.csv", "--label", "click", "--out", tmp_path / "m"
    process(*arguments)
    log = process(*arguments, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"}).stdout
    assert "data loaded" in log
    assert "data saved" not in log
