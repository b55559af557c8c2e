"""Ad traffic whose true click probability is known, for any user, ad and time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from clickleaf.config.tools import Traffic
from clickleaf.data.hashing import uniform
from clickleaf.data.writers import write_tables
from clickleaf.metrics import logit, sigmoid
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F64, I64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike

START = 1_767_571_200.0  # Monday 5 January 2026, 00:00 UTC
DAY = 86_400.0
DEVICES = ("phone", "desktop", "tablet")
_DEVICE_SHARES = (0.6, 0.3, 0.1)
_SEGMENTS, _TOPICS, _COUNTRIES, _SITES, _ADVERTISERS = 12, 16, 20, 300, 200
_CHUNK_ROWS = 100_000


@dataclass(frozen=True)
class Simulator(Traffic):
    """`world` fixes how users and ads behave. `seed` fixes which impressions and clicks occur in it."""

    def _chance(self, ids: Array, trait: str) -> F64:
        return uniform(np.asarray(ids, np.int64), trait, self.world)

    def _effect(self, ids: Array, trait: str) -> F64:
        """Bell-shaped, with mean 0 and variance 1."""
        return np.asarray((sum(self._chance(ids, f"{trait} {part}") for part in "abc") - 1.5) * 2)

    def _wander(self, ids: Array, time: F64, trait: str) -> F64:
        """A smooth path over days for each id, with variance 1."""
        periods = ((3 + 4 * self._chance(ids, trait)) * DAY, (10 + 20 * self._chance(ids, trait)) * DAY)
        waves = ((time - START) / period + self._chance(ids, f"{trait} {n}") for n, period in enumerate(periods))
        return np.asarray(sum(np.sin(2 * np.pi * wave) for wave in waves))

    def user_traits(self, user: I64) -> dict[str, Array]:
        return {
            "segment": (self._chance(user, "segment") * _SEGMENTS).astype(np.int64),
            "country": _long_tailed(self._chance(user, "country"), _COUNTRIES),
            "age": (18 + 55 * self._chance(user, "age") ** 1.5).astype(np.int64),
        }

    def ad_traits(self, ad: I64) -> dict[str, Array]:
        return {
            "advertiser": _long_tailed(self._chance(ad, "advertiser"), _ADVERTISERS),
            "topic": (self._chance(ad, "topic") * _TOPICS).astype(np.int64),
            "price": np.round(np.exp(3 + self._effect(ad, "price")), 2),
        }

    def running_ads(self, places: I64, time: F64) -> I64:
        """The ad that runs in each place, from 0 to `ads`, at each time. Higher ids are newer."""
        generation = (time - START) / (self.ad_days * DAY) + self._chance(places, "changeover")
        return np.asarray(places + self.ads * np.floor(generation).astype(np.int64))

    def _logit(self, user: I64, ad: I64, time: F64, site: I64, device: I64, position: I64) -> F64:
        person, item = self.user_traits(user), self.ad_traits(ad)
        topic, age = item["topic"], (person["age"] - 40) / 15
        return np.asarray(
            0.5 * self._effect(user, "user")
            + 0.4 * self._effect(ad, "ad")
            + 0.3 * self._effect(item["advertiser"], "appeal")
            + 0.3 * self._effect(site, "site")
            + 0.15 * self._effect(person["country"], "country effect")
            + 0.2 * (device == 0)
            + 0.4 * self._effect(person["segment"] * _TOPICS + topic, "interest")
            + 0.2 * self._effect(site * _TOPICS + topic, "fit")
            + 0.2 * age * self._effect(topic, "age appeal")
            - 0.15 * (np.log(item["price"]) - 3) * np.where(device == 1, 0, 2)
            + 0.15 * np.sin(2 * np.pi * (time / DAY - 0.6))
            + self.drift * (0.25 * self._wander(ad, time, "ad drift") + 0.15 * self._wander(topic, time, "fashion"))
            - self.position_bias * (position - 1)
        )

    def true_p(self, user: Any, ad: Any, time: Any, site: Any = 0, device: Any = 0, position: Any = 1) -> F64:
        """Arguments broadcast. `time` is in epoch seconds, `device` indexes DEVICES, and extra columns are at 0."""
        arrays = (
            np.ascontiguousarray(a)
            for a in np.broadcast_arrays(*map(np.atleast_1d, (user, ad, time, site, device, position)))
        )
        return sigmoid(self._intercept + self._logit(*arrays))

    @cached_property
    def _intercept(self) -> float:
        random = np.random.default_rng(self.world)
        causes = self._draw(random, START + random.random(50_000) * self.days * DAY)
        logits = self._logit(**causes) + self._extras(random, 50_000)[1]
        intercept = 0.0
        for _ in range(20):
            intercept += float(logit(self.click_rate) - logit(sigmoid(intercept + logits).mean()))
        return intercept

    def _draw(self, random: np.random.Generator, time: F64) -> dict[str, Any]:
        rows = len(time)
        ad = self.running_ads(_long_tailed(random.random(rows), self.ads), time)
        standing = self._effect(ad, "ad") + random.normal(0, 1.5, rows)  # better ads tend to be shown higher
        return {
            "user": _long_tailed(random.random(rows), self.users),
            "ad": ad,
            "time": time,
            "site": _long_tailed(random.random(rows), _SITES),
            "device": random.choice(len(DEVICES), rows, p=_DEVICE_SHARES),
            "position": 1 + (standing < 0.6) + (standing < -0.9).astype(np.int64),
        }

    def _extras(self, random: np.random.Generator, rows: int) -> tuple[dict[str, pa.Array], F64]:
        columns, effect = {}, np.zeros(rows)
        for index in range(self.extra_columns):
            if index % 3 == 0:
                counts = np.floor(random.lognormal(index % 5, 1.2, rows))
                effect += 0.08 * np.tanh(np.log1p(counts) - index % 5) * (-1) ** index
                columns[f"count_{index}"] = pa.array(counts.astype(np.int64), mask=random.random(rows) < 0.1)
            else:
                ids = _long_tailed(random.random(rows), 10 ** (1 + index % 5))
                effect += 0.08 * self._effect(ids, f"extra {index}")
                columns[f"code_{index}"] = _named("x", (self._chance(ids, f"code {index}") * 1e7).astype(np.int64))
        return columns, effect

    def impressions(self, rows: int) -> Iterator[pa.Table]:
        """Tables in time order: features, `click`, `true_p`, and `click_delay` in seconds where there is a click."""
        if rows < 1:
            raise InputError("Ask for at least one row.")
        clock = np.linspace(0, self.days, int(self.days * 96) + 2)
        traffic = clock - 0.5 / (2 * np.pi) * np.sin(2 * np.pi * (clock - 0.15))  # cumulative; quietest before dawn

        def chunk(span: slice) -> pa.Table:
            random = np.random.default_rng([self.seed, span.start])
            count = span.stop - span.start
            shares = (np.arange(span.start, span.stop) + random.random(count)) / rows
            time = (
                np.floor(1000 * (START + DAY * np.interp(traffic[0] + shares * np.ptp(traffic), traffic, clock))) / 1000
            )
            causes = self._draw(random, time)
            extras, effect = self._extras(random, count)
            p = sigmoid(self._intercept + self._logit(**causes) + effect)
            click = random.random(count) < p
            delay = np.round(self.median_delay * random.lognormal(0, 1.45, count), 3)
            return pa.table(
                {"time": _timestamps(time), "click": click.astype(np.int8), "true_p": p}
                | self.features(causes["user"], causes["ad"], causes["site"], causes["device"])
                | {"position": causes["position"], "noise": np.round(random.normal(size=count), 3)}
                | {"noise_code": _named("n", random.integers(0, 50, count))}
                | extras
                | {"click_delay": pa.array(delay, mask=~click)}
            )

        return parallel.in_order(chunk, parallel.spans(rows, _CHUNK_ROWS), None)

    def features(self, user: I64, ad: I64, site: I64, device: I64) -> dict[str, Any]:
        """The columns that a log has for these users, ads, sites and devices."""
        person, item = self.user_traits(user), self.ad_traits(ad)
        return {
            "user": _named("u", user),
            "segment": _named("s", person["segment"]),
            "country": _named("c", person["country"]),
            "age": person["age"],
            "device": pa.array(DEVICES).take(device),
            "site": _named("w", site),
            "ad": _named("a", ad),
            "advertiser": _named("b", item["advertiser"]),
            "topic": _named("t", item["topic"]),
            "price": item["price"],
        }

    def log(self, rows: int) -> Iterator[pa.Table]:
        return (table.drop_columns("click_delay") for table in self.impressions(rows))

    def write_events(self, rows: int, folder: PathLike) -> None:
        """impressions.parquet and clicks.parquet, each in time order."""
        clicks = []

        def split() -> Iterator[pa.Table]:
            first = 0
            for table in progress.counting(self.impressions(rows), "Simulating", rows):
                table = table.add_column(0, "request_id", _named(f"r{self.seed}-", first + np.arange(len(table))))
                first += len(table)
                clicked = table.filter(table["click_delay"].is_valid())
                time = clicked["time"].cast(pa.int64()).to_numpy() / 1000 + clicked["click_delay"].to_numpy()
                clicks.append(pa.table({"request_id": clicked["request_id"], "time": _timestamps(time)}))
                yield table.drop_columns(["click", "click_delay"])

        Path(folder).mkdir(parents=True, exist_ok=True)
        write_tables(split(), Path(folder, "impressions.parquet"))
        write_tables([pa.concat_tables(clicks).sort_by("time")], Path(folder, "clicks.parquet"))


def simulate(rows: int, seed: int = 0, **settings: Any) -> pa.Table:
    """A simulated impression log. `settings` are the other fields of `Simulator`."""
    return pa.concat_tables(Simulator(seed, **settings).log(rows))


def _long_tailed(chance: F64, count: int) -> I64:
    """Ids from 0 to `count`, with id k about as likely as 1 / (k + count / 100)."""
    head = max(count / 100, 1)
    return np.minimum(head * ((1 + count / head) ** chance - 1), count - 1).astype(np.int64)


def _named(prefix: str, ids: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(ids).cast(pa.string()), "")


def _timestamps(seconds: F64) -> pa.Array:
    return pa.array(np.round(seconds * 1000).astype(np.int64), pa.timestamp("ms", "UTC"))
