"""Outcomes that come late, in batch and live, against a simulator's truth and TalkingData's real delays."""

import shutil
import subprocess
import sys
import time
from functools import cache

import numpy as np
import pandas as pd
from harness import CLICKLEAF, HERE, data_folder, main, report, run, scratch

import clickleaf
from clickleaf.metrics import log_loss

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
import campaigns
import traffic
from campaigns import DAY, OPTIONS, START

FINAL, TEST = campaigns.clicks(1_050_000, 21, new_from=14), campaigns.clicks(200_000, 1, 100, 21, new_from=0)
PLAIN = {"label": "converted", "time": "time", "ignore": ["converted_at", "revenue"]}


def loss_of(model: clickleaf.Model) -> float:
    return log_loss(model.predict(TEST), TEST["true_p"].to_numpy(), np.ones(len(TEST)))


def report_campaigns(what: str, errors: pd.DataFrame) -> None:
    for name, own in (100 * errors).items():
        report(f"{what}: worst campaign's mean {name}, %", own.abs().max(), "<= 5", str(own.to_numpy().round(1)))


@cache
def other_losses() -> list[tuple[str, float, str]]:
    known = campaigns.cut(FINAL, 21)
    others = [
        ("final labels", campaigns.cut(FINAL, 100), "<= 0.5"),
        ("rows over a week old", known[known["time"] < START + 14 * DAY], "< 0"),
        ("ignoring the delay", known, "< 0"),
    ]
    return [(name, loss_of(clickleaf.train(rows, **PLAIN)), target) for name, rows, target in others]


def report_losses(what: str, ours: float) -> None:
    for name, theirs, target in other_losses():
        report(f"{what}: log loss over that of {name}, %", 100 * (ours / theirs - 1), target)


@cache
def model_of_all() -> clickleaf.Model:
    return clickleaf.train(campaigns.cut(FINAL, 21), **OPTIONS)


def batch() -> None:
    report_campaigns("Cut at 21 days", campaigns.errors(model_of_all(), TEST))
    report_losses("Cut at 21 days", loss_of(model_of_all()))


def live() -> None:
    """A model of the first 10 days, and then a stream, which is killed once in each of its two runs."""
    folder = scratch() / "conversions"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    clickleaf.train(campaigns.cut(FINAL, 10), **OPTIONS).save(folder / "model")
    streamed = FINAL[FINAL["time"] >= START + 10 * DAY]
    for day in (18, 21):  # the new campaign's median delay is 4 days
        clicks, conversions = campaigns.write_events(folder / "events", streamed, day)
        command = [*CLICKLEAF, "stream", folder / "model", "--impressions", clicks, "--clicks", conversions]
        command += ["--state", folder / "state", "--until-end", "--json"]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as doomed:
            time.sleep(10)
            doomed.kill()
        done, model = run(*command), clickleaf.load(folder / "state" / "model.clickleaf")
        errors = campaigns.errors(model, TEST)
        if day == 18:
            for name, error in (100 * errors.loc[campaigns.NEW]).items():
                report(f"A new campaign at its median delay: mean {name}, %", abs(error), "<= 15")
    status = clickleaf.Stream(folder / "model", clicks, conversions, folder / "state").run(True, complete=True)
    report_campaigns("Live", errors)
    report_losses("Live", loss_of(model))
    missed = len(pd.read_parquet(conversions)) - status["positives"] - status["late_clicks"]
    report("Live: outcomes not counted exactly once", abs(missed), "<= 0", f"{done.gigabytes:.2f} GB")
    report("Live: trips of the guard", status["guard_trips"], "<= 0")


def devices() -> None:
    frame = traffic.simulate(2_000_000, days=6, click_rate=0.05, drift=0, ad_days=1e9)
    medians = frame["device"].map({"phone": 30.0, "tablet": 900.0}).fillna(200.0).to_numpy(float)
    frame["click_delay"] = (medians * np.random.default_rng(0).lognormal(0, 1, len(frame))) * frame["click"]
    day = (frame["time"] - traffic.START) / DAY
    folder, test = scratch() / "devices", frame[day >= 5].drop(columns="position")
    frame, model = frame.drop(columns="true_p"), folder / "model"
    shutil.rmtree(folder, ignore_errors=True)
    clickleaf.join(*traffic.write_events(folder, frame[day < 3]), "10m", folder / "joined.parquet")
    clickleaf.train(folder / "joined.parquet", "click", time="time", ignore="position").save(model)
    clickleaf.Stream(model, *traffic.write_events(folder, frame[day.between(3, 5)]), folder / "state").run(True)
    for what, path in (("joined", model), ("streamed", folder / "state" / "model.clickleaf")):
        sums = test.assign(p=clickleaf.load(path).predict(test)).groupby("device")[["p", "true_p"]].sum()
        errors = 100 * (sums["p"] / sums["true_p"] - 1)
        report(f"Delays by device, {what}: worst mean p, %", errors.abs().max(), "<= 3", str(errors.round(1).to_dict()))


def talking_data() -> None:
    """A final count is the one seen, over the share of the expected outcomes that were due by the cut."""
    path = data_folder() / "talkingdata" / "clicks.csv.gz"
    rows, errors = pd.read_csv(path, parse_dates=["click_time", "attributed_time"]), []
    longest = (rows["attributed_time"] - rows["click_time"]).max()  # the file's own last labels are not final
    for moment in pd.date_range(rows["click_time"].min() + longest, rows["click_time"].max() - longest, freq="3h"):
        model = clickleaf.train(path, "is_attributed", time="click_time", label_time="attributed_time", as_of=moment)
        known = rows[rows["click_time"] < moment]
        final = model.predict(known).sum() / clickleaf.evaluate(model, path, as_of=moment).calibration
        counts = final, (known["attributed_time"] <= moment).sum(), known["is_attributed"].sum()
        errors.append([abs(count - counts[2]) for count in counts[:2]])
    ours, uncorrected = np.sum(errors, axis=0)
    detail = f"{ours:.1f} against {uncorrected:.0f}, over {len(errors)} cuts"
    report("TalkingData: error of the final counts over the uncorrected", ours / uncorrected, "< 1", detail)


def auction() -> None:
    """Each of 100,000 auctions has eight offers. The winner earns its true expected value."""
    world, offers = np.random.default_rng(2), campaigns.clicks(800_000, 1, 100, first_day=21)
    rates = dict(zip(campaigns.CAMPAIGNS, world.uniform(0.02, 0.1, len(campaigns.CAMPAIGNS)), strict=True))
    click_p = offers["campaign"].map(rates) * np.where(offers["device"] == "phone", 1.3, 1.0)
    shown = offers[["campaign", "site", "device", "age"]].assign(click=world.random(len(offers)) < click_p)
    worth = (click_p * offers["true_p"] * offers["true_value"]).groupby(offers["campaign"]).transform("mean")
    bids = 1 / worth.to_numpy()  # so that every campaign is in the running
    truth = (bids * click_p * offers["true_p"] * offers["true_value"]).to_numpy().reshape(-1, 8)
    model = model_of_all()
    scores = (
        bids * clickleaf.train(shown, "click").predict(offers) * model.predict(offers) * model.predict_value(offers)
    )
    earned = truth[np.arange(len(truth)), scores.reshape(-1, 8).argmax(axis=1)].sum()
    report("Auction: earnings over those of bidding by the truth, %", 100 * earned / truth.max(axis=1).sum(), ">= 95")


if __name__ == "__main__":
    main(batch, live, devices, talking_data, auction)
