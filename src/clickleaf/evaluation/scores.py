"""Scoring a model on a labelled log: frozen, or replayed as production would meet it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from clickleaf import metrics
from clickleaf.cluster.executor import Cluster
from clickleaf.config.durations import seconds
from clickleaf.data.log import Log
from clickleaf.data.source import Data
from clickleaf.evaluation.diagnostics import diagnose
from clickleaf.evaluation.scorecard import EvaluationRequest, Scorecard, frozen, replayed
from clickleaf.metrics import Comparison, Scores
from clickleaf.model.class_model import TOP, ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.display import cell, html_table
from clickleaf.runtime.errors import InputError, listed
from clickleaf.runtime.files import PathLike, check_output

_WORTH_POOLING = 100_000


class Evaluation(Scores, frozen=True, omit_defaults=True):
    groups: dict[str, Scores] = {}
    """By the value of the `by` column, the most frequent first."""
    baseline: Comparison | None = None
    training_files: list[str] = []
    """Files among the data that the model has learned from, which flatter it."""

    def _repr_html_(self) -> str:
        named = {"all rows": self} | ({"baseline": self.baseline.scores} if self.baseline else {}) | self.groups
        rows = ((name, s.rows, s.log_loss, s.ne, s.calibration, s.auc) for name, s in named.items())
        return html_table(("", "rows", "log_loss", "ne", "calibration", "auc"), rows)


def evaluate(
    model: ClickModel | ClassModel,
    data: Data,
    *,
    replay: bool = False,
    by: str | None = None,
    baseline: str | None = None,
    against: ClickModel | ClassModel | None = None,
    html: PathLike | None = None,
    label_delay: str | None = None,
    presampled_negatives: float = 1.0,
    top: int = TOP,
    cluster: Cluster = None,
    **reading: Any,
) -> Evaluation:
    """NE, log loss, calibration and AUC. The model is left as it was, even by a replay.

    It is compared with the predictions in the column `baseline`, or with the model `against`.
    """
    if ClassModel in (type(model), type(against)) and (replay or baseline or against or html):
        raise InputError("--replay, --baseline, --against and --html are not for a label with many classes.")
    if not isinstance(by or "", str):
        raise InputError("`by` takes the name of one column.")
    log = model.open(data, presampled_negatives=presampled_negatives, **reading)
    if html:
        check_output(html, log.files)
    assert not isinstance(against, ClassModel)
    if against and replay and against.config.time != model.config.time:
        raise InputError("To be replayed side by side, two models need the same time column.")
    theirs = against.open(data, presampled_negatives=presampled_negatives, **reading).config if against else None
    request, card = EvaluationRequest(model, by, baseline, against, theirs, bool(html), top), Scorecard()
    with log.on(cluster) as pieces:
        if learned := model.learned_among(pieces.identities()):
            progress.note(
                f"The model learned from {listed(learned)}: these scores are of training data, and flatter it."
            )
        pieces.check_columns(model.schema, labelled=True, also=list(filter(None, (by, baseline))))
        if against:
            pieces.check_columns(against.schema, labelled=True)
        if replay:
            delay = seconds(label_delay) if label_delay else model.config.delay
            card = pieces.executor.delegate(replayed, pieces, request, delay)
        for part in () if replay else pieces.stream(_scorecards, request):
            card.merge(part)
    if not card.model.cells:
        raise log.no_rows()
    result = _evaluation(request, card, learned)
    if html and isinstance(model, ClickModel):
        _write_page(html, f"Scores on {log.name.rpartition('/')[2]}", model, result, card)
    return result


def _scorecards(log: Log, request: EvaluationRequest) -> Iterator[Scorecard]:
    whole = Scorecard()
    for card in frozen(log, request):
        whole.merge(card)
    for tally in (whole.model, whole.baseline) if log.is_piece else ():
        if tally.cells > _WORTH_POOLING:  # so that little travels, and the client has little to do
            tally.pool()
    yield whole


def _evaluation(request: EvaluationRequest, card: Scorecard, learned: list[str]) -> Evaluation:
    model = request.model

    def scores(logits: F64, sums: F64) -> Scores:
        if isinstance(model, ClassModel):
            return model.scores(sums, request.top)
        return metrics.score_cells(logits, sums, model.background)

    groups = {card.names[key]: scores(*cells) for key, *cells in card.model.by_group()} if request.by else {}
    compared = None
    if card.baseline.cells:
        compared = Comparison(scores(*card.baseline.whole()[1:]), metrics.difference_from(card.difference))
    return Evaluation(
        **msgspec.structs.asdict(scores(*card.model.whole()[1:])),
        groups=dict(sorted(groups.items(), key=lambda group: -group[1].rows)),
        baseline=compared,
        training_files=learned,
    )


def _write_page(path: PathLike, title: str, model: ClickModel, result: Evaluation, card: Scorecard) -> None:
    from clickleaf.evaluation.charts import write_page

    rows = card.chart_rows()
    summary = f"{result.rows:,} rows: log loss {result.log_loss:.4f}, NE {result.ne:.4f}, "
    summary += f"calibration {cell(result.calibration)}."
    if result.baseline:
        change = result.baseline.log_loss_difference
        summary += f" Against the baseline: {change.estimate:+.4f} ({change.low:+.4f} to {change.high:+.4f}), "
        summary += f"{change.verdict}."
    if len(rows["p"]) < result.rows:
        summary += f" The charts are of a random {len(rows['p']):,} rows."
    findings = diagnose(model, rows["p"], rows["clicks"], rows["trials"], rows)
    write_page(path, title, summary, (finding._repr_html_() for finding in findings))
