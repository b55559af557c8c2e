"""Learning more rows."""

import copy

import pytest
from helpers import make_log, state_of, timed

import clickleaf
from clickleaf import InputError


def test_updates_follow_a_change(model, later):
    quieter = make_log(60_000, seed=5, rate=0.12)
    assert copy.deepcopy(model).update(quieter).predict(later).mean() == pytest.approx(quieter["click"].mean(), rel=0.1)


def test_a_bad_row_leaves_the_model_as_it_was(model, tmp_path):
    frame = make_log(100_000).astype({"click": object})
    frame.loc[99_999, "click"] = "oops"
    updated = copy.deepcopy(model)
    with pytest.raises(InputError, match="Row 99999"):
        updated.update(frame)
    assert state_of(updated, tmp_path) == state_of(model, tmp_path)


def test_files_are_remembered_by_content_and_period(log, tmp_path):
    timed(log).to_csv(tmp_path / "a.csv", index=False)
    model = clickleaf.train(tmp_path / "a.csv", "click", time="time", until="2026-03-04", recipe="online")
    renamed = (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"learned from b\.csv already"):
        model.update(renamed)
    assert clickleaf.evaluate(model, renamed).training_files == ["b.csv"]
    assert clickleaf.evaluate(model, renamed, since="2026-03-04").training_files == []
    assert model.update(renamed, since="2026-03-04").rows == len(log)
