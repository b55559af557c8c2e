"""Plots as SVG, and sections of HTML as one page that needs no script and no network."""

import html
from collections.abc import Iterable
from typing import Any

from clickleaf.evaluation.plot import Plot
from clickleaf.runtime.errors import needs_extra
from clickleaf.runtime.files import PathLike, replacing

with needs_extra("charts"):
    import altair as alt
    import vl_convert

_GREEN = "#2e8b57"
_STYLE = """body{font:15px/1.45 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#222}
h2{margin-top:2.5rem;font-size:1.2rem}table{border-collapse:collapse;font-variant-numeric:tabular-nums;margin-top:.8rem}
td,th{padding:.15rem .7rem;white-space:nowrap;
border-bottom:1px solid #ddd}pre{background:#f4f4f4;padding:1rem}svg{margin-right:1rem}"""


def svg(rows: list[dict[str, Any]], plot: Plot) -> str:
    points = [
        {
            "x": row[plot.x],
            "y": row[plot.y],
            "series": row.get(plot.series or "", ""),
            "low": row.get("low"),
            "high": row.get("high"),
        }
        for row in rows
        if row.get(plot.x) is not None and row.get(plot.y) is not None
    ]
    if not points:
        return ""
    base = alt.Chart(alt.Data(values=points))  # type: ignore[no-untyped-call]
    color: Any = alt.Color("series:N", title=None, sort=None) if plot.series else alt.value(_GREEN)
    value: dict[str, Any] = {"title": plot.y.replace("_", " "), "scale": alt.Scale(zero=False, padding=8)}
    chart: Any
    if plot.scale == "names":
        name = alt.Y("x:N", sort=None, title=None, axis=alt.Axis(labelLimit=240))
        chart = base.mark_point(filled=True, size=70, opacity=1).encode(alt.X("y:Q", **value), name, color=color)
        if plot.y == "change_%":
            chart += base.mark_rule().encode(alt.X("low:Q", **value), name, x2="high:Q", color=color)
        chart = chart.properties(width=340, height=alt.Step(22))
    else:
        scale = (
            alt.Scale(type="log", nice=False)
            if plot.scale == "log"
            else alt.Scale(type="utc")
            if plot.scale == "time"
            else alt.Scale(zero=False)
        )
        along = alt.X(
            "x:T" if plot.scale == "time" else "x:Q",
            title=plot.x.replace("_", " "),
            scale=scale,
            axis=alt.Axis(labelOverlap=True, labelSeparation=8),
        )
        chart = base.mark_line(point=True).encode(along, alt.Y("y:Q", **value), color=color)
        if plot.diagonal:
            chart += base.mark_line(color="#999", strokeDash=[4, 4]).encode(along, alt.Y("x:Q", **value))
        chart = chart.properties(width=340, height=200)
    return str(vl_convert.vegalite_to_svg(chart.to_dict()))


def write_page(path: PathLike, title: str, introduction: str, sections: Iterable[str], config: str = "") -> None:
    closing = f"<h2>The config that follows from all this</h2><pre>{html.escape(config)}</pre>" if config else ""
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1><p>{html.escape(introduction)}</p>"
        f"{''.join(sections)}{closing}</html>"
    )
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
