"""Values and tables as people read them. Users' text stays text in both forms."""

import html
from collections.abc import Iterable, Sequence
from typing import Any


def cell(value: Any) -> str:
    """Control characters are spelled out."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.01 else f"{value:.3g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def html_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, values: Sequence[Any]) -> str:
        sides = ("left" if isinstance(value, str) else "right" for value in values)
        cells = (
            f'<{tag} style="text-align:{side}">{html.escape(cell(v))}</{tag}>'
            for v, side in zip(values, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
