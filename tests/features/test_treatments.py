"""Codes, crosses and the table under them."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from reading import flipped

import clickleaf
from clickleaf import metrics
from clickleaf.features.folds import Folds
from clickleaf.features.table import RateTable
from clickleaf.model.description import describe
from clickleaf.training.treatments import count, start_treatments


@given(st.integers(0, 299))
def test_a_rows_label_changes_none_of_its_own_codes(small, row):
    schema, batch = small
    folds, frames = Folds(300, False, 0), []
    for rows in (batch, flipped(batch, row)):
        treatments = start_treatments(schema, rows, folds, 300)
        count(treatments, [rows], folds)
        frames.append(treatments.matrix(rows, folds.of(rows)))
    assert np.array_equal(frames[0][:, row], frames[1][:, row], equal_nan=True)
    assert not np.array_equal(*frames, equal_nan=True)


def test_a_full_table_keeps_its_frequent_keys():
    random, table = np.random.default_rng(0), RateTable.empty(1, 16 * 1000)
    frequent = random.integers(1, 2**63, 20).astype(np.uint64)
    keys = np.where(
        np.arange(50_000) % 2, random.choice(frequent, 50_000), random.integers(1, 2**63, 50_000).astype(np.uint64)
    )
    table.add(keys, np.zeros(50_000, np.uint8), np.zeros(50_000), np.ones(50_000))
    odds, trials = np.empty((2, 20), np.float32)
    table.read(frequent, np.ones(20, np.uint8), np.full(2, 0.5), 1.0, np.full(1, np.inf), odds, trials)
    assert table.slots.nbytes <= 16 * 1000 < table.evicted
    assert trials.sum() == 25_000


def test_crosses_of_three_are_found():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 12, (30_000, 6)), columns=[f"{letter}_id" for letter in "abcdef"])
    pair, triple = random.normal(size=(12, 12)), random.normal(size=(12, 12, 12))
    p = metrics.sigmoid(0.5 * pair[frame["a_id"], frame["b_id"]] + triple[frame["a_id"], frame["b_id"], frame["e_id"]])
    frame["click"] = random.random(30_000) < p
    crossed, plain = (clickleaf.train(frame, "click", recipe="trees", auto_crosses=n) for n in (None, 0))
    assert ["a_id", "b_id", "e_id"] in describe(crossed)["crosses"]
    assert crossed.held_out.ne < plain.held_out.ne - 0.02


def test_variables_are_marked_historical_or_contextual(log):
    variables = describe(clickleaf.train(log, "click", recipe="trees", historical="visits", contextual="site"))[
        "variables"
    ]
    groups = {variable["name"]: variable["group"] for variable in variables}
    assert [groups[name] for name in ("ad_impact", "visits")] == ["historical"] * 2
    assert [groups[name] for name in ("price", "site_impact")] == ["contextual"] * 2
