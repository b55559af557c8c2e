"""The server's Prometheus metrics and its log format. No label holds a caller's words."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, multiprocess
from prometheus_client.core import GaugeMetricFamily

from clickleaf.data.batch import Batch
from clickleaf.model.click_model import ClickModel
from clickleaf.model.novelty import is_missing, is_unseen
from clickleaf.runtime.arrays import F64
from clickleaf.serve.status import ServerStatus
from clickleaf.stream.status import StatusCollector

_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1)
LATENCY = Histogram("clickleaf_request_seconds", "Time to answer", ["route", "status"], buckets=_BUCKETS, registry=None)
_P_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)
_SAMPLES_A_SECOND, _BURST, _SAMPLED_ROWS, _MOST_COLUMNS, _FADING = 4, 100.0, 32, 100, 0.995
PREDICTED = Histogram("clickleaf_p", "Of a sample of the rows scored", buckets=_P_BUCKETS, registry=None)
MISSING, UNSEEN = (
    Gauge(
        f"clickleaf_{what}_share", "Of recent rows' values", ["column"], multiprocess_mode="mostrecent", registry=None
    )
    for what in ("missing", "unseen")
)
EVENTS_DROPPED = Counter("clickleaf_events_dropped", "For want of room, or too large for the broker", registry=None)
DEADLINES_MISSED = Counter("clickleaf_deadlines_missed", "Requests that were dropped for it", registry=None)
SHADOW_DIFFERENCE = Summary("clickleaf_shadow_difference", "Mean absolute difference of the shadow's p", registry=None)
SHADOW_FAILURES = Counter("clickleaf_shadow_failures", "Requests that the shadow could not score", registry=None)


class TrafficSampler:
    """What requests look like, from a few a second: measuring all would cost as much as scoring them."""

    def __init__(self) -> None:
        self._credit, self._credited_at = _BURST, time.monotonic()
        self._recent: dict[str, F64] = {}
        """Each column's rows, missing values and unseen ones, fading over some hundred samples."""

    def see(self, model: ClickModel, batch: Batch, p: F64) -> None:
        now, schema = time.monotonic(), model.schema
        self._credit, self._credited_at = min(self._credit + (now - self._credited_at) * _SAMPLES_A_SECOND, _BURST), now
        if self._credit < 1:
            return
        self._credit, step = self._credit - 1, len(p) // _SAMPLED_ROWS + 1
        for value in p[::step].tolist():
            PREDICTED.observe(value)
        for name, (number, place) in islice(schema.record_places.items(), _MOST_COLUMNS):
            keys = batch.keys[place, ::step] if place >= 0 else None
            missing = np.isnan(batch.numbers[number, ::step]) if keys is None else is_missing(model, place, keys)
            counts = np.array([len(missing), missing.sum(), 0 if keys is None else is_unseen(model, place, keys).sum()])
            recent = self._recent[name] = counts + _FADING * self._recent.get(name, np.zeros(3))
            MISSING.labels(name).set(recent[1] / recent[0])
            UNSEEN.labels(name).set(recent[2] / recent[0])


class _ModelCollector:
    def __init__(self, status: Callable[[], ServerStatus]) -> None:
        self.status = status

    def collect(self) -> Iterator[Any]:
        status = self.status()
        yield GaugeMetricFamily(
            "clickleaf_model_age_seconds", "Since the model was swapped in", time.time() - status.loaded_at
        )
        yield GaugeMetricFamily("clickleaf_model_refused", "1 if the newest model was refused", bool(status.refused))
        idle = time.time() - (status.learned_at or status.started_at)
        yield GaugeMetricFamily("clickleaf_model_idle_seconds", "Since the served model last learned a row", idle)
        yield GaugeMetricFamily("clickleaf_spooled_bytes", "Of events that wait for a broker", status.spooled_bytes)


def registry(status: Callable[[], ServerStatus]) -> CollectorRegistry:
    """The sum over all workers."""
    collected = CollectorRegistry()
    multiprocess.MultiProcessCollector(collected)  # type: ignore[no-untyped-call]
    collected.register(_ModelCollector(status))
    collected.register(StatusCollector(lambda: (now := status()).stream | {"problem": now.problem}))
    return collected


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": record.created, "level": record.levelname.lower(), "message": record.getMessage()}
        trace = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        return msgspec.json.encode(line | getattr(record, "fields", {}) | trace).decode()


def log_as_json() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("clickleaf").setLevel(logging.INFO)
