"""Quix Streams' interval join, fed in this process: quix_join.py IMPRESSIONS CLICKS ROWS prints events a second.

It is spared Kafka, deserialising and a changelog, all of which would slow it.
"""

import sys
import tempfile
import time

import confluent_kafka
import pyarrow as pa
import pyarrow.parquet as pq
from quixstreams import Application
from quixstreams.context import set_message_context
from quixstreams.models import MessageContext, Topic, TopicConfig

events = []
for name, path in zip(("shown", "clicked"), sys.argv[1:3], strict=True):
    table = pq.read_table(path)[: int(sys.argv[3])]
    times = table["time"].cast(pa.timestamp("ms", "UTC"), safe=False).cast("int64").to_pylist()
    events += [(at, name, row) for at, row in zip(times, table.drop_columns("time").to_pylist(), strict=True)]
events = sorted(events, key=lambda event: event[0])[: int(sys.argv[3])]

cluster = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
broker = next(iter(cluster.list_topics(timeout=10).brokers.values()))
with tempfile.TemporaryDirectory() as state:
    app = Application(f"{broker.host}:{broker.port}", state_dir=state, use_changelog_topics=False, loglevel=None)
    topics = [Topic(name) for name in ("shown", "clicked")]
    for topic in topics:
        topic.broker_config = TopicConfig(1, 1, {"retention.ms": "-1", "retention.bytes": "-1"})
    shown, clicked = map(app.dataframe, topics)
    shown.join_interval(clicked, how="left", on_merge="keep-left", forward_ms=600_000, grace_ms=600_000)
    joined = []
    feed = app._dataframe_registry.compose_all(sink=lambda value, *_: joined.append(value))
    for frame in (shown, clicked):
        app._state_manager.on_partition_assign(frame.stream_id, 0, {})
    context = app._processing_context
    context.init_checkpoint()
    start = time.perf_counter()
    for offset, (at, name, row) in enumerate(events):
        set_message_context(MessageContext(name, 0, offset, 0))
        feed[name](row, row["request_id"].encode(), at, None)
        if offset % 20_000 == 19_999:  # the stores' part of a checkpoint
            for transaction in context.checkpoint._store_transactions.values():
                transaction.prepare(processed_offsets={})
                transaction.flush()
            context.init_checkpoint()
    print(len(events) / (time.perf_counter() - start))
    assert len(joined) > len(events) / 2
    app._state_manager.close()
