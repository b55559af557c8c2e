"""Cutting files and frames into pieces that workers can read for themselves."""

from typing import Any

import numpy as np
import pyarrow as pa

from clickleaf import stores
from clickleaf.cluster.site import Handle, Site
from clickleaf.config import Format
from clickleaf.data import paths
from clickleaf.data.partition import PARTITION_ROWS
from clickleaf.data.readers.blocks import Span, cut_lines
from clickleaf.data.readers.frames import frame_columns, is_dask_frame
from clickleaf.data.readers.parquet import cut_row_groups
from clickleaf.parallel import spans

PIECE_BYTES = 64 << 20
_COMPRESSED_PIECES = 8  # times as large: each is reached only by unpacking all that comes before it


def cut_file(file: str, stated: Format | None) -> list[Span | None]:
    """None stands for the whole file."""
    form = paths.format_of(file, stated)
    if form == "parquet":
        return list(cut_row_groups(file, PARTITION_ROWS))
    if stores.size_of(file) <= PIECE_BYTES:
        return [None]
    return list(cut_lines(file, form == "csv", PIECE_BYTES * (_COMPRESSED_PIECES if paths.compression_of(file) else 1)))


def cut_frame(frame: Any, site: Site) -> list[tuple[Handle, int | None]]:
    """Each piece, with the number of its first row where that is known."""
    if is_dask_frame(frame):
        return [(piece, None) for piece in site.client.compute(frame.to_delayed())]  # type: ignore[attr-defined]
    table = pa.table(frame_columns(frame, None))
    # A slice would be sent with all that it was sliced from.
    return [
        (site.share(table.take(np.arange(span.start, span.stop))), span.start)
        for span in spans(len(table), PARTITION_ROWS)
    ]
