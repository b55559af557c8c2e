"""A model's scores as one page, with the verdict at the top."""

from clickleaf.evaluation.charts import write_page
from clickleaf.evaluation.diagnostics import diagnose
from clickleaf.evaluation.findings import Finding
from clickleaf.evaluation.results import Evaluation, SegmentScores
from clickleaf.evaluation.scorecard import Scorecard
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.display import cell
from clickleaf.runtime.files import PathLike
from clickleaf.training.block_sums import calibration_interval
from clickleaf.training.gate import ALL_ROWS

_TOLERATED = 0.05


def write_scores(path: PathLike, title: str, model: ClickModel, result: Evaluation, card: Scorecard) -> None:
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
    findings[1:1] = [_asked_segments(result.groups)] if result.groups else []
    write_page(path, title, summary, (finding._repr_html_() for finding in findings), verdict=_verdict(result, card))


def _verdict(result: Evaluation, card: Scorecard) -> str:
    found = calibration_interval(card.compared.by_segment[ALL_ROWS])
    words = [result.gate.reason] if result.gate else []
    words += [f"Its log loss is {'below' if result.ne < 1 else 'not below'} that of a constant guess."]
    if found and result.calibration:
        off = found.low > 1 + _TOLERATED or found.high < 1 - _TOLERATED
        right = found.low > 1 - _TOLERATED and found.high < 1 + _TOLERATED
        how = f"too {'high' if found.estimate > 1 else 'low'}" if off else "right" if right else "not clearly off"
        words += [f"Its mean p is {how}: {found.low:.2f} to {found.high:.2f} times the click rate."]
    if result.groups:
        wrong = [name for name, scores in result.groups.items() if scores.fault[0] > _TOLERATED]
        words += [
            f"{len(wrong)} of {len(result.groups)} segments are surely off by over 5%.",
            *(f"The worst is {name}." for name in wrong[:1]),
        ]
    words += ["It learned from these rows, which flatters it."] * bool(result.training_files)
    return " ".join(words)


def _asked_segments(groups: dict[str, SegmentScores]) -> Finding:
    rows = [
        {
            "segment": name,
            "rows": s.rows,
            "ne": s.ne,
            "calibration": s.calibration,
            "95%": s.calibration_span,
            "auc": s.auc,
        }
        for name, s in groups.items()
    ]
    return Finding("by", "How does it do in each segment asked for?", rows, "The worst calibrated come first.")
