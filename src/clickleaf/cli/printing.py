"""Results as aligned text or as JSON."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import msgspec

from clickleaf.runtime.display import cell
lazy from clickleaf.metrics import Comparison, Scores


def print_json(value: Any) -> None:
    print(msgspec.json.encode(value).decode())


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]], file: TextIO | None = None) -> None:
    rows = list(rows)
    lines = [[cell(value) for value in row] for row in ([header] if header else []) + rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [not any(isinstance(value, str) for value in column) for column in zip(*rows, strict=True)]
    for line in lines if rows else ():
        padded = (
            text.rjust(w) if right else text.ljust(w) for text, w, right in zip(line, widths, numeric, strict=True)
        )
        print("  ".join(padded).rstrip(), file=file)


def print_columns(columns: Mapping[str, str], file: TextIO | None = None) -> None:
    by_role: dict[str, list[str]] = {}
    for name, role in columns.items():
        by_role.setdefault(role, []).append(name)
    print_table(
        ("taken for", "columns"), ((role, ", ".join(found)) for role, found in by_role.items()), file or sys.stdout
    )


def print_scores(scores: Mapping[str, Scores], title: str = "") -> None:
    top = sorted(next(iter(scores.values())).top_k_accuracy or ())
    spans = any(getattr(s, "calibration_span", "") for s in scores.values())

    def row(name: str, s: Scores) -> tuple[Any, ...]:
        last = [s.top_k_accuracy[k] for k in top] if s.top_k_accuracy else (s.calibration, s.auc)
        return name, s.rows, s.log_loss, s.ne, *last, *([getattr(s, "calibration_span", "")] * spans)

    header = (title, "rows", "log_loss", "ne", *([f"top_{k}_accuracy" for k in top] or ("calibration", "auc")))
    print_table((*header, *["calibration, 95%"] * spans), (row(*named) for named in scores.items()))


def print_comparison(name: str, scores: Scores, baseline: Comparison | None) -> None:
    print_scores({name: scores} | ({"baseline": baseline.scores} if baseline else {}))
    if baseline:
        change = baseline.log_loss_difference
        interval = f"95%: {change.low:+.4f} to {change.high:+.4f}"
        print(f"Log loss against the baseline: {change.estimate:+.4f} ({interval}), {change.verdict}.")
