"""Clicked ads whose conversions come minutes, hours or days later, with values that have heavy tails."""

import numpy as np
import pandas as pd

START, DAY = pd.Timestamp("2026-03-02", tz="UTC"), pd.Timedelta("1D")
MINUTE, HOUR = 60.0, 3600.0
DELAYS = {
    "games": lambda random, n: random.exponential(4 * MINUTE, n),
    "food": lambda random, n: random.lognormal(np.log(2 * HOUR), 1.0, n),
    "shoes": lambda random, n: np.where(random.random(n) < 0.4, 5 * MINUTE, 60 * HOUR) * random.gamma(3, 1 / 3, n),
    "travel": lambda random, n: random.uniform(1, 7, n) * 24 * HOUR,
}
CAMPAIGNS = [f"{advertiser}-{number}" for advertiser in DELAYS for number in (1, 2)]
NEW = "travel-3"


def clicks(rows, days, seed=0, first_day=0.0, new_from=np.inf):
    """With their final labels. The campaign NEW runs from the day `new_from` on."""
    world, random = np.random.default_rng(1), np.random.default_rng(seed)
    day = np.sort(random.uniform(first_day, first_day + days, rows))
    campaign = (random.random(rows) * (len(CAMPAIGNS) + (day >= new_from))).astype(int)
    names = np.array([*CAMPAIGNS, NEW])
    advertiser = np.array([name.split("-")[0] for name in names])[campaign]
    site, device, age = random.zipf(1.5, rows) % 50, random.integers(0, 3, rows), random.normal(40, 12, rows).round(1)
    logit = -2.5 + world.normal(0, 0.5, len(names))[campaign] + world.normal(0, 0.4, 50)[site] + 0.3 * device
    p = 1 / (1 + np.exp(-logit - 0.4 * np.tanh((age - 40) / 15) * (campaign % 3 - 1)))
    mean = world.lognormal(3, 0.8, len(names))[campaign] * np.array([0.8, 1.0, 1.5])[device]
    converted, delay = random.random(rows) < p, np.empty(rows)
    for name, draw in DELAYS.items():
        delay[advertiser == name] = draw(random, int((advertiser == name).sum()))
    time = (START + pd.to_timedelta(day, "D")).floor("us").as_unit("us")
    frame = pd.DataFrame({"time": time, "advertiser": advertiser, "campaign": names[campaign], "age": age})
    return frame.assign(
        site=np.char.add("s", site.astype(str)),
        device=np.array(["phone", "tablet", "desktop"])[device],
        converted=converted.astype(int),
        converted_at=(time + pd.to_timedelta(delay.round(3), "s")).as_unit("us").where(converted),
        revenue=np.where(converted, mean * random.lognormal(-0.5, 1, rows), np.nan).round(2),
        true_p=p,
        true_value=mean,
        request_id=[f"r{seed}-{n}" for n in range(rows)],
    )


OPTIONS = {"label": "converted", "time": "time", "label_time": "converted_at", "value": "revenue"}


def cut(frame, day):
    """The log as it stood then."""
    rows = frame[frame["time"] < START + day * DAY].drop(columns="true_value")
    come = rows["converted_at"] < START + day * DAY
    late = {name: rows[name].where(come) for name in ("converted_at", "revenue")}
    return rows.assign(converted=come.astype(int), **late)


def write_events(folder, frame, day):
    """As far as they had come by then."""
    rows = cut(frame, day)
    outcomes = rows.loc[rows["converted"] == 1, ["request_id", "converted_at", "revenue"]]
    folder.mkdir(exist_ok=True)
    rows.drop(columns=["converted", "converted_at", "revenue"]).to_parquet(folder / "clicks.parquet")
    outcomes.columns = ["request_id", "time", "value"]
    outcomes.sort_values("time").to_parquet(folder / "conversions.parquet")
    return folder / "clicks.parquet", folder / "conversions.parquet"


def errors(model, rows):
    """For each campaign, mean p and mean value over the truth's, less 1."""
    sums = rows.assign(p=model.predict(rows), value=model.predict_value(rows)).groupby("campaign")
    sums = sums[["p", "value", "true_p", "true_value"]].sum()
    return pd.DataFrame({name: sums[name] / sums[f"true_{name}"] - 1 for name in ("p", "value")})
