"""Which data: how fresh, how much of it, and how long to wait for its clicks."""

from typing import Any

import numpy as np

from clickleaf import metrics
from clickleaf.cluster.executor import Cluster
from clickleaf.config.durations import seconds
from clickleaf.data.batch import Batch
from clickleaf.data.parsing.times import to_local
from clickleaf.data.sampling import thinned
from clickleaf.data.source import Data
from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.plot import Plot
from clickleaf.evaluation.studies.context import CannotRunError, StudyContext, simplest_as_good
from clickleaf.join.files import survey
from clickleaf.model.replay import replay
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError
from clickleaf.training.dataset import Dataset

_DAYS, _ENOUGH_ROWS = 7, 40_000
_UNIFORM_RATES, _NEGATIVE_RATES = (0.001, 0.01, 0.1, 0.5), (0.001, 0.01, 0.025, 0.1, 0.5)
_ENOUGH_COVERAGE = 0.9


def freshness(context: StudyContext) -> Finding:
    if not context.config.time:
        raise CannotRunError("It needs a time column. Name one with --time.")
    day = to_local(context.rows.time, context.config.timezone) // 86_400
    found, sizes = np.unique(day, return_counts=True)
    whole = found[sizes > np.median(sizes) / 2]
    if len(whole) < _DAYS:
        raise CannotRunError(f"It needs {_DAYS} whole days, and the log has {len(whole)}.")
    days = [context.rows.take(day == number) for number in whole[-_DAYS:]]
    delay = context.config.label_delay or "10m"
    # A model of one small day is mostly luck, which would drown the effect of its age.
    span = int(min(np.ceil(_ENOUGH_ROWS / np.median(sizes)), whole[-_DAYS] - whole[0] + 1))
    periods = [context.rows.take((day > last - span) & (day <= last)) for last in whole[-_DAYS:-1]]
    try:
        models, live = list(map(context.fit, periods)), context.fit(periods[0], label_delay=delay)
    except InputError as error:
        raise CannotRunError(f"The days are too small to train on: {error}") from None
    stale = [models[0].score(models[0].read(rows)) for rows in days[1:]]
    daily = [model.score(model.read(rows)) for model, rows in zip(models, days[1:], strict=True)]
    rows: list[dict[str, Any]] = [
        {"model": f"{age} days old", "age": age} | context.compare(old if age > 1 else new, new, batch)
        for age, (old, new, batch) in enumerate(zip(stale, daily, days[1:], strict=True), 1)
    ]
    week, retrained = Batch.concatenate(days[1:]), np.concatenate(daily)
    online = np.concatenate([logits for _, logits in replay(live, days[1:], seconds(delay))])
    policies = {"retrained weekly": np.concatenate(stale), "retrained daily": retrained, "learning online": online}
    rows += [{"model": name} | context.compare(logits, retrained, week) for name, logits in policies.items()]
    weekly, _, learning = (row["verdict"] for row in rows[-3:])
    advice = (
        "Retrain daily." if weekly == "worse" else f"Retraining weekly costs at most {max(rows[-3]['high'], 0):.2f}%."
    )
    if learning == "better":
        advice = f"Keep the model fresh: train with --label-delay {delay}, and run clickleaf stream."
    length = "one day" if span == 1 else f"{span} days"
    conclusion = (
        f"Each model trains on {length}, and the reference is always the one trained the night before. {advice}"
    )
    recommended = {"label_delay": delay} if learning == "better" else {}
    return Finding(
        "freshness", "How fast does a model go stale?", rows, conclusion, [Plot("model", "change_%")], recommended
    )


def sampling(context: StudyContext) -> Finding:
    (batch, matrix), full = context.datasets[0], context.tree_logits(context.forest)
    assert matrix is not None
    tables: dict[str, list[dict[str, Any]]] = {"rows": [], "negatives": []}
    for kept, rates in (("rows", _UNIFORM_RATES), ("negatives", _NEGATIVE_RATES)):
        for rate in rates:
            rows_kept, negatives_kept = (rate, 1.0) if kept == "rows" else (1.0, rate)
            sample = thinned(batch, rows_kept, negatives_kept, context.config.seed)
            if sample.rarer_outcomes() >= 10:
                logits = context.regrown(train=Dataset(sample, matrix[:, np.searchsorted(batch.serial, sample.serial)]))
                raw = _calibration(logits - np.log(negatives_kept), context.test)
                tables[kept].append(
                    {"kept": kept, "rate": rate} | context.compare(logits, full) | {"uncorrected_calibration": raw}
                )
        tables[kept].append({"kept": kept, "rate": 1.0} | context.compare(full, full))
    rate = simplest_as_good(tables["negatives"])["rate"]
    advice = (
        f"--keep-negatives {rate:g} costs little or nothing."
        if rate < 1
        else "No smaller sample is shown to cost little, so keep every row."
    )
    conclusion = f"Trees grow on the sample, and click rates are counted before it is drawn. {advice}"
    rows, recommended = [*tables["rows"], *tables["negatives"]], {"keep_negatives": rate} if rate < 1 else {}
    return Finding(
        "sampling", "How much data can be left out?", rows, conclusion, [Plot("rate", "ne", "log", "kept")], recommended
    )


def _calibration(logits: F64, rows: Batch) -> float | None:
    clicks, trials = rows.true_counts()
    return float(metrics.sigmoid(logits) @ trials / clicks.sum()) if clicks.any() else None


def window(impressions: Data, clicks: Data, time: str | None, cluster: Cluster) -> Finding:
    joined = survey(impressions, clicks, "10m", time=time, cluster=cluster)
    times, delays = np.sort(joined.some_times), joined.first_delays
    row_bytes = 8 * (joined.columns + 10)
    rows: list[dict[str, Any]] = []
    for spelled, covered in joined.coverage_by_window().items():
        length = seconds(spelled)
        most = round((np.arange(1, len(times) + 1) - np.searchsorted(times, times - length)).max() / joined.time_share)
        caught = delays[delays <= length]
        margin = 1.96 * float(np.sqrt(covered * (1 - covered) / max(len(delays), 1)))
        rows.append(
            {"window": spelled, "seconds": length, "coverage": covered, "coverage_±": margin}
            | {
                "median_delay_s": float(np.median(caught)) if len(caught) else None,
                "most_waiting": most,
                "memory_mb": most * row_bytes / 2**20,
            }
        )
    best = next((row for row in rows if row["coverage"] >= _ENOUGH_COVERAGE), rows[-1])
    conclusion = (
        f"Use --window {best['window']}: it catches {best['coverage']:.0%} of clicks, and the rest are corrected for."
    )
    plots = [Plot("seconds", "coverage", "log"), Plot("seconds", "memory_mb", "log")]
    return Finding(
        "window",
        "How long should an impression wait for its click?",
        rows,
        conclusion,
        plots,
        {"label_delay": best["window"]},
    )
