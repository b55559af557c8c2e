"""Servers on loopback: a real Redis, and librdkafka's built-in cluster unless CLICKLEAF_TEST_BROKER names one."""

import ctypes
import os
import shutil
import socket
import subprocess
import time

import confluent_kafka
import pytest
import redis
import traffic
from traffic import write_lines

import clickleaf
from clickleaf import Stream


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture(scope="session")
def broker_setting(tmp_path_factory):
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
def redis_server(tmp_path):
    running = RedisServer(tmp_path)
    yield running
    running.stop()


@pytest.fixture
def kafka():
    """A producer, and the cluster's address."""
    address = os.environ.get("CLICKLEAF_TEST_BROKER")
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": address} if address else {"test.mock.num.brokers": 1, "log_level": 0}
    )
    broker = next(iter(producer.list_topics(timeout=10).brokers.values()))
    return producer, f"kafka://{broker.host}:{broker.port}"


def mock_cluster(producer, function, *arguments):
    """Call one of librdkafka's `rd_kafka_mock_` functions on the cluster that this producer holds."""
    if os.environ.get("CLICKLEAF_TEST_BROKER"):
        pytest.skip("needs the built-in cluster")
    library = ctypes.CDLL(confluent_kafka.cimpl.__file__)
    library.rd_kafka_handle_mock_cluster.restype = ctypes.c_void_p
    handle = ctypes.c_void_p.from_address(id(producer) + object.__basicsize__)  # the object's first field
    getattr(library, f"rd_kafka_mock_{function}")(
        ctypes.c_void_p(library.rd_kafka_handle_mock_cluster(handle)), *arguments
    )
