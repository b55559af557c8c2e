"""A real Redis server, and librdkafka's built-in cluster unless CLICKLEAF_TEST_BROKER names a real Kafka."""

import json
import os
import shutil
import socket
import subprocess
import threading
import uuid

import confluent_kafka
import pytest
import redis
import traffic
from test_stream import wait_for, write_lines

import clickleaf
from clickleaf import InputError, Stream
from clickleaf.stream.sources import redis as redis_source


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """A model, events as messages, and the status that the same events give from files."""
    folder, frame = tmp_path_factory.mktemp("brokers"), traffic.simulate(9000, days=0.2, click_rate=0.1)
    clickleaf.train(frame[:3000], "click", time="time", recipe="online", label_delay="10m").save(folder / "model")
    expected = Stream(folder / "model", *write_lines(folder, frame[3000:]), folder / "state").run(True)
    return (
        folder / "model",
        dict(zip(("shown", "clicked"), map(traffic.messages, traffic.events_of(frame[3000:])), strict=True)),
        expected,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class RedisServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.client = redis.Redis("127.0.0.1", self.port, password="s3cret")
        self.program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self.program:
            pytest.skip("needs redis-server or valkey-server")
        self.start()

    def start(self):
        options = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --requirepass s3cret".split()
        self.process = subprocess.Popen([self.program, *options], cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(self.answers)

    def answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def fill(self, events, wrap=lambda message: {"event": message}):
        together = self.client.pipeline()
        for name, messages in events.items():
            for message in messages:
                together.xadd(name, wrap(message))
        together.execute()
        return [f"redis://:s3cret@127.0.0.1:{self.port}/{name}" for name in events]


@pytest.fixture
def server(tmp_path):
    running = RedisServer(tmp_path)
    yield running
    running.stop()


def test_redis_through_a_restart(setting, server, tmp_path, monkeypatch, caplog):
    model, events, expected = setting
    sources, polls, poll = server.fill(events), [], redis_source.Redis.poll

    def poll_and_restart(*arguments):
        polls.append(None)
        if len(polls) == 8:
            server.stop()
            threading.Timer(0.1, server.start).start()
        return poll(*arguments)

    monkeypatch.setattr(redis_source, "MESSAGES_PER_POLL", 500)
    monkeypatch.setattr(redis_source.Redis, "poll", poll_and_restart)
    assert Stream(model, *sources, tmp_path / "state").run(True) == expected
    assert "Trying again" in caplog.text
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert b"s3cret" not in stored + caplog.text.encode()


def test_redis_fields_a_decoder_and_a_gap(setting, server, tmp_path):
    model, events, expected = setting
    as_fields = server.fill(events, lambda message: {name: str(value) for name, value in json.loads(message).items()})
    assert Stream(model, *as_fields, tmp_path / "fields").run(True) == expected
    backwards = server.fill({f"{name}2": [m[::-1] for m in messages] for name, messages in events.items()})
    stream = Stream(model, *backwards, tmp_path / "decoded", decoder=lambda message: json.loads(message[::-1]))
    assert stream.run(True) == expected
    server.fill({"shown2": events["shown"][:10]})
    server.client.xtrim("shown2", 3, approximate=False)
    with pytest.raises(InputError, match="lost events"):
        stream.run(True)


@pytest.fixture
def kafka():
    """A producer, and the cluster's address."""
    address = os.environ.get("CLICKLEAF_TEST_BROKER")
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": address} if address else {"test.mock.num.brokers": 1, "log_level": 0}
    )
    broker = next(iter(producer.list_topics(timeout=10).brokers.values()))
    return producer, f"kafka://{broker.host}:{broker.port}"


def test_kafka_with_several_partitions(setting, kafka, tmp_path):
    (model, events, expected), (producer, address) = setting, kafka
    topics = [f"{name}-{uuid.uuid4().hex[:8]}" for name in events]
    for topic, messages in zip(topics, events.values(), strict=True):
        for message in messages:
            producer.produce(topic, message, json.loads(message)["request_id"])
    producer.flush()
    sources = [f"{address}/{topic}" for topic in topics]
    for _ in range(2):
        assert Stream(model, *sources, tmp_path / "state").run(True) == expected
