"""A treatment's time and worth on a public log. As a program, `treating.py LOG` prints vtreat's."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

sys.path.insert(0, str(Path(__file__).parents[1]))
from logs import PUBLIC


def seconds_and_loss(make_plan: Any, log: str) -> tuple[float, float]:
    """To fit and apply it; and of trees on its variables."""
    (x, y, categories), (test_x, test_y, _) = (PUBLIC[log].for_peers(part) for part in ("train", "test"))
    x, test_x = (frame.astype(dict.fromkeys(categories, str)) for frame in (x, test_x))
    make_plan().fit_transform(x[:1000], y[:1000])
    plan, start = make_plan(), time.perf_counter()
    cross_frame, treated = plan.fit_transform(x, y), plan.transform(test_x)
    seconds = time.perf_counter() - start
    forest = HistGradientBoostingClassifier(learning_rate=0.05, max_iter=500, random_state=0)
    p = forest.fit(np.asarray(cross_frame, float), y).predict_proba(np.asarray(treated, float))
    return seconds, log_loss(test_y, p)


if __name__ == "__main__":
    import vtreat

    print(*seconds_and_loss(lambda: vtreat.BinomialOutcomeTreatment(outcome_target=1), sys.argv[1]))
