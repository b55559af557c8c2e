"""PageRank, beside NetworkX and as a feature."""

import networkx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError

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
