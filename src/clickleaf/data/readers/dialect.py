"""How a delimited file is laid out: its header, separator and decimal mark."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from clickleaf.data.parsing.chunk import FEW_COLUMNS, fold
from clickleaf.data.parsing.numbers import decimal_marks
from clickleaf.data.readers.blocks import MAX_LINE_BYTES, Block
from clickleaf.runtime.errors import InputError, shown

CRITEO_NUMBERS = [f"I{n}" for n in range(1, 14)]
CRITEO_CATEGORIES = [f"C{n}" for n in range(1, 27)]
_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 50
_TITLE = re.compile(rb"(?=[^\t]*[A-Za-z])[^\t]*+\s*|\s*")  # words in the first cell, and nothing else
_MARKED_NUMBER = re.compile(r"\W{0,2}\d[\d\s']*[.,][\d.,\s']*\W{0,2}")


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    quoted: bool = True
    decimal: str | None = None

    def is_header(self, cells: Iterable[str]) -> bool:
        """It comes again wherever files were joined end to end. Few names, or numbers, could be a real row."""
        same = [cell.strip(' \t"\ufeff') for cell in cells] == self.names
        return same and len(self.names) > FEW_COLUMNS and not all(name.isdigit() for name in self.names if name)


def find_dialect(first: Block, expected: Collection[str], criteo: bool, decimal: str | None) -> tuple[Dialect, Block]:
    """With the block from below its header. The `expected` names reveal the header line and the separator."""
    dialect, body = _find_header(first, {fold(name) for name in expected}, criteo)
    dialect = replace(dialect, decimal=decimal or _find_decimal_mark(body, dialect))
    named = [name for name in dialect.names if name]
    if repeated := [name for name, count in Counter(named).items() if count > 1]:
        raise InputError(f"{body.at(-1)}: two columns are named {repeated[0]!r}. Rename one.")
    return dialect, body


def _find_header(block: Block, expected: set[str], criteo: bool) -> tuple[Dialect, Block]:
    block.check_encoding()
    lines = block.data[: 1 << 20].splitlines(keepends=True)[:_HEADER_SEARCH_LINES]
    if b"\0" in lines[0]:
        raise InputError(f"{block.at(0)}: this is not UTF-8 text. Save it as UTF-8, or give its --format.")
    # Most files plainly begin with their header, which is worth knowing where there are thousands.
    (matches, _, lines_above), separator, names = _likeliest_header(lines[:1], expected)
    if 2 * matches <= max(len(expected), len(names), 4):
        (matches, _, lines_above), separator, names = _likeliest_header(lines, expected)
    dialect = Dialect(separator, names)
    if criteo and not matches:
        lines_above = 1 - next((n for n, line in enumerate(lines) if not _TITLE.fullmatch(line)), 0)
        unlabelled = lines[1 - lines_above].count(b"\t") == len(CRITEO_NUMBERS + CRITEO_CATEGORIES) - 1
        dialect = Dialect("\t", ["label"] * (not unlabelled) + CRITEO_NUMBERS + CRITEO_CATEGORIES, False)
    skipped = lines[: 1 - lines_above]
    body = Block(block.source, 1 + len(skipped), block.data[sum(map(len, skipped)) :])
    return dialect, body


def _likeliest_header(lines: list[bytes], expected: set[str]) -> tuple[tuple[int, int, int], str, list[str]]:
    """Its rank (names matched, width, minus the lines above it), its separator and its names."""
    best: tuple[tuple[int, int, int], str, list[str]] = ((-1, 0, 0), ",", [])
    for separator in _SEPARATORS:
        rows = [split_line(line.decode(errors="ignore"), separator) for line in lines]
        usual_width = statistics.mode([len(row) for row in rows if any(row)] or [0])
        for number, row in enumerate(rows):
            matches = len(expected.intersection(map(fold, row)))
            rank = (matches, min(sum(map(bool, row)), usual_width) * (len(row) >= usual_width), -number)
            if not matches:  # then the header is the first line that is more than a title
                rank = (0, usual_width * (len(row) == usual_width and 2 * rank[1] > usual_width), -number)
            best = max(best, (rank, separator, row), key=lambda candidate: candidate[0])
    return best


def split_line(line: str, separator: str) -> list[str]:
    try:
        return [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def records(block: Block, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Rows with their line numbers. Far slower than Arrow, so only for samples and messages."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(block.text(), newline=""), delimiter=dialect.separator, quoting=quoting)
    line = 0
    for row in reader:
        if any(cell.strip() for cell in row) and not dialect.is_header(row):
            yield line, row
        line = reader.line_num


def _find_decimal_mark(block: Block, dialect: Dialect) -> str | None:
    """A comma-separated file has decimal points, unless its own numbers prove otherwise."""
    if (b'"' if dialect.separator == "," else b",") not in block.data and dialect.separator != ";":
        return "."
    rows = [row for _, row in islice(records(block, dialect), 3000)]
    proven: Counter[str] = Counter()
    doubtful = None
    for name, column in zip(dialect.names, zip(*rows, strict=False), strict=False):
        marks, ambiguous = decimal_marks([cell for cell in set(column) if _MARKED_NUMBER.fullmatch(cell)])
        proven.update(marks)
        unusual = (text for text in sorted(ambiguous) if "," in text or dialect.separator == ";")
        doubtful = doubtful or next(((name, text) for text in unusual), None)
    if proven:
        return "," if proven[","] > proven["."] else "."
    if doubtful and dialect.separator != ",":
        raise InputError(
            f"{block.source}, column {doubtful[0]!r}: {shown(doubtful[1])} could have a decimal mark or a "
            "thousands separator. Give the file's decimal mark, with --decimal . or --decimal ,"
        )
    return "."
