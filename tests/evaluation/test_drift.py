"""What changed between before and after."""

import json

import pytest
import traffic
from plants import PLANTS, planted
from traffic import DAY, START

import clickleaf

AT = START + 4 * DAY


@pytest.fixture(scope="module")
def watched():
    frame = traffic.simulate(60_000, days=6, click_rate=0.1).drop(columns="click_delay")
    past = frame["time"] < START + 2 * DAY
    return clickleaf.train(frame[past], "click", time="time", position="position", trees=30), frame[~past]


@pytest.mark.parametrize("kind", PLANTS)
def test_the_planted_column_comes_first(kind, watched):
    found = clickleaf.drift(watched[0], planted(watched[1], kind, AT), AT)
    assert [column.name for column in found.columns][:1] == [PLANTS[kind]] * (kind != "nothing")
    if kind == "units":
        assert found.columns[0].p_change == pytest.approx(found.after.mean_p / found.before.mean_p - 1, abs=0.05)
        assert found.columns[0].calibration_change < -0.05


def test_the_command_looks_at_some_rows(watched, tmp_path, cli):
    model, frame = watched
    model.save(tmp_path / "model")
    tablet = frame["device"] == "tablet"
    frame.assign(age=frame["age"].mask(tablet & (frame["time"] >= AT))).to_csv(tmp_path / "log.csv", index=False)
    arguments = "drift", tmp_path / "model", tmp_path / "log.csv", "--at"
    found = json.loads(cli(*arguments, AT, "--where", "device=Tablet", "--json")[1])
    assert (found["columns"][0]["name"], found["before"]["rows"] + found["after"]["rows"]) == ("age", tablet.sum())
    assert "(missing): 0% to 10% of rows" in cli(*arguments, AT)[1]
    assert "Each side needs" in cli(*arguments, "2030-01-01")[2]
