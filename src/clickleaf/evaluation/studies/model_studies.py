"""Which model: the hybrid, its learning rates, its learner and its number of trees."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from clickleaf.config.training import Schedule
from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.plot import Plot
from clickleaf.evaluation.studies.context import StudyContext, clear_winner, simplest_as_good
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


def _leaves_alone(context: StudyContext) -> Head:
    return Head(0.0, context.forest, 0.0)


def hybrid(context: StudyContext) -> Finding:
    trees, auto = (
        context.tree_logits(context.forest),
        context.fit(context.train, label_delay=context.config.label_delay),
    )
    models = {
        "trees": trees,
        "online": context.logits(context.learned(Head(context.features.bias), 10, recipe="online")),
        "paper": context.logits(context.learned(_leaves_alone(context), 1, recipe="paper")),
        "auto": auto.score(auto.read_and_count(context.test)),
    }
    rows = [{"recipe": name} | context.compare(logits, trees) for name, logits in models.items()]
    against_default = [{"recipe": name} | context.compare(logits, models["auto"]) for name, logits in models.items()]
    best, why = clear_winner(against_default, "recipe")
    conclusion = f"Online is logistic regression alone, and paper is that over the leaves. {why} Use --recipe {best}."
    return Finding(
        "hybrid",
        "Do trees and a linear model do better together?",
        rows,
        conclusion,
        [Plot("recipe", "change_%")],
        {"recipe": best},
    )


def schedules(context: StudyContext) -> Finding:
    heads = {
        name: context.learned(_leaves_alone(context), 1, recipe="paper", schedule=name) for name in get_args(Schedule)
    }
    logits = {name: context.logits(head) for name, head in heads.items()}
    rows = [
        {"schedule": name, "rate": head.last and float(head.last.learner.rates[0])}
        | context.compare(logits[name], logits["per-coordinate"])
        for name, head in heads.items()
    ]
    best, why = clear_winner(rows, "schedule")
    conclusion = f"Each is tuned, and makes one pass over the trees' leaves. {why} Use --schedule {best}."
    recommended = {} if best == "per-coordinate" else {"schedule": best}
    return Finding(
        "schedules",
        "Which learning-rate schedule is best?",
        rows,
        conclusion,
        [Plot("schedule", "change_%")],
        recommended,
    )


def learners(context: StudyContext) -> Finding:
    rows, reference, batch = [], None, context.datasets[2].batch
    for kind in get_args(AnyLearner):
        name = kind.__struct_config__.tag
        head = context.learned(Head(context.features.bias), min(kind.most_passes, 5), recipe="online", learner=name)
        assert head.last
        learner, logits, examples = head.last.learner, context.logits(head), head.examples(batch, None)
        reference = logits if reference is None else reference
        with tempfile.TemporaryDirectory() as folder:
            file.write(Path(folder, "learner"), learner.snapshot())
            size = round(Path(folder, "learner").stat().st_size / 2**20, 2)
        speed = _microseconds(lambda learner=learner, examples=examples: learner.learn_pass(examples, 2), len(batch))  # type: ignore[misc]
        rows.append(
            {"learner": name} | context.compare(logits, reference) | {"snapshot_mb": size, "µs_to_learn_a_row": speed}
        )
    best, why = clear_winner(rows, "learner")
    conclusion = f"These are without trees. {why} With --recipe online, use --learner {best}."
    return Finding("learners", "Which online learner is best?", rows, conclusion, [Plot("learner", "change_%")])


def trees(context: StudyContext) -> Finding:
    forests = {
        n: Forest(context.long_forest.trees.first(n)) for n in _TREE_COUNTS if n <= max(len(context.long_forest), 1)
    }
    logits = {count: context.tree_logits(forest) for count, forest in forests.items()}
    best = min(logits.values(), key=lambda candidate: context.compare(candidate, candidate)["ne"])
    matrix = context.datasets[2].matrix
    rows = [
        {"trees": count}
        | context.compare(logits[count], best)
        | {"µs_a_row": _microseconds(lambda forest=forest: forest.route(matrix, 0), len(context.test))}  # type: ignore[misc]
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
