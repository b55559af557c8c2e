"""CSV and TSV, as programs write them and as spreadsheets save them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv
lazy import pyarrow.compute as pc

from clickleaf.data.parsing.arrow import equal_to, from_numpy, plain_columns, spans_of, text_buffers
from clickleaf.data.parsing.chunk import Chunk, PendingChunk
from clickleaf.data.readers.base import RULES, EmptyFileError, Reading
from clickleaf.data.readers.blocks import Block, read_blocks
from clickleaf.data.readers.blocks import cut as cut
from clickleaf.data.readers.dialect import Dialect, find_dialect, records
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.data.readers.report_totals import without_footer, without_leading_total
from clickleaf.runtime.arrays import U8, Array, Bools
from clickleaf.runtime.errors import InputError, shown

_NUMBER = re.compile(r"[-+.,\d\s]*|NA|null")


def read(path: str, reading: Reading) -> Iterator[PendingChunk]:
    criteo, span = reading.form == "criteo", reading.span
    later = span is not None and span.start > 0
    blocks = read_blocks(path, not criteo, None if later else span)
    first = next(blocks, None)
    if first is None or not first.data.strip():
        raise EmptyFileError(f"{first.source if first else path} is empty.")
    dialect, body = find_dialect(first, reading.names, criteo, reading.decimal)
    body = body if criteo else without_leading_total(body, dialect)
    for block in read_blocks(path, not criteo, span) if later else chain([body], blocks):
        yield partial(parse_block, block if criteo else without_footer(block, dialect), dialect, reading.rules)


def parse_block(block: Block, dialect: Dialect, rules: int = RULES) -> Chunk:
    block.check_encoding()

    def locate(row: int) -> str:
        return block.at(next(islice(records(block, dialect), row, None), (row, []))[0])

    plain = PlainCells.split(block.data, block.lines, dialect.names, dialect.separator, dialect.quoted)
    if plain is not None and not plain.may_repeat_header():
        return Chunk(block.source, block.lines, plain, locate, dialect.decimal)
    block = _with_doubled_quotes(block, dialect) if dialect.quoted and rules > 1 else block
    columns = split_with_arrow(block, dialect)
    blank = _blank_rows(columns)
    if (skipped := blank | _header_rows(columns, dialect)).any():
        columns = [column.filter(from_numpy(~skipped)) for column in columns]
    if len(skipped) < block.lines + (not block.data.endswith(b"\n")) and dialect.quoted and b'"' in block.data:
        _refuse_swallowed_rows(columns, dialect.separator, locate)
    named = {name: column for name, column in zip(dialect.names, columns, strict=True) if name}
    return Chunk(block.source, len(columns[0]), named, locate, dialect.decimal, skipped_empty_rows=bool(blank.any()))


def _with_doubled_quotes(block: Block, dialect: Dialect) -> Block:
    """Spark writes `\\"` for `""`. That is taken to be meant where only it makes the block well formed."""
    if b'\\"' not in block.data:
        return block
    ends = re.escape(dialect.separator.encode()) + rb"\r\n"
    doubled, escaped = rb'"(?:[^"]++|"")*+"', rb'"(?:[^"\\]++|\\.)*+"'
    standard, sparks = (
        re.fullmatch(rb'(?s)(?:(?:%s|[^"%s]*+)(?:[%s]|\Z))*+' % (quoted, ends, ends), block.data)
        for quoted in (doubled, escaped)
    )
    if standard or not sparks:
        return block

    def rewritten(value: re.Match[bytes]) -> bytes:
        return re.sub(rb'\\(["\\])', lambda escape: escape[1].replace(b'"', b'""'), value[0])

    return replace(block, data=re.sub(b"(?s)" + escaped, rewritten, block.data))


def split_with_arrow(block: Block, dialect: Dialect) -> list[pa.Array]:
    numbered = [str(number) for number in range(len(dialect.names))]
    blank = f' \t"{dialect.separator}'
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block.data or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block.data) + 2, column_names=numbered),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.quoted else False,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(numbered, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise _ragged_row(block, dialect, error) from None
    return list(plain_columns(dict(zip(numbered, table.columns, strict=True))).values())


def _blank_rows(columns: list[pa.Array]) -> Bools:
    """Spreadsheets save an empty row as a line of separators."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= _blank_cells(*text_buffers(column))
        if not blank.any():
            break
    return blank


def _header_rows(columns: list[pa.Array], dialect: Dialect) -> Bools:
    last = max((place for place, name in enumerate(dialect.names) if name), default=0)
    found = equal_to(spans_of(columns[last]), dialect.names[last])
    for row in np.flatnonzero(found).tolist():
        found[row] = dialect.is_header(column[row].as_py() for column in columns)
    return found


def _blank_cells(offsets: Array, data: U8) -> Array:
    blank = offsets[1:] == offsets[:-1]
    if len(data) and (~blank & (data.take(offsets[:-1], mode="clip") <= 32)).any():
        visible = np.append(0, np.cumsum(data > 32))
        blank = visible[offsets[1:]] == visible[offsets[:-1]]
    return np.asarray(blank)


def _refuse_swallowed_rows(columns: list[pa.Array], separator: str, locate: Callable[[int], str]) -> None:
    """A stray quotation mark makes one value of the rows below it, which is still a well-formed file."""
    for place, column in enumerate(columns):
        roomy = pc.greater_equal(pc.count_substring(column, separator), len(columns) - 1)
        for row in pc.indices_nonzero(pc.and_(roomy, pc.match_substring(column, "\n"))).to_pylist():
            cells = [other[row].as_py() for other in columns]
            below = list(filter(str.strip, separator.join(cells[place:]).split("\n")[1:]))
            if 2 * sum(_resembles(line.split(separator), cells) for line in below) > len(below):
                raise InputError(f"{locate(row)}: {_unclosed(cells[place])}")


def _resembles(cells: list[str], row: list[str]) -> bool:
    """As many values, with numbers or nothing where the row has numbers."""
    numeric = (cell for cell, own in zip(cells, row, strict=False) if own and _NUMBER.fullmatch(own))
    return len(cells) == len(row) and all(map(_NUMBER.fullmatch, numeric))


def _unclosed(cell: str) -> str:
    return (
        f"the quotation mark before {shown(cell.splitlines()[0])} is not closed on its line, and so takes in the "
        "rows below. Close or remove it."
    )


def _ragged_row(block: Block, dialect: Dialect, error: Exception) -> InputError:
    for line, row in records(block, dialect):
        if len(row) != len(dialect.names):
            if spilling := [c for c in row if "\n" in c and c.count(dialect.separator) >= len(dialect.names) - 1]:
                return InputError(f"{block.at(line)}: {_unclosed(spilling[0])}")
            return InputError(
                f"{block.at(line)}: {shown(dialect.separator.join(row))} has {len(row)} values where "
                f"{len(dialect.names)} are expected. Correct or remove the row."
            )
    return InputError(f"{block.at(0)} or later: {error}")
