"""What a study finds: a table, how to draw it, and what to do about it."""

import html
from typing import Any

import msgspec

from clickleaf.evaluation.plot import Plot
from clickleaf.runtime.display import html_table
lazy from clickleaf.evaluation.charts import svg


class Finding(msgspec.Struct, omit_defaults=True):
    name: str
    question: str
    rows: list[dict[str, Any]]
    conclusion: str
    plots: list[Plot] = []
    recommended: dict[str, Any] = {}
    """Training options."""

    @property
    def header(self) -> list[str]:
        return [
            name for name in dict.fromkeys(name for row in self.rows for name in row) if name not in ("low", "high")
        ]

    def table(self) -> list[list[Any]]:
        """The difference is shown with its interval."""
        return [[_spelled(row, name) for name in self.header] for row in self.rows]

    def _repr_html_(self) -> str:
        charts = "".join(svg(self.rows, plot) for plot in self.plots if self.rows)
        table = html_table([name.replace("_", " ") for name in self.header], self.table()) if self.rows else ""
        question, conclusion = html.escape(self.question), html.escape(self.conclusion)
        return f"<h2>{question}</h2><p>{conclusion}</p>{charts}<div class=table>{table}</div>"


def _spelled(row: dict[str, Any], name: str) -> Any:
    if name == "change_%":
        return f"{row[name]:+.2f} ({row['low']:+.2f} to {row['high']:+.2f})" if "low" in row else ""
    return row.get(name)
