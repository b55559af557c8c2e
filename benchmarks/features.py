"""Treatments beside the vtreat package, and PageRank beside NetworkX and igraph."""

import numpy as np
from harness import HERE, OLDER_PYTHON, data_folder, fastest, main, ratio, report, run
from peers.treating import seconds_and_loss

import clickleaf
from clickleaf.sklearn import Treatment


def treatments() -> None:
    for name in ("amazon", "criteo"):
        theirs = map(float, run(OLDER_PYTHON, HERE / "peers" / "treating.py", name).output.split())
        seconds, losses = zip(theirs, seconds_and_loss(Treatment, name), strict=True)
        ratio(f"{name}, fitting and applying treatments: vtreat", *seconds, ">= 20")
        detail = "{1:.4f} against {0:.4f}".format(*losses)
        report(f"{name}, log loss of trees on them, over vtreat's", losses[1] / losses[0], "<= 1", detail)


def pagerank() -> None:
    import igraph
    import networkx

    votes = data_folder() / "wiki_vote" / "wiki-Vote.txt"
    theirs = networkx.pagerank(networkx.read_edgelist(votes, create_using=networkx.DiGraph), tol=1e-15, max_iter=1000)
    ours = clickleaf.pagerank(votes).to_dict()
    report("wiki-Vote: largest difference from NetworkX", max(abs(ours[n] - theirs[n]) for n in theirs), "<= 1e-9")

    random = np.random.default_rng(0)
    edges = random.permutation(10**6)[(10**6 * random.random((10**7, 2)) ** [1.5, 3]).astype(int)]
    graph = igraph.Graph(10**6, edges, directed=True)
    theirs, ours = fastest(graph.pagerank, 0), fastest(lambda: clickleaf.pagerank(edges), 3)
    ratio("10M edges, from an array: igraph, on a graph already built", theirs, ours, ">= 2")


if __name__ == "__main__":
    main(treatments, pagerank)
