"""The server's Prometheus metrics and its log format. Labels hold only our own words, never a caller's."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, Summary, multiprocess
from prometheus_client.core import GaugeMetricFamily

from clickleaf.serve.status import ServerStatus
from clickleaf.stream.status import StatusCollector

_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1)
LATENCY = Histogram("clickleaf_request_seconds", "Time to answer", ["route", "status"], buckets=_BUCKETS, registry=None)
EVENTS_DROPPED = Counter("clickleaf_events_dropped", "For want of room, or too large for the broker", registry=None)
SHADOW_DIFFERENCE = Summary("clickleaf_shadow_difference", "Mean absolute difference of the shadow's p", registry=None)
SHADOW_FAILURES = Counter("clickleaf_shadow_failures", "Requests that the shadow could not score", registry=None)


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
