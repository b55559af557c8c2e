"""The same events give the same stream, whichever broker they come through."""

import json
import uuid

import pytest

from clickleaf import InputError, Stream
from clickleaf.join.transports import redis as redis_source


def test_redis_through_a_restart(broker_setting, redis_server, tmp_path, monkeypatch, caplog):
    model, events, expected = broker_setting
    sources, polls, poll = redis_server.fill(events), [], redis_source.Redis.poll

    def poll_and_restart(*arguments):
        polls.append(None)
        if len(polls) == 8:
            redis_server.stop()
        if len(polls) == 9:
            redis_server.start()
        return poll(*arguments)

    monkeypatch.setattr(redis_source, "MESSAGES_PER_POLL", 500)
    monkeypatch.setattr(redis_source.Redis, "poll", poll_and_restart)
    assert Stream(model, *sources, tmp_path / "state").run(True) == expected
    assert "Trying again" in caplog.text
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert b"s3cret" not in stored + caplog.text.encode()


def test_redis_fields_a_decoder_and_a_gap(broker_setting, redis_server, tmp_path):
    model, events, expected = broker_setting
    as_fields = redis_server.fill(
        events, lambda message: {name: str(value) for name, value in json.loads(message).items()}
    )
    assert Stream(model, *as_fields, tmp_path / "fields").run(True) == expected
    backwards = redis_server.fill({f"{name}2": [m[::-1] for m in messages] for name, messages in events.items()})
    stream = Stream(model, *backwards, tmp_path / "decoded", decoder=lambda message: json.loads(message[::-1]))
    assert stream.run(True) == expected
    redis_server.fill({"shown2": events["shown"][:10]})
    redis_server.client.xtrim("shown2", 3, approximate=False)
    with pytest.raises(InputError, match="lost events"):
        stream.run(True)


def test_kafka_with_several_partitions(broker_setting, kafka, tmp_path):
    (model, events, expected), (producer, address) = broker_setting, kafka
    topics = [f"{name}-{uuid.uuid4().hex[:8]}" for name in events]
    for topic, messages in zip(topics, events.values(), strict=True):
        for message in messages:
            producer.produce(topic, message, json.loads(message)["request_id"])
    producer.flush()
    sources = [f"{address}/{topic}" for topic in topics]
    for _ in range(2):
        assert Stream(model, *sources, tmp_path / "state").run(True) == expected
