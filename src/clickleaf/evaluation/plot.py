"""How to draw a table."""

from typing import Literal

import msgspec


class Plot(msgspec.Struct, frozen=True, omit_defaults=True):
    """`x`, `y` and `series` name the table's columns. Rows without an `x` or `y` are left out."""

    x: str
    y: str
    scale: Literal["names", "linear", "log", "time"] = "names"
    series: str | None = None
    diagonal: bool = False
