"""Which features: how few are enough, and what history adds to context."""

from itertools import accumulate
from typing import Any

import numpy as np

from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.plot import Plot
from clickleaf.evaluation.studies.context import CannotRunError, StudyContext, simplest_as_good
from clickleaf.model.importance import is_historical, split_importance

_TOP_COUNTS = (1, 2, 3, 5, 10, 20, 50, 100, 200)


def importance(context: StudyContext) -> Finding:
    ranked = split_importance(context.features.model, context.variables, context.forest)
    ranked = [entry for entry in ranked if entry.column != context.config.time]
    full, rows = context.tree_logits(context.forest), []
    for count, (entry, total) in enumerate(zip(ranked, accumulate(entry.share for entry in ranked), strict=True), 1):
        row: dict[str, Any] = {"top": count, "column": entry.column, "importance": entry.share, "cumulative": total}
        kept = np.flatnonzero([set(v.sources) <= {entry.column for entry in ranked[:count]} for v in context.variables])
        if count == len(ranked) or (count in _TOP_COUNTS and len(kept)):
            row |= context.compare(full if count == len(ranked) else context.regrown(kept), full)
        rows.append(row)
    enough = simplest_as_good([row for row in rows if "ne" in row])["top"]
    pruned = enough < len(ranked)
    conclusion = (
        f"The top {enough} columns do as well as all. Use --top-features {enough}."
        if pruned
        else "No fewer are shown to do as well, so keep every column."
    )
    plots = [Plot("top", "cumulative", "linear"), Plot("top", "ne", "log")]
    return Finding(
        "importance", "Which columns matter?", rows, conclusion, plots, {"top_features": enough} if pruned else {}
    )


def feature_groups(context: StudyContext) -> Finding:
    historical = np.array([is_historical(context.features.model, variable) for variable in context.variables])
    if historical.all() or not historical.any():
        raise CannotRunError("It needs both historical and contextual features, and this log gives only one kind.")
    logits = {
        "all": context.tree_logits(context.forest),
        "historical": context.regrown(historical),
        "contextual": context.regrown(~historical),
    }
    matrix, third = context.datasets[2].matrix, np.arange(len(context.test)) * 3 // len(context.test)
    assert matrix is not None
    unseen = (matrix[[v.treatment == "prevalence" and len(v.sources) == 1 for v in context.variables]] == 0).sum(axis=0)
    subsets = {"all rows": third >= 0, "first third": third == 0, "last third": third == 2}
    subsets["cold start"] = unseen > np.quantile(unseen, 0.8)
    rows = []
    for subset, chosen in ((subset, chosen) for subset, chosen in subsets.items() if chosen.sum() >= 100):
        reference, batch = logits["all"][chosen], context.test.take(chosen)
        for group, values in logits.items():
            rows.append(
                {"rows": subset, "features": group}
                | context.compare(reference if group == "all" else values[chosen], reference, batch)
            )
    stronger = min(rows[1:3], key=lambda row: row["ne"])["features"]
    versus = context.compare(logits["historical"], logits["contextual"])["verdict"]
    lead = (
        "There is no clear difference between the groups"
        if versus.startswith("no")
        else f"The {stronger} features are the stronger group"
    )
    alone = [row["features"] for row in rows[1:3] if row["verdict"] != "worse"]
    advice = (
        f"The {alone[0]} ones alone are not clearly worse than both." if alone else "Each alone is worse: keep both."
    )
    conclusion = f"{lead}. {advice} Cold-start rows are those with the most values that training never saw."
    return Finding(
        "feature-groups",
        "Does history or context matter more?",
        rows,
        conclusion,
        [Plot("rows", "change_%", series="features")],
    )
