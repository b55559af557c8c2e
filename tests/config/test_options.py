"""Options, from keywords and files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import state_of

import clickleaf
from clickleaf import InputError
from clickleaf.cli.main import app
from clickleaf.config.training import Config


def test_options_are_checked(log, tmp_path):
    (tmp_path / "c.toml").write_text('label = "click"\ntress = 5\n')
    for options, message in (
        ({"config": tmp_path / "c.toml"}, "Unknown option 'tress'. Did you mean 'trees'"),
        ({"learner": "fmm"}, "Did you mean 'f+m'"),
        ({"keep_rows": 2}, "keep_rows"),
        ({"ignore": "prise"}, "Did you mean 'price'"),
        ({"label_delay": "10m"}, "needs --time"),
        ({"time": "x", "label_delay": "10"}, "duration"),
        ({"crosses": [["ad", "price"]]}, "'price' is none"),
    ):
        with pytest.raises(InputError, match=message):
            clickleaf.train(log, "click", **options)


def test_a_printed_config_trains_the_same_model(log, later, tmp_path):
    options = {"aliases": {"ad": ["creative"]}, "optional": ["visits"], "crosses": [["ad", "site"]], "seed": 3}
    model = clickleaf.train(log, "click", **options)
    (tmp_path / "c.toml").write_text(model.config.to_toml())
    assert state_of(clickleaf.train(log, config=tmp_path / "c.toml"), tmp_path) == state_of(model, tmp_path)
    spelled_otherwise = later.rename(columns={"ad": "creative"}).drop(columns="visits")
    assert np.array_equal(model.predict(spelled_otherwise), model.predict(later.assign(visits=None)))


def test_an_option_has_a_flag_or_a_row_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    flags = {flag for found in typer.main.get_command(app).commands["train"].params for flag in found.opts}
    for name in Config.__struct_fields__:
        assert f"--{name.replace('_', '-')}" in flags or f"`{name}`" in manual


def test_join_is_the_function_whatever_has_been_imported():
    script = "from clickleaf.join.files import join; import clickleaf; assert clickleaf.join is join"
    subprocess.run([sys.executable, "-c", script], check=True)
