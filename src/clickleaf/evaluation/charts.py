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
_TITLES = {
    "ne": "NE (lower is better)",
    "change_%": "change in NE, % (lower is better)",
    "cumulative": "share of importance",
}
_STYLE = """body{font:15px/1.45 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#222;
background:#fff}
h2{margin-top:2.5rem;font-size:1.2rem}table{border-collapse:collapse;font-variant-numeric:tabular-nums;margin-top:.8rem}
td,th{padding:.15rem .7rem;white-space:nowrap;
border-bottom:1px solid #ddd}pre{background:#f4f4f4;padding:1rem}
svg{margin-right:1rem;max-width:100%;height:auto}.table,pre{overflow-x:auto}h1,p{overflow-wrap:anywhere}
#verdict{font-weight:600;padding:.7rem 1rem;background:#eef4f0;border-left:4px solid #2e8b57}"""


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
    value: dict[str, Any] = {
        "title": _TITLES.get(plot.y, plot.y.replace("_", " ")),
        "scale": alt.Scale(zero=False, padding=8),
    }
    chart: Any
    if plot.scale == "names":
        name = alt.Y("x:N", sort=None, title=None, axis=alt.Axis(labelLimit=240))
        marks = {"color": color} | ({"yOffset": alt.YOffset("series:N", sort=None)} if plot.series else {})
        chart = base.mark_point(filled=True, size=70, opacity=1).encode(alt.X("y:Q", **value), name, **marks)
        if plot.y == "change_%":
            chart += base.mark_rule().encode(alt.X("low:Q", **value), name, x2="high:Q", **marks)
        chart += base.mark_rule(color="#999", strokeDash=[4, 4]).encode(x=alt.datum(int(plot.y == "calibration")))
        chart = chart.properties(width=340, height=alt.Step(14 if plot.series else 22))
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
            axis=alt.Axis(labelOverlap=True, labelSeparation=8, tickCount=5),
        )
        chart = base.mark_line(point=True).encode(along, alt.Y("y:Q", **value), color=color)
        if plot.diagonal:
            chart += base.mark_line(color="#999", strokeDash=[4, 4]).encode(along, alt.Y("x:Q", **value))
        chart = chart.properties(width=340, height=200)
    return str(vl_convert.vegalite_to_svg(chart.configure_axis(labelFontSize=12, titleFontSize=12).to_dict()))


def write_page(
    path: PathLike, title: str, introduction: str, sections: Iterable[str], config: str = "", verdict: str = ""
) -> None:
    closing = f"<h2>The config that follows from all this</h2><pre>{html.escape(config)}</pre>" if config else ""
    opening = f'<p id="verdict">{html.escape(verdict)}</p>' if verdict else ""
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1>{opening}<p>{html.escape(introduction)}</p>"
        f"{''.join(sections)}{closing}</html>"
    )
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
