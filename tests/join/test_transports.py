"""The same events give the same stream, whichever broker they come through."""

import ctypes
import json
import threading
import uuid
from contextlib import closing

import pytest
from services import mock_cluster

from clickleaf import InputError, Stream
from clickleaf.join.transports import kafka as kafka_source
from clickleaf.join.transports import kafka_client
from clickleaf.join.transports import redis as redis_source
from clickleaf.join.transports.base import SourceDownError
from clickleaf.join.transports.kafka_client import Topic
from clickleaf.join.transports.kafka_writers import KeyedWriter, OrderedWriter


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
    assert "lost events" in stream.run(True)["problem"]


def test_redis_after_a_failover_and_when_full(broker_setting, redis_server, tmp_path):
    model, events, expected = broker_setting
    shown = events["shown"]
    stream = Stream(model, *redis_server.fill(events | {"shown": shown[:2000]}), tmp_path / "state")
    stream.run(True)
    redis_server.client.delete("shown")  # a replica that lacks the last ten, and whose clock is behind
    for number, message in enumerate([*shown[:1990], *shown[2000:]], 1):
        redis_server.client.xadd("shown", {"event": message}, f"{number}-0")
    redis_server.client.config_set("maxmemory", 1000)
    status = stream.run(True, complete=True)
    assert (status["impressions"], status["problem"]) == (len(shown), None)
    assert status["positives"] >= expected["positives"]


def test_lost_clicks_are_not_learned_as_negatives(broker_setting, redis_server, tmp_path):
    model, events, _ = broker_setting
    first = {"shown": events["shown"][:1000], "clicked": events["clicked"][:100]}
    stream = Stream(model, *redis_server.fill(first), tmp_path / "state", guard=False)
    stream.run(True)
    redis_server.fill({name: events[name][len(first[name]) :] for name in events})
    redis_server.client.xtrim("clicked", 200, approximate=False)
    status = stream.run(True)
    assert "lost events" in status["faults"][0]["reason"]
    assert status["calibration"] == pytest.approx(1, abs=0.15)


def test_bad_credentials_are_named(broker_setting, redis_server, tmp_path):
    sources = [name.replace("s3cret", "wrong") for name in redis_server.fill(broker_setting[1])]
    with pytest.raises(InputError, match="refused the credentials"):
        Stream(broker_setting[0], *sources, tmp_path / "state").run()


def fill_kafka(kafka, events):
    producer, address = kafka
    topics = [f"{name}-{uuid.uuid4().hex[:8]}" for name in events]
    for topic, messages in zip(topics, events.values(), strict=True):
        for message in messages:
            producer.produce(topic, message, json.loads(message)["request_id"])
    producer.flush()
    return [f"{address}/{topic}" for topic in topics]


def test_kafka_with_several_partitions_far_away(broker_setting, kafka, tmp_path):
    model, events, expected = broker_setting
    sources = fill_kafka(kafka, events)
    mock_cluster(kafka[0], "broker_set_rtt", 1, 250)
    for _ in range(2):
        assert Stream(model, *sources, tmp_path / "state").run(True) == expected


def test_a_topic_that_gains_partitions(broker_setting, kafka, tmp_path, monkeypatch):
    """The built-in cluster cannot add any, so the first run is shown only some."""
    model, events, expected = broker_setting
    sources, listed = fill_kafka(kafka, events), Topic.partitions
    with monkeypatch.context() as patch:
        patch.setattr(
            Topic, "partitions", lambda topic, client: listed(topic, client)[: 2 + 2 * ("click" in topic.name)]
        )
        Stream(model, *sources, tmp_path / "state").run(True)
    status = Stream(model, *sources, tmp_path / "state").run(True, complete=True)
    assert status["impressions"] == len(events["shown"])
    assert status["positives"] >= expected["positives"]


def test_events_behind_an_open_transaction_are_waited_for(kafka, monkeypatch):
    """The built-in cluster hides nothing, so the partition is made to end later than can be read."""
    monkeypatch.setattr(kafka_source, "TIMEOUT", 1.0)
    (address,) = fill_kafka(kafka, {"clicked": [b'{"request_id": "r"}']})
    with closing(kafka_source.Kafka(address, None)) as source:
        (name,) = (name for name in source.partitions() if source.poll(name, [])[0])
        source._ends[int(name)] += 5
        with pytest.raises(SourceDownError, match="open transaction"):
            source.poll(name, [1])


@pytest.mark.parametrize(("code", "named"), [(29, "TOPIC_AUTHORIZATION_FAILED"), (3, "unknown topic")])
def test_a_lasting_refusal_is_named(code, named, broker_setting, kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(kafka_client, "_CREATION_SECONDS", 0.5)
    sources = fill_kafka(kafka, {name: messages[:10] for name, messages in broker_setting[1].items()})
    mock_cluster(kafka[0], "topic_set_error", sources[1].rpartition("/")[2].encode(), code)
    with pytest.raises(InputError, match=named):
        Stream(broker_setting[0], *sources, tmp_path / "state").run()


def test_a_kafka_write_counts_only_on_its_delivery_report(kafka):
    produce, message = 0, b'{"request_id": "r"}'
    keyed, ordered = KeyedWriter(f"{kafka[1]}/t"), OrderedWriter(f"{kafka[1]}/t", threading.Event())
    mock_cluster(kafka[0], "push_request_errors_array", produce, 2, (ctypes.c_int * 2)(29, 29))
    with pytest.raises(InputError, match="AUTHORIZATION"):
        keyed.send([message])
    ordered.write(0, [message])
    with pytest.raises(OSError, match="Cannot write"):
        ordered.flush()
