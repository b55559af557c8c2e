"""Which model: the hybrid, its learning rates, its learner and its number of trees."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from clickleaf.config import Schedule
from clickleaf.evaluation.findings import Finding, Plot
from clickleaf.evaluation.studies.lab import Lab, clear_winner, simplest_as_good
from clickleaf.learners import AnyLearner
from clickleaf.model import file
from clickleaf.model.head import Head
from clickleaf.trees.forest import Forest

_TREE_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)


def _microseconds(action: Callable[[], object], rows: int) -> float:
    action()
    start = time.perf_counter()
    action()
    return round(1e6 * (time.perf_counter() - start) / rows, 3)


def _leaves_alone(lab: Lab) -> Head:
    return Head(0.0, lab.forest, 0.0)


def hybrid(lab: Lab) -> Finding:
    trees, auto = lab.tree_logits(lab.forest), lab.fit(lab.train, label_delay=lab.config.label_delay)
    models = {
        "trees": trees,
        "online": lab.logits(lab.learned(Head(lab.featured.bias), 10, recipe="online")),
        "paper": lab.logits(lab.learned(_leaves_alone(lab), 1, recipe="paper")),
        "auto": auto.score(auto.meet(lab.test)),
    }
    rows = [{"recipe": name} | lab.compare(logits, trees) for name, logits in models.items()]
    best = clear_winner([{"recipe": name} | lab.compare(logits, models["auto"]) for name, logits in models.items()])[
        "recipe"
    ]
    conclusion = f"Online is logistic regression alone, and paper is that over the trees' leaves. Use --recipe {best}."
    return Finding(
        "hybrid",
        "Do trees and a linear model do better together?",
        rows,
        conclusion,
        [Plot("recipe", "change_%")],
        {"recipe": best},
    )


def schedules(lab: Lab) -> Finding:
    heads = {name: lab.learned(_leaves_alone(lab), 1, recipe="paper", schedule=name) for name in get_args(Schedule)}
    logits = {name: lab.logits(head) for name, head in heads.items()}
    rows = [
        {"schedule": name, "rate": head.last and float(head.last.learner.rates[0])}
        | lab.compare(logits[name], logits["per-coordinate"])
        for name, head in heads.items()
    ]
    best = clear_winner(rows)["schedule"]
    conclusion = f"Each is tuned, and makes one pass over the trees' leaves. Use --schedule {best}."
    recommended = {} if best == "per-coordinate" else {"schedule": best}
    return Finding(
        "schedules",
        "Which learning-rate schedule is best?",
        rows,
        conclusion,
        [Plot("schedule", "change_%")],
        recommended,
    )


def learners(lab: Lab) -> Finding:
    rows, reference, batch = [], None, lab.parts[2].batch
    for kind in get_args(AnyLearner):
        name = kind.__struct_config__.tag
        head = lab.learned(Head(lab.featured.bias), min(kind.most_passes, 5), recipe="online", learner=name)
        assert head.last
        learner, logits, examples = head.last.learner, lab.logits(head), head.examples(batch, None)
        reference = logits if reference is None else reference
        with tempfile.TemporaryDirectory() as folder:
            file.write(Path(folder, "learner"), learner.snapshot())
            size = round(Path(folder, "learner").stat().st_size / 2**20, 2)
        speed = _microseconds(lambda learner=learner, examples=examples: learner.learn_pass(examples, 2), len(batch))  # type: ignore[misc]
        rows.append(
            {"learner": name} | lab.compare(logits, reference) | {"snapshot_mb": size, "µs_to_learn_a_row": speed}
        )
    best = clear_winner(rows)["learner"]
    conclusion = f"These are without trees. With --recipe online, use --learner {best}."
    return Finding("learners", "Which online learner is best?", rows, conclusion, [Plot("learner", "change_%")])


def trees(lab: Lab) -> Finding:
    forests = {n: Forest(lab.long_forest.trees.first(n)) for n in _TREE_COUNTS if n <= max(len(lab.long_forest), 1)}
    logits = {count: lab.tree_logits(forest) for count, forest in forests.items()}
    best = min(logits.values(), key=lambda candidate: lab.compare(candidate, candidate)["ne"])
    frame = lab.parts[2].frame
    rows = [
        {"trees": count}
        | lab.compare(logits[count], best)
        | {"µs_a_row": _microseconds(lambda forest=forest: forest.route(frame, 0), len(lab.test))}  # type: ignore[misc]
        for count, forest in forests.items()
    ]
    enough = simplest_as_good(rows)["trees"]
    conclusion = (
        f"About {enough:,} trees of 12 leaves are enough. Leave --trees unset, and training finds the count by itself."
    )
    return Finding(
        "trees",
        "How many trees are worth their time?",
        rows,
        conclusion,
        [Plot("trees", "ne", "log"), Plot("trees", "µs_a_row", "log")],
    )
