"""Edge lists: source, target and optionally weight, from a file, a frame or an array."""

import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from clickleaf.config.training import Config
from clickleaf.data.hashing import key_of, mix
from clickleaf.data.log import Log
from clickleaf.data.parsing.arrow import as_text, fixed_width
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, PendingChunk, fold
from clickleaf.data.parsing.labels import read_amounts
from clickleaf.data.readers import paths
from clickleaf.data.readers.blocks import Block, read_blocks
from clickleaf.data.readers.delimited import parse_block
from clickleaf.data.readers.dialect import Dialect, split_line
from clickleaf.data.readers.formats import format_of
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64, I32, I64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.jit import kernel

_END_WORDS = "source|src|from|follower|citing", "target|dst|dest|destination|to|followee|followed|cited"
_ENDS = [re.compile(rf"({words})[ _]?(node)?[ _]?(id)?") for words in _END_WORDS]
_SEED = np.uint64(0)


def read_edges(edges: Any) -> tuple[pa.Array, I32, I32, F64]:
    """Nodes, each edge's two ends as indices into them, and weights, which are empty if there are none."""
    ends: list[pa.Array] = []
    ids, weights = [], []
    for chunk in parallel.in_order(lambda parse: parse(), _chunks(edges), None):
        names = _roles(list(chunk.columns))
        columns = [Cells(name, chunk.columns[name], chunk.locate, chunk.decimal) for name in names]
        if len(columns) not in (2, 3):
            raise InputError(f"{chunk.source} has {len(columns)} columns, not source, target and perhaps weight.")
        ends += [columns[0].array, columns[1].array]
        ids.append(columns[:2])
        weights += [read_amounts(cells, "a weight") for cells in columns[2:]]
    if not sum(map(len, ends)):
        raise InputError("The edge list has no edges.")
    whole = all(pa.types.is_signed_integer(array.type) and not array.null_count for array in ends)
    keys = np.concatenate([_ids(pair[side], whole) for side in (0, 1) for pair in ids])
    codes = np.empty(len(keys), np.int32)
    first = _number_nodes(keys, codes)
    nodes = pa.chunked_array([a if whole else as_text(a).cast("large_string") for a in ends[::2] + ends[1::2]]).take(
        first
    )
    if not whole:
        nodes = pc.utf8_trim_whitespace(nodes)
    return (nodes.combine_chunks(), codes[: len(codes) // 2], codes[len(codes) // 2 :], np.concatenate([[], *weights]))


def _named_ends(names: list[str]) -> list[str]:
    """The source's and the target's columns, if their names tell both."""
    found = [name for end in _ENDS for name in [name for name in names if end.fullmatch(fold(name))][:1]]
    return found if len(found) == 2 else []


def _roles(names: list[str]) -> list[str]:
    """The columns as source, target and weight: by name, or else as they stand."""
    ends = _named_ends(names)
    others = [name for name in names if name not in ends]
    return ends + ([name for name in others if ends and fold(name) == "weight"] or others)


def _ids(cells: Cells, whole: bool) -> Array:
    if whole:
        return fixed_width(cells.array, np.int64)
    keys = read_keys(cells, _SEED)
    cells.require(keys != key_of(_SEED, ""), "is not a node. Correct or remove the row.")
    return keys.view(np.int64)


def _chunks(edges: Any) -> Iterator[PendingChunk]:
    if isinstance(edges, str | os.PathLike):
        for file in paths.expand([edges]):
            if format_of(file, None) == "csv":
                yield from _text_chunks(file)
            else:
                yield from Log(file, Config()).read(file, (), everything=True)
        return
    if isinstance(edges, np.ndarray | list):
        columns = edges.T if isinstance(edges, np.ndarray) else zip(*edges, strict=True)
        edges = {f"column {number}": values for number, values in enumerate(columns, 1)}
    yield from Log(edges, Config()).read("", (), everything=True)


def _text_chunks(file: str) -> Iterator[PendingChunk]:
    blocks = map(_without_comments, read_blocks(file, quoted=True))
    first = next(blocks, None)
    if first is None or not first.data.strip():
        return
    first.check_encoding()
    dialect, first = _find_dialect(first)
    for block in chain([first], blocks):
        spaced = (
            Block(block.source, block.first_line, _single_spaced(block.data)) if dialect.separator == " " else block
        )
        yield lambda block=spaced: parse_block(block, dialect)  # type: ignore[misc]


def _find_dialect(block: Block) -> tuple[Dialect, Block]:
    """With the block from below its header, if it has one."""
    lines = [line.decode(errors="ignore") for line in block.data[: 1 << 16].splitlines() if line.strip()][:20]
    separator = next((mark for mark in "\t;,|" if mark in lines[-1]), " ")
    rows = [split_line(line.strip(" "), separator) for line in lines]
    start = next((n for n, row in enumerate(rows) if sum(map(bool, row)) > 1), 0)  # past any title
    names, named = rows[start], _named_ends(rows[start])
    if named or _is_header(rows[start:]):
        header = lines[start].encode()
        above, _, below = block.data.partition(header)
        block = Block(block.source, block.first_line + above.count(b"\n"), below)
    if not named:
        count = len(names) - (len(names) > 2 and not any(row[-1] for row in rows if row))
        by_place = ["source", "target", "weight"][:count] if count <= 3 else list(map(str, range(count)))
        names = by_place + [""] * (len(names) - count)
    decimal_comma = separator == ";" and re.search(r"\d,\d", "".join(lines))
    return Dialect(separator, names, decimal="," if decimal_comma else None), block


def _is_header(rows: list[list[str]]) -> bool:
    """Words above a column of numbers."""
    numeric = [[bool(re.fullmatch(r"[-+.\deE]*\d", cell)) for cell in row] for row in rows]
    return len(rows) > 1 and not any(numeric[0]) and any(map(all, zip(*numeric[1:], strict=False)))


def _without_comments(block: Block) -> Block:
    if b"#" not in block.data and b"%" not in block.data:
        return block
    return Block(block.source, block.first_line, re.sub(rb"(?m)^[#%].*", b"", block.data))


def _single_spaced(data: bytes) -> bytes:
    if not any(gap in data for gap in (b"  ", b"\n ", b" \n", b" \r")) and not data.startswith(b" "):
        return data
    return re.sub(rb"(?m)^ +| +(?=\r?$)|(?<= ) +", b"", data)


@kernel(allocates=True)
def _number_nodes(ids: I64, codes: I32) -> I64:
    """Number distinct ids from 0. Returns where each first stands. Small ids index a table directly."""
    direct = ids.min() >= 0 and ids.max() < 2 * len(ids)
    size = ids.max() + 1 if direct else 1024
    numbers, seen, first = (np.full(size, -1, np.int32), np.empty(len(ids), np.int64), np.empty(len(ids), np.int64))
    count = 0
    for at in range(len(ids)):
        if not direct and 2 * count > size:
            size *= 4
            numbers = np.full(size, -1, np.int32)
            for number in range(count):
                numbers[_slot(numbers, seen, seen[number])] = number
        slot = ids[at] if direct else _slot(numbers, seen, ids[at])
        if numbers[slot] < 0:
            numbers[slot], seen[count], first[count] = count, ids[at], at
            count += 1
        codes[at] = numbers[slot]
    return first[:count].copy()


@kernel()
def _slot(numbers: I32, seen: I64, wanted: int) -> int:
    slot = np.int64(mix(np.uint64(wanted)) >> np.uint64(1)) & (len(numbers) - 1)
    while numbers[slot] >= 0 and seen[numbers[slot]] != wanted:
        slot = (slot + 1) & (len(numbers) - 1)
    return int(slot)
