"""Write docs/paper.md: He et al.'s results beside ours on Criteo, flights and the simulator."""

import time
from collections.abc import Callable
from typing import Any

from default_model import train_peer
from harness import HERE, main, ratio, scratch
from logs import PUBLIC

import clickleaf

Rows = list[dict[str, Any]]


def change(**wanted: Any) -> Callable[[Rows], str]:
    def spell(rows: Rows) -> str:
        row = next((row for row in rows if wanted.items() <= row.items()), None)
        if row is None:
            return "-"
        return f"{row['change_%']:+.1f}%" + ("" if row["verdict"] in ("better", "worse") else " (unclear)")

    return spell


def best(key: str, **wanted: Any) -> Callable[[Rows], str]:
    return lambda rows: str(min((row for row in rows if wanted.items() <= row.items()), key=lambda row: row["ne"])[key])


# The study, the result, the paper's figure, and ours.
RESULTS: list[tuple[str, str, str, Callable[[Rows], str]]] = [
    ("hybrid", "The hybrid against trees", "-3.4%", change(recipe="paper")),
    ("hybrid", "Logistic regression against trees", "-0.6%", change(recipe="online")),
    ("hybrid", "`auto` against trees", "-", change(recipe="auto")),
    ("freshness", "Weekly against daily retraining", "about +1%", change(model="retrained weekly")),
    ("freshness", "Online learning against daily retraining", "-", change(model="learning online")),
    ("schedules", "The best schedule", "per-coordinate", best("schedule")),
    ("schedules", "Per-weight against per-coordinate", "about +5%", change(schedule="per-weight")),
    ("learners", "BOPR against logistic regression", "-0.2%", change(learner="bopr")),
    ("trees", "The best count of trees", "500 give nearly all", best("trees")),
    (
        "importance",
        "The top 10 columns' share",
        "about half",
        lambda rows: f"{rows[:10][-1]['cumulative']:.0%} (of {len(rows)})",
    ),
    ("feature-groups", "Historical features against all", "+0.7%", change(features="historical")),
    ("feature-groups", "Contextual features against all", "+4.5%", change(features="contextual")),
    ("sampling", "A tenth of the rows against all", "about +1%", change(kept="rows", rate=0.1)),
    ("sampling", "The best rate of negatives", "0.025", best("rate", kept="negatives")),
]
MARKER = "<!-- The table below is written by benchmarks/paper.py. -->\n"


def page() -> None:
    logs = {
        "Criteo": (PUBLIC["criteo"].path("train"), PUBLIC["criteo"].options),
        "Flights": (PUBLIC["flights"].path("train"), PUBLIC["flights"].options),
        "Simulator": (clickleaf.simulate(250_000), {"label": "click", "time": "time", "position": "position"}),
    }
    found = {}
    for name, (data, options) in logs.items():
        found[name] = {f.name: f.rows for f in clickleaf.report(data, scratch() / f"{name}.html", **options)[0]}
    lines = [["Result", "The paper", *logs], ["---"] * (2 + len(logs))]
    lines += [
        [what, theirs, *(ours(f[study]) if f[study] else "-" for f in found.values())]
        for study, what, theirs, ours in RESULTS
    ]
    path = HERE.parent / "docs" / "paper.md"
    path.write_text(
        path.read_text().partition(MARKER)[0] + MARKER + "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    )


def speed() -> None:
    start = time.perf_counter()
    clickleaf.report(PUBLIC["criteo"].path("train"), scratch() / "Criteo.html", **PUBLIC["criteo"].options)
    ours = time.perf_counter() - start
    ratio("The whole report on Criteo: one CatBoost fit", train_peer("CatBoost", "criteo").seconds, ours, "> 1")


if __name__ == "__main__":
    main(page, speed)
