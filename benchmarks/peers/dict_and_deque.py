"""The usual hand-made loop: a dict and a deque join events, and Vowpal Wabbit predicts and learns."""

import sys
from collections import deque

import pandas as pd
import vowpalwabbit

WINDOW = 600
impressions, clicks = (pd.read_parquet(path) for path in sys.argv[1:])
shown_at, clicked_at = (
    events.pop("time").astype("datetime64[ms, UTC]").astype("int64") / 1000 for events in (impressions, clicks)
)
ids = impressions.pop("request_id").tolist()
lines = "|a"
for number, (_, values) in enumerate(impressions.drop(columns="true_p").items()):
    lines += f" {number}_" + (values.round() if values.dtype == float else values).astype(str)

learner = vowpalwabbit.Workspace("--quiet --loss_function logistic -b 22")
waiting, order, arriving = {}, deque(), deque(zip(clicked_at.tolist(), clicks["request_id"].tolist(), strict=True))
for time, key, line in zip(shown_at.tolist(), ids, lines.tolist(), strict=True):
    while arriving and arriving[0][0] < time:
        if entry := waiting.get(arriving.popleft()[1]):
            entry[0] = "1 "
    while order and order[0][0] + WINDOW < time:
        label, features = waiting.pop(order.popleft()[1])
        learner.learn(label + features)
    if key not in waiting:
        learner.predict(line)
        waiting[key] = ["-1 ", line]
        order.append((time, key))
