import copy

import networkx
import numpy as np
import pandas as pd
import pytest
from conftest import make_log, state_of, timed
from hypothesis import given
from hypothesis import strategies as st
from test_reading import read

import clickleaf
from clickleaf import InputError, metrics
from clickleaf.features.folds import Folds
from clickleaf.features.history import History
from clickleaf.features.table import RateTable
from clickleaf.model import featuring
from clickleaf.model.description import describe


def flipped(batch, row):
    other = copy.deepcopy(batch)
    other.clicks[row] = 1 - other.clicks[row]
    return other


@pytest.fixture(scope="module")
def small():
    frame = make_log(300).assign(tags=[["a", f"t{n % 7}"] for n in range(300)])
    minutes = np.sort(np.random.default_rng(0).integers(0, 600, 300))
    return read(
        frame.assign(time=1_700_000_000 + 60 * minutes), time="time", label_delay="30m", crosses=[["ad", "site"]]
    )


@given(st.integers(0, 299))
def test_a_rows_label_changes_none_of_its_own_codes(small, row):
    schema, batch = small
    folds, frames = Folds(300, False, 0), []
    for rows in (batch, flipped(batch, row)):
        treatments = featuring.start_treatments(schema, rows, folds, 300)
        featuring.count(treatments, [rows], folds)
        frames.append(treatments.frame(rows, folds.of(rows)))
    assert np.array_equal(frames[0][:, row], frames[1][:, row], equal_nan=True)
    assert not np.array_equal(*frames, equal_nan=True)


@given(st.integers(0, 250), st.integers(1, 299))
def test_a_label_reaches_history_exactly_when_its_delay_has_passed(small, row, cut):
    schema, batch = small

    def readings(rows, *cuts):
        history = History.empty(schema, [(0,), (0, 1)], 0.25)
        return np.hstack([history.meet(rows.take(slice(*span))) for span in zip((0, *cuts), (*cuts, 300), strict=True)])

    changed = (readings(batch) != readings(flipped(batch, row), cut)).any(axis=0)
    assert np.array_equal(changed, batch.time >= batch.time[row] + 1800)


def test_history_is_a_decayed_count(small):
    schema, batch = small
    history = History.empty(schema, [(0,)], 0.25)
    readings = dict(zip((v.name for v in history.variables(schema)), history.meet(batch)[1:, -1], strict=True))
    age = batch.time[-1] - batch.time - 1800
    same_ad = (batch.keys[0] == batch.keys[0, -1]) & (age >= 0)
    assert np.expm1(readings["ad_count_2h"]) == pytest.approx(np.sum(0.5 ** (age[same_ad] / 7200)), rel=1e-5)


def test_a_full_table_keeps_its_frequent_keys():
    random, table = np.random.default_rng(0), RateTable.empty(1, 16 * 1000)
    frequent = random.integers(1, 2**63, 20).astype(np.uint64)
    keys = np.where(
        np.arange(50_000) % 2, random.choice(frequent, 50_000), random.integers(1, 2**63, 50_000).astype(np.uint64)
    )
    table.add(keys, np.zeros(50_000, np.uint8), np.zeros(50_000), np.ones(50_000))
    odds, trials = np.empty((2, 20), np.float32)
    table.read(frequent, np.ones(20, np.uint8), np.full(2, 0.5), 1.0, odds, trials)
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


def stormy(rows, seed, start):
    """Each site's click rate jumps every few hours."""
    random = np.random.default_rng(seed)
    site = random.integers(0, 3, rows)
    p = metrics.sigmoid(random.normal(-1, 1, (3, rows // 600 + 1))[site, np.arange(rows) // 600])
    return timed(pd.DataFrame({"site_id": site, "click": random.random(rows) < p}), start, "20s")


@pytest.fixture(scope="module")
def weather():
    past = stormy(40_000, 0, "2026-01-05")
    future = stormy(15_000, 1, past["time"].iloc[-1] + pd.Timedelta("20s"))
    return past, future, clickleaf.train(past, "click", time="time", label_delay="10m")


def test_a_fresh_model_gains_from_replay_and_falls_back_when_frozen(weather, tmp_path):
    past, future, model = weather
    before = state_of(model, tmp_path)
    replayed, frozen = clickleaf.evaluate(model, future, replay=True), clickleaf.evaluate(model, future)
    steady = clickleaf.evaluate(clickleaf.train(past, "click", time="time"), future)
    assert replayed.log_loss < 0.93 * steady.log_loss
    assert replayed.calibration == pytest.approx(1, abs=0.04)
    assert frozen.log_loss < 1.02 * steady.log_loss
    assert state_of(model, tmp_path) == before


def test_replay_does_not_depend_on_the_files_order(weather):
    _, future, model = weather
    shuffled = future.sample(frac=1, random_state=0)
    assert clickleaf.evaluate(model, shuffled, replay=True) == clickleaf.evaluate(model, future, replay=True)


def test_update_advances_history_in_any_pieces(weather, tmp_path):
    _, future, model = weather
    surge, next_rows = future[:1000].assign(click=np.arange(1000) % 10 > 0), future[1000:1010]
    updated = copy.deepcopy(model).update(surge)
    assert updated.predict(next_rows).mean() > model.predict(next_rows).mean() + 0.15
    assert state_of(copy.deepcopy(model).update(surge[:333]).update(surge[333:]), tmp_path) == state_of(
        updated, tmp_path
    )


def test_variables_are_marked_historical_or_contextual(log):
    variables = describe(clickleaf.train(log, "click", recipe="trees", historical="visits", contextual="site"))[
        "variables"
    ]
    groups = {variable["name"]: variable["group"] for variable in variables}
    assert [groups[name] for name in ("ad_impact", "visits")] == ["historical"] * 2
    assert [groups[name] for name in ("price", "site_impact")] == ["contextual"] * 2


EDGES = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.floats(0.1, 5)), min_size=1, max_size=40)


@given(EDGES, st.booleans(), st.sampled_from([0.5, 0.85, 0.95]))
def test_pagerank_is_networkxs(edges, personalised, damping):
    graph = networkx.MultiDiGraph()
    graph.add_weighted_edges_from(edges)
    restart = {edges[0][0]: 1.0, edges[-1][1]: 2.0} if personalised else None
    expected = networkx.pagerank(graph, damping, restart, max_iter=10_000, tol=1e-14)
    assert clickleaf.pagerank(edges, damping, restart).to_dict() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "text",
    [
        "# A graph\n# From\tTo\na\tb\nb\tc\nc\tc\nd\ta\n",
        "Links\n\nTo;Note;From;Weight;\nb;x;a;0,5;\nc;x;b;0,5;\nc;x;c;0,5;\na;x;d;0,5;\n",
        "source,target\na,b\n#a,c\nb,c\nc,c\nd,a\n",
        "a\tb\t\nb\tc\t\nc\tc\t\nd\ta\t\n",
        "dst src\nb a\nc b\nc c\na d\n",
        "# A graph\ra b\rb c\rc c\rd a\r",
        "source,target\r\na,b\r\nb,c\r\n\r\nc,c\r\nd,a",
        "a  b\n b c\nc c \nd a\n",
    ],
)
def test_pagerank_of_files(text, tmp_path):
    (tmp_path / "edges.txt").write_bytes(text.encode())
    expected = networkx.pagerank(networkx.DiGraph(["ab", "bc", "cc", "da"]), tol=1e-14, max_iter=1000)
    assert clickleaf.pagerank(tmp_path / "edges.txt").to_dict() == pytest.approx(expected, abs=1e-9)


def test_pagerank_says_what_went_wrong(caplog):
    edges = [(1, 2), (2, 3), (3, 1), (4, 1)]
    assert not clickleaf.pagerank(edges, max_iterations=2).converged
    assert "not converged" in caplog.text
    with pytest.raises(InputError, match="restart node 9"):
        clickleaf.pagerank(edges, restart=[9])
    with pytest.raises(InputError, match="not a weight"):
        clickleaf.pagerank([(1, 2, -1)])


def test_pagerank_as_a_feature_reaches_nodes_that_the_log_never_had(tmp_path):
    random = np.random.default_rng(0)
    edges = np.stack([random.integers(0, 6000, 60_000), 2 * random.integers(0, 3000, 60_000)], axis=1)
    np.savetxt(tmp_path / "edges.txt", edges, "%d")
    node = np.arange(6000)
    frame = pd.DataFrame({"page_id": node, "click": random.random(6000) < np.where(node % 2, 0.1, 0.5)})
    model = clickleaf.train(
        frame[:4000], "click", pagerank=[{"edges": str(tmp_path / "edges.txt"), "column": "page_id"}]
    )
    (tmp_path / "edges.txt").unlink()
    assert clickleaf.evaluate(model, frame[4000:]).ne < 0.88
