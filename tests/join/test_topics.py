"""Several joiner processes on one Kafka cluster, and the one trainer that reads what they write."""

import json
import subprocess
import sys
import uuid

import numpy as np
import pytest
import traffic
from services import wait_for

import clickleaf
from clickleaf import InputError, Stream
from clickleaf.join.topics import TopicJoiner
from clickleaf.join.transports.kafka import Kafka


def topics(address):
    return [f"{address}/{name}-{uuid.uuid4().hex[:8]}" for name in ("shown", "clicked", "joined")]


def send(producer, topic, messages, **placement):
    for message in messages:
        producer.produce(topic.rpartition("/")[2], message, json.loads(message)["request_id"], **placement)
    producer.flush()


def joined_rows(topic):
    source, rows = Kafka(topic, None), []
    for partition in source.partitions():
        polled, position = source.poll(partition, [])
        while polled is not None:
            rows += map(json.loads, polled.messages)
            polled, position = source.poll(partition, position)
    source.close()
    return [row for row in rows if "heartbeat" not in row]


def test_joiners_come_and_go_and_each_row_is_learned_once(kafka, broker_setting, tmp_path):
    producer, address = kafka
    (shown, clicked, joined), frame = topics(address), traffic.simulate(9000, days=0.2, click_rate=0.1)[3000:]
    events = traffic.events_of(frame)
    edges = [frame["time"].iloc[0] - traffic.HOUR, *frame["time"].iloc[[2000, 4000]], traffic.START + 9 * traffic.DAY]

    def send_third(number):
        for topic, rows in ((clicked, events[1]), (shown, events[0])):
            send(producer, topic, traffic.messages(rows[rows["time"].between(*edges[number : number + 2], "left")]))

    quick = "?session.timeout.ms=6000&heartbeat.interval.ms=300"
    command = [sys.executable, "-m", "clickleaf", "join", shown + quick, clicked, "--window", "10m", "--out", joined]
    producer.list_topics(joined.rpartition("/")[2], timeout=10)
    send_third(0)
    with subprocess.Popen(command) as first, subprocess.Popen(command) as second:
        try:
            wait_for(lambda: len(joined_rows(joined)) > 1400, 120)
            send_third(1)
            first.kill()
            wait_for(lambda: len(joined_rows(joined)) > 3400, 120)
            # Another group starts from the beginning, and so sends every row again.
            TopicJoiner(f"{shown}?group.id={uuid.uuid4().hex}", clicked, "10m", joined).run(until_end=True)
            early = Stream(broker_setting[0], joined, None, tmp_path / "state").run(until_end=True)
            second.terminate()
            assert second.wait(30) == 0
        finally:
            first.kill()
            second.kill()
    send_third(2)
    subprocess.run([*command, "--until-end", "--complete"], check=True, timeout=120)
    status, wanted = (
        Stream(broker_setting[0], joined, None, tmp_path / "state").run(until_end=True),
        frame["click_delay"] <= 600,
    )
    rows = joined_rows(joined)
    assert {row["request_id"]: row["click"] for row in rows} == dict(zip(frame["request_id"], wanted, strict=True))
    assert 3400 < early["impressions"] < 4000
    assert (status["impressions"], status["positives"]) == (len(frame), wanted.sum())
    assert status["duplicate_impressions"] == len(rows) - len(frame) > 3400
    assert clickleaf.load(tmp_path / "state/model.clickleaf").rows == 3000 + len(frame)
    assert status["calibration"] == pytest.approx(1, abs=0.1)


def test_topics_that_are_partitioned_differently(kafka, broker_setting):
    (producer, address), events = kafka, broker_setting[1]
    shown, clicked, joined = topics(address)
    send(producer, shown, events["shown"])
    send(producer, clicked, events["clicked"], partition=0)
    with pytest.raises(InputError, match=r"shown-\w+ and .*clicked-\w+ are partitioned differently"):
        TopicJoiner(shown, clicked, "10m", joined).run(until_end=True)


def test_the_trainer_also_takes_a_joined_file(broker_setting, tmp_path):
    sources = traffic.write_events(tmp_path, traffic.simulate(9000, days=0.2, click_rate=0.1)[3000:])
    report = clickleaf.join(*sources, "10m", tmp_path / "joined.parquet")
    status = Stream(broker_setting[0], tmp_path / "joined.parquet", None, tmp_path / "state").run(until_end=True)
    assert (status["impressions"], status["positives"]) == (report.impressions, report.positives)
    assert np.isclose(status["click_coverage"], report.click_coverage)
