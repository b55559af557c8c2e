"""Simulated events, healthy and broken, for the tests of the live loop."""

import numpy as np
import pandas as pd
import pyarrow as pa

import clickleaf

START = pd.Timestamp("2026-01-05", tz="UTC")
DAY, HOUR = pd.Timedelta("1D"), pd.Timedelta("1h")


def simulate(rows, **settings):
    frame = pa.concat_tables(clickleaf.Simulator(**settings).impressions(rows)).to_pandas()
    return frame.assign(request_id="r" + frame.index.astype(str))


def events_of(frame):
    clicked = frame[frame["click"] == 1]
    clicks = clicked[["request_id"]].assign(time=clicked["time"] + pd.to_timedelta(clicked["click_delay"], "s"))
    return frame.drop(columns=["click", "click_delay"]), clicks.sort_values("time", kind="stable")


def write_events(folder, frame, until=None):
    folder.mkdir(exist_ok=True)
    for name, events in zip(("impressions", "clicks"), events_of(frame), strict=True):
        (events if until is None else events[events["time"] < until]).to_parquet(folder / f"{name}.parquet")
    return folder / "impressions.parquet", folder / "clicks.parquet"


def messages(events):
    return events.to_json(orient="records", lines=True, date_format="iso", date_unit="ns").encode().splitlines()


def broken(frame, fault, start, length=6 * HOUR):
    chance = np.random.default_rng(0).random(len(frame))
    during = frame["time"].between(start, start + length)
    if fault == "doubled":
        false = during & (chance < frame["true_p"]) & (frame["click"] == 0)
        return frame.assign(click=frame["click"] + false, click_delay=frame["click_delay"].mask(false, 5.0))
    if fault == "feature":
        return frame.assign(ad=frame["ad"].mask(during))
    lost = {"cut": True, "halved": chance < 0.5, "tablet": frame["device"] == "tablet"}[fault]
    return frame.assign(click=frame["click"].mask(during & lost, 0))


def write_lines(folder, frame):
    folder.mkdir(exist_ok=True)
    for name, events in zip(("impressions", "clicks"), events_of(frame), strict=True):
        (folder / f"{name}.jsonl").write_bytes(b"\n".join(messages(events)) + b"\n")
    return folder / "impressions.jsonl", folder / "clicks.jsonl"


def run_stream(world, folder, frame, until=None, **settings):
    sources = write_events(folder, frame, until)
    return clickleaf.Stream(world[0], *sources, folder / "state", **{"regrow": "never"} | settings).run(until_end=True)
