"""Scoring a model on a labelled log: frozen, or replayed as production would meet it."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from clickleaf import metrics
from clickleaf.cluster.executor import Cluster
from clickleaf.config.durations import seconds
from clickleaf.data.log import Log
from clickleaf.data.source import Data
from clickleaf.evaluation.results import Evaluation, SegmentScores
from clickleaf.evaluation.scorecard import EvaluationRequest, Scorecard, frozen, replayed
from clickleaf.evaluation.segments import Segmenting
from clickleaf.metrics import Comparison, Scores
from clickleaf.model.class_model import TOP, ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError, listed
from clickleaf.runtime.files import PathLike, check_output
from clickleaf.training.block_sums import calibration_interval, loss_difference
from clickleaf.training.gate import ALL_ROWS, judge
lazy from clickleaf.evaluation.score_page import write_scores

_WORTH_POOLING = 100_000


def evaluate(
    model: ClickModel | ClassModel,
    data: Data,
    *,
    replay: bool = False,
    by: str | Sequence[str] | None = None,
    baseline: str | None = None,
    against: ClickModel | ClassModel | None = None,
    gate: bool = False,
    html: PathLike | None = None,
    label_delay: str | None = None,
    presampled_negatives: float = 1.0,
    top: int = TOP,
    cluster: Cluster = None,
    **reading: Any,
) -> Evaluation:
    """NE, log loss, calibration and AUC. The model is left as it was, even by a replay.

    It is compared with the predictions in the column `baseline`, or with the model `against`. With `gate`, the result
    says whether the model is safe to put in their place.
    """
    if ClassModel in (type(model), type(against)) and (replay or baseline or against or html):
        raise InputError("--replay, --baseline, --against and --html are not for a label with many classes.")
    if gate and not (baseline or against):
        raise InputError("--gate needs the old model, as --against MODEL, or its predictions, as --baseline COL.")
    log = model.open(data, presampled_negatives=presampled_negatives, **reading)
    if html:
        check_output(html, log.files)
    assert not isinstance(against, ClassModel)
    if against and replay and against.config.time != model.config.time:
        raise InputError("To be replayed side by side, two models need the same time column.")
    shared = reading | {"presampled_negatives": presampled_negatives, "as_of": None}  # the log has the cut
    theirs = against.open(data, **shared).config if against else None
    cuts = Segmenting.each_of(by, model, log)
    request, card = EvaluationRequest(model, cuts, baseline, against, theirs, bool(html), top, gate), Scorecard()
    with log.on(cluster) as pieces:
        if learned := model.learned_among(pieces.identities()):
            progress.note(
                f"The model learned from {listed(learned)}: these scores are of training data, and flatter it."
            )
        pieces.check_columns(
            model.schema, labelled=True, also=[*filter(None, [baseline]), *(n for c in cuts for n in c.columns)]
        )
        model.find_cut(pieces)
        if against and theirs:
            pieces.check_columns(against.schema, labelled=True)
            against.find_cut(pieces.read_as(theirs))
        if replay:
            delay = seconds(label_delay) if label_delay else model.config.delay
            card = pieces.executor.delegate(replayed, pieces, request, delay)
        for part in () if replay else pieces.stream(_scorecards, request):
            card.merge(part)
    if not card.model.cells:
        raise log.no_rows()
    result = _evaluation(request, card, learned)
    if html and isinstance(model, ClickModel):
        write_scores(html, f"Scores on {log.name.rpartition('/')[2]}", model, result, card)
    return result


def _scorecards(log: Log, request: EvaluationRequest) -> Iterator[Scorecard]:
    whole = Scorecard()
    for card in frozen(log, request):
        whole.merge(card)
    for tally in (whole.model, whole.baseline, whole.segments) if log.is_piece else ():
        if tally.cells > _WORTH_POOLING:  # so that little travels, and the client has little to do
            tally.pool()
    yield whole


def _evaluation(request: EvaluationRequest, card: Scorecard, learned: list[str]) -> Evaluation:
    model = request.model

    def scores(logits: F64, sums: F64) -> Scores:
        if isinstance(model, ClassModel):
            return model.scores(sums, request.top)
        return metrics.score_cells(logits, sums, model.background)

    groups, compared = {}, None
    for key, *cells in card.segments.by_group() if request.by else ():
        sums, plain = card.segment_blocks.by_segment.get(str(key)), msgspec.structs.astuple(scores(*cells))
        change = None if sums is None or not card.baseline.cells else loss_difference(sums)
        groups[card.names[key]] = SegmentScores(*plain, None if sums is None else calibration_interval(sums), change)  # type: ignore[call-arg]
        if request.gate and sums is not None:
            card.compared.by_segment[card.names[key]] = sums
    if card.baseline.cells:
        change = (
            loss_difference(card.compared.by_segment[ALL_ROWS])
            if card.grouped
            else metrics.difference_from(card.difference)
        )
        compared = Comparison(scores(*card.baseline.whole()[1:]), change)
    return Evaluation(
        **msgspec.structs.asdict(scores(*card.model.whole()[1:])),
        groups=dict(sorted(groups.items(), key=lambda group: (group[1].fault, group[1].rows), reverse=True)),
        gate=judge(card.compared) if request.gate else None,
        baseline=compared,
        training_files=learned,
    )
