"""What each column is taken for."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, timed
from reading import read, written

import clickleaf
from clickleaf import InputError
from clickleaf.data.log import Log


def test_a_column_that_begins_late_gets_its_own_kind():
    frame = make_log(200_000).assign(price=lambda rows: rows["price"].where(rows.index > 150_000))
    assert {column.name: column.kind for column in read(frame)[0].columns}["price"] == "number"


def test_column_kinds_need_no_flags(tmp_path):
    text = "click,zip,code,user_id,count,price,long\n" + "".join(
        f"{n % 2},00{n},{n + 10}e45678,{n},{n},{n}.5,{10**18 + n}\n" for n in range(9)
    )
    kinds = {column.name: column.kind for column in read(written(tmp_path, text))[0].columns}
    assert kinds == dict.fromkeys(("zip", "code", "user_id", "long"), "category") | {
        "count": "integer",
        "price": "number",
    }


def test_labels_weights_and_aggregates():
    frame = pd.DataFrame(
        {"click": ["Won", "lost", "won"], "n": [1, 0, 3], "shown": [2, 5, 3], "w": [1, 2, 0.5], "x": list("abc")}
    )
    assert read(frame, positive="won", weight="w")[1].clicks.tolist() == [1, 0, 0.5]
    counted = read(frame, label="n", out_of="shown", weight="w")[1]
    assert (counted.clicks.tolist(), counted.trials.tolist()) == ([1, 0, 1.5], [2, 10, 1.5])
    with pytest.raises(InputError, match="is more than the row's 'n'"):
        read(frame, label="shown", out_of="n")
    with pytest.raises(InputError, match="is not a weight"):
        read(frame.assign(w=-1), positive="won", weight="w")
    with pytest.raises(InputError, match="'drew' is neither"):
        read(pd.concat([frame, frame, frame[:1].assign(click="drew")]), positive="won")


def test_sets_and_words_carry_signal():
    random = np.random.default_rng(0)
    tags = [list(random.choice(list("abcdefgh"), 3)) for _ in range(4000)]
    click = random.random(4000) < [0.6 if "a" in row else 0.1 for row in tags]
    listed = clickleaf.train({"click": click, "tags": tags}, "click")
    worded = clickleaf.train(
        {"click": click, "tags": [", ".join(row) for row in tags]}, "click", text="tags", learner="wide-deep"
    )
    np.testing.assert_allclose(listed.predict({"tags": [["b", "a", "c"], ["d", "b", "c"]]}), [0.6, 0.1], atol=0.1)
    np.testing.assert_allclose(worded.predict({"tags": ["B? A. c", "d b c"]}), [0.6, 0.1], atol=0.1)


def test_time_adds_a_local_hour_and_weekday_and_narrows_the_log():
    frame = timed(make_log(48), "2026-03-02T00:00Z", "1h")
    schema, batch = read(frame, time="time", timezone="Asia/Tokyo")
    assert [column.name for column in schema.columns[-2:]] == ["time.hour", "time.weekday"]
    assert batch.numbers[-2:, [0, 15]].tolist() == [[9, 0], [0, 1]]
    narrowed = Log(frame, schema.config, since="2026-03-02T10:00Z", until="2026-03-02T13:00Z")
    assert sum(map(len, narrowed.batches(schema))) == 3
