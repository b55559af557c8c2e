"""Broken plumbing, and changes that are real."""

import re

import numpy as np
import pytest
from mishaps import Mishap, with_mishaps
from traffic import DAY, HOUR, START

import clickleaf
from clickleaf.model import file
from clickleaf.stream.guard.segments import segments_of
from clickleaf.stream.guard.timeline import Period, Timeline
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import StateFolder

ONSET = START + 3 * DAY + 8 * HOUR


class Trial:
    """One stream, fed up to a given hour after the onset."""

    def __init__(self, world, folder, *mishaps, hours=16, **settings):
        frame = world[1][world[1]["time"] < ONSET + hours * HOUR]
        spans = [Mishap(kind, ONSET + start * HOUR, ONSET + end * HOUR, *size) for kind, start, end, *size in mishaps]
        self.events, self.state, self.settings = with_mishaps(frame, spans), folder / "state", settings
        self.start, self.folder, self.learned_before = world[0], folder, clickleaf.load(world[0]).rows

    def until(self, hour):
        self.now, sources = ONSET + hour * HOUR, (self.folder / "i.parquet", self.folder / "c.parquet")
        for events, path in zip(self.events, sources, strict=True):
            events[events["time"] < self.now].to_parquet(path)
        self.status = clickleaf.Stream(self.start, *sources, self.state, regrow="never", **self.settings).run(True)
        return self.status

    @property
    def unlearned(self):
        return self.status["impressions"] + self.learned_before - clickleaf.load(self.state / "model.clickleaf").rows

    def level(self, device=None):
        """Mean p over the truth, on the last hours' rows."""
        rows = self.events[0].dropna(subset="true_p")
        rows = rows[rows["time"].between(self.now - 2 * HOUR, self.now) & ((rows["device"] == device) | (not device))]
        p = clickleaf.load(self.state / "model.clickleaf").predict(rows.assign(time=self.now))
        return p.mean() / rows["true_p"].mean()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("outage", "No clicks"),
        ("tablet", "device = tablet"),
        ("flood", "flood"),
        ("clock ahead", "clock is ahead"),
        ("clock behind", "match no impression"),
        ("wrong ids", "match no impression"),
        ("bot", "1 value of user"),
        ("crawler", "1 value of user"),
    ],
)
def test_broken_plumbing_keeps_its_rows_out_until_it_heals(fault, reason, world, tmp_path):
    trial = Trial(world, tmp_path, (fault, 0, 6))
    status = trial.until(5.9)
    assert (status["guard"], status["faults"][-1]["treatment"]) == ("tripped", "set aside")
    assert reason in status["faults"][-1]["reason"]
    assert trial.level("tablet" if fault == "tablet" else None) == pytest.approx(1, abs=0.12)
    assert trial.until(16)["guard"] == "watching"
    times, bots = trial.events[0]["time"], trial.events[0]["true_p"].isna().sum()
    during = times.between(ONSET, ONSET + 6 * HOUR).sum() * (0.1 if fault == "tablet" else 1)
    assert trial.unlearned == pytest.approx(bots or during, rel=0.2)


@pytest.mark.parametrize("fault", ["halved", "doubled"])
def test_a_change_of_rate_is_held_while_its_rows_are_learned(fault, world, tmp_path):
    trial = Trial(world, tmp_path, (fault, 0, 8))
    assert [found["treatment"] for found in trial.until(7.9)["faults"]][-1:] == ["held"]
    assert trial.level() == pytest.approx(1, abs=0.1)
    assert trial.unlearned < 1000
    assert (trial.until(12)["guard"], trial.status["level"]) == ("watching", 1)


def test_a_sale_is_followed_after_a_day_and_its_end_at_once(world, tmp_path):
    trial = Trial(world, tmp_path, ("sale", 0, 30), hours=34)
    assert (trial.until(23)["guard"], trial.level()) == ("tripped", pytest.approx(0.5, abs=0.08))
    assert (trial.until(27)["guard"], trial.level()) == ("watching", pytest.approx(1, abs=0.1))
    followed = clickleaf.load(trial.state / "model.clickleaf")
    rows = trial.events[0][-50:]
    assert np.array_equal(followed.snapshot().predict(rows), followed.predict(rows))
    assert (trial.until(33)["guard"], trial.level()) == ("watching", pytest.approx(1, abs=0.1))
    assert trial.status["guard_trips"] == 1


def test_a_new_device_raises_an_alert_and_is_learned(world, tmp_path, cli):
    trial = Trial(world, tmp_path, ("new device", 0, 99, 0.5))
    status = trial.until(12)
    assert (status["guard"], status["problem"]) == ("watching", None)
    assert "device has an unusual value" in status["alerts"][0]["reason"]
    assert trial.unlearned < 1000
    assert trial.level("phone") == pytest.approx(1, abs=0.12)
    assert "Learned 0 rows" in cli("state", "accept", trial.state)[1]
    assert cli("state", "accept", trial.state)[0] == 0


def test_accept_takes_the_sale_and_not_the_outage_on_top_of_it(world, tmp_path, cli):
    trial = Trial(world, tmp_path, ("sale", 0, 99), ("outage", 4, 99))
    assert [found["treatment"] for found in trial.until(8)["faults"]][-1] == "set aside"
    unlearned, reply = trial.unlearned, cli("state", "accept", trial.state)[1]
    assert "Not accepted: No clicks" in reply
    assert (trial.unlearned, trial.level()) == (unlearned, pytest.approx(1, abs=0.12))


def test_accept_counts_the_rows_learned_and_those_expired(world, tmp_path, cli):
    trial = Trial(world, tmp_path, ("tablet", 0, 99), hours=40, disk=0.02)
    trial.until(40)
    unlearned, reply = trial.unlearned, cli("state", "accept", trial.state)[1]
    assert 0 < trial.unlearned < unlearned
    learned, expired = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) (?:rows that|had)", reply))
    assert (learned, expired) == (unlearned - trial.unlearned, pytest.approx(trial.unlearned, abs=400))


def test_segments_come_only_from_columns_with_few_values(log):
    tailed = log.assign(advertiser=np.where(log.index % 3, [f"a{n % 150}" for n in log.index], "largest"))
    schema = clickleaf.train(tailed, "click", recipe="online").schema
    names = [segment.name for segment in segments_of(schema)]
    assert schema.columns[-1].levels == ("largest",)
    assert "traffic with site = 100" in names
    assert not any("advertiser" in name for name in names)


def test_a_fault_stays_set_aside_when_its_totals_are_lost(world, tmp_path):
    """As they are in a folder of format 1."""
    trial = Trial(world, tmp_path, ("outage", 0, 6))
    trial.until(4)
    folder, unlearned = StateFolder(trial.state), trial.unlearned
    loop = folder.read_checkpoint(Loop)
    loop.guard.rates = None
    file.write(folder.checkpoint, loop)
    assert (trial.until(5)["guard"], trial.until(9)["guard"]) == ("tripped", "watching")
    assert trial.unlearned > unlearned


def test_a_sale_on_top_of_a_lasting_change_can_end_and_one_that_ended_is_soon_forgotten(model):
    day = DAY.total_seconds()
    timeline = Timeline(model.schema, [Period("", n * day, None, "rate", "followed", term=n / 2) for n in (1, 2)])
    assert sorted(timeline.usual_terms(0, 6 * day)) == [0, 0.5, 1]
    timeline.periods.append(Period("", 6 * day, None, "rate", "usual", term=0.5))
    assert [sorted(timeline.usual_terms(0, n * day)) for n in (6.5, 7.5, 9)] == [[0, 0.5, 1], [0, 0.5], [0.5]]
