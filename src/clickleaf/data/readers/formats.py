"""The file formats, and the module that reads each. A new one is a module here, a line below, and its `Format`."""

from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from clickleaf.config.training import Format
from clickleaf.data.parsing.chunk import PendingChunk
from clickleaf.data.readers.base import Reading, Span
from clickleaf.data.readers.blocks import first_bytes
from clickleaf.data.readers.paths import extension_of, is_replayable
from clickleaf.runtime.errors import InputError


class Reader(Protocol):
    """What a reader's module has."""

    def read(self, path: str, reading: Reading) -> Iterator[PendingChunk]:
        """For each run of rows, a function that parses it into a `Chunk`. Threads call those."""

    def columns(self, path: str) -> tuple[str, ...]:
        """Only for a format that `has_schema`."""

    def cut(self, path: str, form: Format) -> list[Span | None]:
        """Pieces that a cluster's workers can read apart. None stands for the whole file."""


class FileFormat(NamedTuple):
    module: str
    extensions: tuple[str, ...] = ()
    plain_text: bool = False
    """A `.csv` or `.tsv` file may hold it."""
    sparse: bool = False
    """Its rows are a label and features, with no named columns."""
    has_schema: bool = False
    """Its files may differ in their columns, which its module's `columns(path)` gives without reading rows."""


FORMATS: dict[Format, FileFormat] = {
    "csv": FileFormat("delimited", ("csv", "tsv"), plain_text=True),
    "criteo": FileFormat("delimited", plain_text=True),
    "parquet": FileFormat("parquet", ("parquet", "pq"), has_schema=True),
    "jsonl": FileFormat("json_lines", ("jsonl", "ndjson", "json")),
    "vw": FileFormat("sparse_text", ("vw",), plain_text=True, sparse=True),
    "libsvm": FileFormat("sparse_text", ("libsvm", "svm"), plain_text=True, sparse=True),
    "libffm": FileFormat("sparse_text", ("libffm", "ffm"), plain_text=True, sparse=True),
}


def format_named(path: str) -> Format | None:
    extension = extension_of(path)
    if extension in ("xlsx", "xls", "ods", "zip", "orc", "avro"):
        raise InputError(f"Cannot read {path}. Save it as CSV or Parquet, or compress it with gzip or zstd.")
    return next((name for name, form in FORMATS.items() if extension in form.extensions), None)


def format_of(path: str, stated: Format | None) -> Format:
    """The extension decides where it can. Athena gives its Parquet and JSON files none."""
    named = format_named(path)
    if not named and not stated and is_replayable(path):
        start = first_bytes(path, 4)
        return "parquet" if start == b"PAR1" else "jsonl" if start.startswith(b'{"') else "csv"
    return stated if named == "csv" and stated and FORMATS[stated].plain_text else named or stated or "csv"


def is_sparse(form: Format | None) -> bool:
    return form is not None and FORMATS[form].sparse


def reader_of(form: Format) -> Reader:
    """Loaded on demand, as each costs start-up time."""
    return cast(Reader, import_module(f"{__package__}.{FORMATS[form].module}"))
