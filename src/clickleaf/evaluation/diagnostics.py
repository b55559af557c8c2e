"""Where a model's predictions go wrong: by size, by segment and over time."""

from itertools import pairwise

import numpy as np

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.data.parsing.times import spell
from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.plot import Plot
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, Array

_BINS, _PERIODS, _WORST = 10, 24, 15


def segment_columns(model: ClickModel, batch: Batch) -> dict[str, Array]:
    """For each category with major values, which of them a row has, counting from 1."""
    columns = {"(time)": batch.time}
    for column, keys in zip(model.schema.key_columns, batch.keys, strict=True):
        if column.levels:
            levels = column.level_keys[:, None] == keys
            columns[f"(level) {column.name}"] = ((levels.argmax(axis=0) + 1) * levels.any(axis=0)).astype(np.uint8)
    return columns


def diagnose(model: ClickModel, p: F64, clicks: F64, trials: F64, columns: dict[str, Array]) -> list[Finding]:
    by_size = [rows for rows in np.array_split(np.argsort(-p, kind="stable"), _BINS) if trials[rows].sum()]
    reached, caught = (
        np.cumsum([counts[rows].sum() for rows in by_size]) / max(counts.sum(), 1e-300) for counts in (trials, clicks)
    )
    bins = [
        {
            "predicted": float(np.average(p[rows], weights=trials[rows])),
            "observed": float(clicks[rows].sum() / trials[rows].sum()),
            "top_share_of_rows": float(share),
            "lift": float(found / share),
        }
        for rows, share, found in zip(by_size, reached, caught, strict=True)
    ]
    plots = [Plot("predicted", "observed", "linear", diagonal=True), Plot("top_share_of_rows", "lift", "linear")]
    question = "Are the probabilities right, and how well do they rank?"
    reliability = Finding(
        "reliability", question, bins, "Rows are in tenths by p. On the dashed line, p is exactly right.", plots
    )
    return [
        reliability,
        _segments(model, p * trials, clicks, columns),
        _over_time(model, p, clicks, trials, columns["(time)"]),
    ]


def _segments(model: ClickModel, expected: F64, clicks: F64, columns: dict[str, Array]) -> Finding:
    rows = []
    for column in (column for column in model.schema.key_columns if column.levels):
        sums = (
            np.bincount(columns[f"(level) {column.name}"], w, len(column.levels) + 1)[1:].tolist()
            for w in (expected, clicks)
        )
        rows += [
            {
                "segment": f"{column.name} = {level or 'missing'}",
                "expected": round(due),
                "clicks": round(seen),
                "calibration": due / seen if seen else None,
                "z": (due - seen) / due**0.5,
            }
            for level, due, seen in zip(column.levels, *sums, strict=True)
            if due
        ]
    rows.sort(key=lambda row: -abs(row["z"]))
    note = f"The worst of {len(rows)} segments come first. With so many, a z under 3 in size is to be expected."
    return Finding("segments", "Where is calibration worst?", rows[:_WORST], note, [Plot("segment", "calibration")])


def _over_time(model: ClickModel, p: F64, clicks: F64, trials: F64, time: F64) -> Finding:
    timed, order = not np.isnan(time).any(), np.argsort(time, kind="stable")
    rows = []
    for start, stop in pairwise(
        np.unique(np.linspace(0, len(p), min(_PERIODS, len(p) // 500 + 1) + 1).astype(int)).tolist()
    ):
        part = order[start:stop]
        scores = metrics.score(p[part], clicks[part], trials[part], model.background)
        begins = spell(time[part[0]], model.config.timezone).replace(" ", "T") if timed else start
        rows.append({"from": begins, "ne": scores.ne, "calibration": scores.calibration})
    plots = [Plot("from", figure, "time" if timed else "linear") for figure in ("ne", "calibration")]
    return Finding(
        "over-time",
        "How does it hold up over time?",
        rows,
        "NE also rises and falls with the click rate itself.",
        plots,
    )
