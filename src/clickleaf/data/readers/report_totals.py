"""The totals and notices that ad platforms put around a report's rows, which are no impressions."""

import re
from dataclasses import replace
from itertools import islice

from clickleaf.data.parsing.numbers import read_spelled
from clickleaf.data.readers.blocks import BLOCK_BYTES, Block
from clickleaf.data.readers.dialect import Dialect, records, split_line

_FOOTER_BYTES = 1 << 16
_NAMED_TOTAL, _TOTAL = re.compile(r"totals?(:| -) .*", re.IGNORECASE), re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_NOTICE = re.compile(r"[©#@].*|.*(rights reserved|generated|downloaded|time ?zone).*", re.IGNORECASE)
_NOTHING = ("", "--", "-")


def without_footer(block: Block, dialect: Dialect) -> Block:
    data, stop, end = block.data, len(block.data), len(block.data)
    while end > max(len(data) - _FOOTER_BYTES, 0):
        start = data.rfind(b"\n", 0, end - 1) + 1
        cells = split_line(data[start:end].decode(errors="replace"), dialect.separator)
        filled = [cell for cell in cells if cell not in _NOTHING]
        if filled and not (
            (len(filled) == 1 < len(dialect.names) - 1 and filled[0] == cells[0] and _NOTICE.fullmatch(filled[0]))
            or (_NAMED_TOTAL.fullmatch(filled[0]) and _are_numbers(filled[1:], dialect))
            or (_TOTAL.fullmatch(filled[0]) and _sums(cells, replace(block, data=data[:start]), dialect))
        ):
            break
        stop, end = start if filled else stop, start
    return block if stop == len(data) else replace(block, data=data[:stop])


def without_leading_total(body: Block, dialect: Dialect) -> Block:
    """Meta and Google Analytics put it under the header, with no name."""
    first, second = (
        split_line(line.decode(errors="replace"), dialect.separator)
        for line in (*body.data[:_FOOTER_BYTES].split(b"\n", 2), b"")[:2]
    )
    unnamed = any(
        not own and _number(other, dialect) is None for own, other in zip(first, second, strict=False) if other
    )
    named = any(_TOTAL.fullmatch(cell) or _NAMED_TOTAL.fullmatch(cell) for cell in first)
    if not named and not unnamed:
        return body
    rest = Block(body.source, body.first_line + 1, body.data.partition(b"\n")[2])
    return rest if _sums(first, without_footer(rest, dialect), dialect) else body


def _number(cell: str, dialect: Dialect) -> float | None:
    return read_spelled(cell, dialect.decimal or ".")


def _are_numbers(cells: list[str], dialect: Dialect) -> bool:
    return any(_number(cell, dialect) is not None for cell in cells)


def _sums(total: list[str], rows: Block, dialect: Dialect) -> bool:
    """Whether a cell is the sum of its column, as far as the rows that one block holds can show."""
    bounds = {place: value for place, cell in enumerate(total) if (value := _number(cell, dialect)) and value > 1}
    sums, count = dict.fromkeys(bounds, 0.0), 0
    for _, row in islice(records(rows, dialect), 100_000):
        values = {place: _number(row[place], dialect) or 0.0 for place in sums if place < len(row)}
        sums = {p: sums[p] + (v if v == v else 0) for p, v in values.items() if not v >= bounds[p]}
        sums, count = {place: own for place, own in sums.items() if own <= bounds[place] * 1.001}, count + 1
        if not sums:
            return False
    whole = len(rows.data) < BLOCK_BYTES / 2 and rows.first_line < 100 and count < 100_000
    return count > 2 and any(not whole or own >= bounds[place] * 0.999 for place, own in sums.items())
