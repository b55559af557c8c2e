"""A librdkafka client for one topic, and which of its errors will pass."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from confluent_kafka import KafkaError, KafkaException

from clickleaf.join.transports.base import SourceDownError
from clickleaf.runtime.errors import InputError, without_secrets

TIMEOUT = 5.0
_PREFIX = "CLICKLEAF_KAFKA_"
_CREATION_SECONDS = 10.0  # a broker may create a topic when it is first asked for it
_UNKNOWN = ("UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC")
_LASTING = ("AUTHENTICATION", "AUTHORIZATION", "UNSUPPORTED_SASL", "TOPIC_EXCEPTION", "_FATAL")


def client_settings(address: str) -> tuple[dict[str, Any], str]:
    """librdkafka's settings and the topic. `CLICKLEAF_KAFKA_SASL_PASSWORD` sets `sasl.password`, and so on."""
    url = urlsplit(address)
    if not url.netloc or not url.path.strip("/"):
        raise InputError("Write a Kafka address as kafka://host:port/topic.")
    environment = {
        name.removeprefix(_PREFIX).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX)
    }
    settings = {"bootstrap.servers": url.netloc, "log_level": 0} | environment | dict(parse_qsl(url.query))
    return settings, url.path.strip("/")


class Topic:
    def __init__(self, address: str) -> None:
        self.address = without_secrets(address)
        self.settings, self.name = client_settings(address)
        self._refusal: KafkaError | None = None
        self._unknown_since: float | None = None

    def client(self, kind: Any, defaults: dict[str, Any], fixed: dict[str, Any]) -> Any:
        """The user's settings stand between the two."""
        try:
            return kind(defaults | self.settings | fixed | {"error_cb": self._note})
        except KafkaException as error:
            raise InputError(f"Bad Kafka settings for {self.address}: {error.args[0].name()}.") from None

    def _note(self, error: KafkaError) -> None:
        """Bad credentials are told only here. The call that met them just times out."""
        self._refusal = error if _lasts(error) else self._refusal

    @contextmanager
    def asking(self, client: Any) -> Iterator[None]:
        try:
            yield
        except KafkaException as raised:
            client.poll(0)
            error, self._refusal = self._refusal or raised.args[0], None
            if error.name() in _UNKNOWN:
                self._unknown_since = self._unknown_since or time.monotonic()
                if time.monotonic() > self._unknown_since + _CREATION_SECONDS:
                    raise InputError(f"{self.address}: unknown topic. Create it, or correct its name.") from None
            if _lasts(error):
                raise InputError(f"{self.address} refused, with {error.name().strip('_')}: {error.str()}") from None
            raise SourceDownError(f"{self.address}: {error.name().strip('_')}") from None

    def partitions(self, client: Any) -> list[int]:
        with self.asking(client):
            found = client.list_topics(self.name, TIMEOUT).topics[self.name]
            if found.error:
                raise KafkaException(found.error)
        self._unknown_since = None
        return sorted(found.partitions)


def _lasts(error: KafkaError) -> bool:
    return any(word in error.name() for word in _LASTING)
