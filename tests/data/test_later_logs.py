"""A model's later logs, which may be spelled otherwise than its first."""

import numpy as np
import pandas as pd
import pytest
from helpers import timed
from reading import read

import clickleaf
from clickleaf import InputError


@pytest.fixture(scope="module")
def hourly(log):
    return clickleaf.train(timed(log, step="7min"), "click", time="time", recipe="online")


@pytest.mark.parametrize(
    "spelled",
    [
        "20260606124417000",
        20260606124417000,
        20260606124417,
        "2026-06-06 14:44:17 Europe/Paris",
        "2026-06-06T14:44:17+02:00[Europe/Paris]",
        "2026-06-06 05:44:17 PDT",
        "6 Jun 2026 14:44:17 CEST",
        "Sat Jun 06 05:44:17 PDT 2026",
        "Sat Jun 06 2026 14:44:17 GMT+0200 (Central European Summer Time)",
    ],
)
def test_compact_times_and_named_zones(spelled, hourly, later):
    assert (
        read({"time": [spelled], "click": [1]}, time="time")[1].time[0]
        == pd.Timestamp("2026-06-06 12:44:17Z").timestamp()
    )
    row = later[:1].to_dict("records")[0]
    assert hourly.predict([row | {"time": spelled}]) == hourly.predict([row | {"time": "2026-06-06T12:44:17Z"}])


def test_a_name_of_several_zones_needs_the_timezone():
    rows = {"time": ["2026-01-06 12:00:00 CST"], "click": [1]}
    assert read(rows, time="time", timezone="Asia/Shanghai")[1].time[0] % 86_400 == 4 * 3600
    with pytest.raises(InputError, match="--timezone"):
        read(rows, time="time")


@pytest.mark.parametrize(("time", "form"), [("04/05/2026", "%m/%d/%Y"), (46_117, "spreadsheet"), (7, "epoch")])
def test_every_command_asks_about_a_doubtful_time_and_takes_the_answer(time, form, hourly, later):
    rows, clear = later.assign(time=time), later.assign(time="1970-01-01" if form == "epoch" else "2026-04-05")
    for use in (hourly.predict, lambda rows, **options: clickleaf.evaluate(hourly, rows, **options).log_loss):
        with pytest.raises(InputError, match="--time-format"):
            use(rows)
        np.testing.assert_allclose(use(rows, time_format=form), use(clear))


@pytest.mark.parametrize("role", ["position", "weight"])
def test_labels_are_not_judged_without_the_position_or_weight(role, log, later):
    model = clickleaf.train(log.assign(extra=1 + log.index % 3), "click", recipe="online", **{role: "extra"})
    assert len(model.predict(later)) == len(later)
    for use in (model.update, lambda rows, **options: clickleaf.evaluate(model, rows, **options)):
        with pytest.raises(InputError, match="--optional extra"):
            use(later)
        assert use(later, optional="extra").rows >= len(later)


def test_a_repeated_flag_adds_to_its_list(log, cli, tmp_path):
    log.to_csv(path := tmp_path / "log.csv", index=False)
    cli("train", path, "--label", "click", "--ignore", "ad", "--ignore", "site,price", "--out", tmp_path / "model")
    assert clickleaf.load(tmp_path / "model").config.ignore == ("ad", "site", "price")
    assert (
        cli("predict", tmp_path / "model", path, "--columns", "ad", "--columns", "site")[1].split()[0].count(",") == 2
    )


@pytest.mark.parametrize("learner", ["logistic", "ftrl", "bopr", "fm", "ffm", "wide-deep", "dcn", "softmax"])
def test_a_snapshot_stays_as_it_was(learner, log, later):
    model = clickleaf.train(log, "click", recipe="online", learner=learner)
    before = (snapshot := model.snapshot()).predict(later)
    model.update(later)
    assert np.array_equal(snapshot.predict(later), before)
