"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv

from clickleaf.arrays import U8, Array
from clickleaf.data.arrow import plain_columns, text_buffers
from clickleaf.data.chunk import Chunk, PendingChunk, fold
from clickleaf.data.numbers import decimal_marks
from clickleaf.data.readers.blocks import MAX_LINE_BYTES, Block, Span, read_blocks
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.errors import InputError, shown

CRITEO_NUMBERS = [f"I{n}" for n in range(1, 14)]
CRITEO_CATEGORIES = [f"C{n}" for n in range(1, 27)]
_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 50
_TITLE = re.compile(rb"(?=[^\t]*[A-Za-z])[^\t]*+\s*|\s*")  # words in the first cell, and nothing else
_MARKED_NUMBER = re.compile(r"\W{0,2}\d[\d\s']*[.,][\d.,\s']*\W{0,2}")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    quoted: bool = True
    decimal: str | None = None


def read_delimited(
    path: str, expected: Collection[str], criteo: bool, decimal: str | None, span: Span | None
) -> Iterator[PendingChunk]:
    """The `expected` names reveal the header line and the separator."""
    later = span is not None and span.start > 0
    blocks = read_blocks(path, not criteo, None if later else span)
    first = next(blocks, None)
    if first is None or not first.data.strip():
        raise InputError(f"{first.source if first else path} is empty.")
    layout, body = _find_header(first, {fold(name) for name in expected}, criteo)
    layout = replace(layout, decimal=decimal or _find_decimal_mark(body, layout))
    named = [name for name in layout.names if name]
    if repeated := [name for name, count in Counter(named).items() if count > 1]:
        raise InputError(f"{body.at(-1)}: two columns are named {repeated[0]!r}. Rename one.")
    for block in read_blocks(path, not criteo, span) if later else chain([body], blocks):
        yield partial(parse_block, block, layout)


def _find_header(block: Block, expected: set[str], criteo: bool) -> tuple[Layout, Block]:
    block.check_encoding()
    lines = block.data[: 1 << 20].splitlines(keepends=True)[:_HEADER_SEARCH_LINES]
    if b"\0" in lines[0]:
        raise InputError(f"{block.at(0)}: this is not UTF-8 text. Save it as UTF-8, or give its --format.")
    # Most files plainly begin with their header, which is worth knowing where there are thousands.
    (matches, _, lines_above), separator, names = _likeliest_header(lines[:1], expected)
    if 2 * matches <= max(len(expected), len(names), 4):
        (matches, _, lines_above), separator, names = _likeliest_header(lines, expected)
    layout = Layout(separator, names)
    if criteo and not matches:
        lines_above = 1 - next((n for n, line in enumerate(lines) if not _TITLE.fullmatch(line)), 0)
        unlabelled = lines[1 - lines_above].count(b"\t") == len(CRITEO_NUMBERS + CRITEO_CATEGORIES) - 1
        layout = Layout("\t", ["label"] * (not unlabelled) + CRITEO_NUMBERS + CRITEO_CATEGORIES, False)
    skipped = lines[: 1 - lines_above]
    body = Block(block.source, 1 + len(skipped), block.data[sum(map(len, skipped)) :])
    return layout, body


def _likeliest_header(lines: list[bytes], expected: set[str]) -> tuple[tuple[int, int, int], str, list[str]]:
    """Its rank (names matched, width, minus the lines above it), its separator and its names."""
    best: tuple[tuple[int, int, int], str, list[str]] = ((-1, 0, 0), ",", [])
    for separator in _SEPARATORS:
        rows = [split_line(line.decode(errors="ignore"), separator) for line in lines]
        usual_width = Counter(len(row) for row in rows if any(row)).most_common(1)[0][0] if any(rows) else 0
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


def _records(block: Block, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Rows with their line numbers. Far slower than Arrow, so only for samples and messages."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(block.text(), newline=""), delimiter=layout.separator, quoting=quoting)
    line = 0
    for row in reader:
        if any(cell.strip() for cell in row):
            yield line, row
        line = reader.line_num


def _find_decimal_mark(block: Block, layout: Layout) -> str | None:
    """A comma-separated file has decimal points, unless its own numbers prove otherwise."""
    if (b'"' if layout.separator == "," else b",") not in block.data and layout.separator != ";":
        return "."
    rows = [row for _, row in islice(_records(block, layout), 3000)]
    proven: Counter[str] = Counter()
    doubtful = None
    for name, column in zip(layout.names, zip(*rows, strict=False), strict=False):
        marks, ambiguous = decimal_marks([cell for cell in set(column) if _MARKED_NUMBER.fullmatch(cell)])
        proven.update(marks)
        unusual = (text for text in sorted(ambiguous) if "," in text or layout.separator == ";")
        doubtful = doubtful or next(((name, text) for text in unusual), None)
    if proven:
        return "," if proven[","] > proven["."] else "."
    if doubtful and layout.separator != ",":
        raise InputError(
            f"{block.source}, column {doubtful[0]!r}: {shown(doubtful[1])} could have a decimal mark or a "
            "thousands separator. Give the file's decimal mark, with --decimal . or --decimal ,"
        )
    return "."


def parse_block(block: Block, layout: Layout) -> Chunk:
    block.check_encoding()

    def locate(row: int) -> str:
        return block.at(next(islice(_records(block, layout), row, None), (row, []))[0])

    if (plain := PlainCells.split(block.data, block.lines, layout.names, layout.separator, layout.quoted)) is not None:
        return Chunk(block.source, block.lines, plain, locate, layout.decimal)
    columns = split_with_arrow(block, layout)
    if (kept := _rows_with_values(columns)) is not None:
        columns = [column.filter(kept) for column in columns]
    named = {name: column for name, column in zip(layout.names, columns, strict=True) if name}
    return Chunk(block.source, len(columns[0]), named, locate, layout.decimal, skipped_empty_rows=kept is not None)


def split_with_arrow(block: Block, layout: Layout) -> list[pa.Array]:
    numbered = [str(number) for number in range(len(layout.names))]
    blank = f' \t"{layout.separator}'
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block.data or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block.data) + 2, column_names=numbered),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                quote_char='"' if layout.quoted else False,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(numbered, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise _ragged_row(block, layout, error) from None
    return list(plain_columns(dict(zip(numbered, table.columns, strict=True))).values())


def _rows_with_values(columns: list[pa.Array]) -> Array | None:
    """Spreadsheets save an empty row as a line of separators. None if there is no such row."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= _blank_cells(*text_buffers(column))
        if not blank.any():
            return None
    return ~blank


def _blank_cells(offsets: Array, data: U8) -> Array:
    blank = offsets[1:] == offsets[:-1]
    if len(data) and (~blank & (data.take(offsets[:-1], mode="clip") <= 32)).any():
        visible = np.append(0, np.cumsum(data > 32))
        blank = visible[offsets[1:]] == visible[offsets[:-1]]
    return np.asarray(blank)


def _ragged_row(block: Block, layout: Layout, error: Exception) -> InputError:
    for line, row in _records(block, layout):
        if len(row) != len(layout.names):
            return InputError(
                f"{block.at(line)}: {shown(layout.separator.join(row))} has {len(row)} values where "
                f"{len(layout.names)} are expected. Correct or remove the row."
            )
    return InputError(f"{block.at(0)} or later: {error}")
