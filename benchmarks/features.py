"""Treatments beside the vtreat package, and PageRank beside NetworkX and igraph."""

import time
import warnings

import numpy as np
from harness import data_folder, fastest, main, ratio, report
from logs import PUBLIC

import clickleaf


def treatments() -> None:
    import vtreat
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import log_loss

    from clickleaf.sklearn import Treatment

    warnings.simplefilter("ignore")
    as_numbers = vtreat.util.safe_to_numeric_array
    vtreat.util.safe_to_numeric_array = lambda x: as_numbers(x).copy()  # it writes to what pandas 3 makes read-only
    for name in ("amazon", "criteo"):
        (x, y, categories), (test_x, test_y, _) = (PUBLIC[name].for_peers(part) for part in ("train", "test"))
        x, test_x = (frame.astype(dict.fromkeys(categories, str)) for frame in (x, test_x))
        Treatment().fit_transform(x[:1000], y[:1000])
        seconds, losses = [], []
        for plan in (vtreat.BinomialOutcomeTreatment(outcome_target=1), Treatment()):
            start = time.perf_counter()
            cross_frame, treated = plan.fit_transform(x, y), plan.transform(test_x)
            seconds.append(time.perf_counter() - start)
            forest = HistGradientBoostingClassifier(learning_rate=0.05, max_iter=500, random_state=0)
            p = forest.fit(np.asarray(cross_frame, float), y).predict_proba(np.asarray(treated, float))
            losses.append(log_loss(test_y, p))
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
